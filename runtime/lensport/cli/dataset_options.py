"""The arguments of the commands that read a whole dataset."""

import re
from pathlib import Path
from typing import Annotated

import typer

from lensport.datasets.formats import format_of
from lensport.datasets.records import Dataset
from lensport.errors import InvalidRequest, brief
from lensport_schemas.recipe import CorpusFormat

DataArgument = Annotated[
    Path, typer.Argument(help="A file of prompts or chats: text, JSON, CSV, Parquet, Arrow or an Inspect log.")
]
RolesOption = Annotated[
    list[str] | None, typer.Option(help="Read only messages with these roles, such as assistant,tool.")
]
Position0Option = Annotated[
    bool | None, typer.Option(help="Also read the first token, which reads alike in every record.", show_default="no")
]
ShardOption = Annotated[str, typer.Option(metavar="I/N", help="Take every N-th record, from record I; 0 <= I < N.")]
FormatOption = Annotated[CorpusFormat, typer.Option(help="The data's format; auto goes by its suffix.")]
ColumnOption = Annotated[
    str | None,
    typer.Option(help="The column or field that holds the text or chat.", show_default="messages, text, ..."),
]
RayOption = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Run on Ray: a cluster's address, auto to find one, or local to start one."),
]
WorkersOption = Annotated[
    int | None,
    typer.Option(
        min=1, help="How many copies of the model to run on Ray.", show_default="one for each GPU, or else each node"
    ),
]


def dataset_of(data: Path, corpus_format: str, column: str | None, shard: str, keep: tuple[str, ...] = ()) -> Dataset:
    found = re.fullmatch(r"(\d{1,6})/(\d{1,6})", shard, re.ASCII)
    if found is None or int(found[1]) >= int(found[2]):
        raise InvalidRequest(f"--shard is I/N with I from 0 to N - 1, such as 0/4, not {brief(shard)}")
    return Dataset(data, format_of(data, corpus_format, column), column, int(found[1]), int(found[2]), keep)


def roles_of(given: list[str] | None) -> list[str] | None:
    return sorted({role.strip() for text in given for role in text.split(",")}) if given else None
