"""`lensport scan`"""

import re
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import lensport
from lensport.bundle.sites import parse_blocks
from lensport.cli import options
from lensport.datasets import scan as scanning
from lensport.datasets.concepts import HITS, Search, records_within_rank, spellings_of
from lensport.datasets.engines import opened_engines
from lensport.datasets.formats import format_of
from lensport.datasets.records import Dataset
from lensport.datasets.scan_folder import ScanFolder, stored_task
from lensport.errors import InvalidRequest, brief
from lensport.outputs.arrow import arrow
from lensport.terminal import printable
from lensport_schemas.recipe import CorpusFormat

_REASONS_SHOWN = 5


class ScanCommand(TyperCommand):
    """Click gives an option one value, and `--concept` takes all the words up to the next option."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, extra, _ = self.make_parser(ctx).parse_args(list(args))
        spread: list[str] = []
        spare = len(extra)
        for argument in args:
            follows = len(spread) > 1 and spread[-2] == "--concept" and not argument.startswith("-")
            if follows and spare:
                spread.append("--concept")
                spare -= 1
            spread.append(argument)
        return super().parse_args(ctx, spread)


def scan(
    source: options.SourceArgument,
    data: Annotated[
        Path, typer.Argument(help="Prompts or chats, as text, JSON, CSV, Parquet, Arrow or an Inspect log.")
    ],
    out: Annotated[Path, typer.Option(help="The results' folder. A scan that is already there is resumed.")],
    concept: Annotated[
        list[str], typer.Option(metavar="WORD...", help="Words to look for, in any of their spellings.")
    ],
    max_rank: Annotated[int, typer.Option(min=1, help="A cell is a hit if a concept ranks this high.")] = 10,
    sites: options.SitesOption = None,
    modes: options.ModesOption = "jacobian,logit",
    lens_name: options.LensOption = None,
    roles: Annotated[list[str] | None, typer.Option(help="Read only these messages, such as assistant,tool.")] = None,
    position_0: Annotated[
        bool | None,
        typer.Option(help="Also read the first token, which reads alike in every record.", show_default="no"),
    ] = None,
    shard: Annotated[
        str, typer.Option(metavar="I/N", help="Take every N-th record, from record I; 0 <= I < N.")
    ] = "0/1",
    corpus_format: Annotated[CorpusFormat, typer.Option(help="How to read the data.")] = "auto",
    column: Annotated[
        str | None, typer.Option(help="The data's column or field.", show_default="messages, text, ...")
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster, or auto, or local.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Engines on Ray.", show_default="one a GPU, or a node")
    ] = None,
    provider: options.ProviderOption = "auto",
    device_id: options.DeviceIdOption = 0,
    threads: options.ThreadsOption = None,
    decoder: options.DecoderOption = "auto",
    low_memory: options.LowMemoryOption = None,
) -> None:
    """Find where concepts show in a dataset, and write the hits and each record's best rank as Parquet."""
    arrow()
    dataset = Dataset(data, format_of(data, corpus_format, column), column, *_shard(shard))
    wanted = sorted({role.strip() for text in roles for role in text.split(",")}) if roles else None
    total = dataset.survey(wanted)
    if position_0 is None:
        # A scan goes on as it began, and one of format 1 began with position 0.
        began = stored_task(out, Search)
        position_0 = began is not None and began.position_0
    plan = partial(
        _plan,
        words=concept,
        choices={"max_rank": max_rank, "roles": wanted, "position_0": position_0},
        fields={"sites": None if sites is None else parse_blocks(sites), "modes": modes, "lens": lens_name},
    )
    opening: dict[str, Any] = {"provider": provider, "device_id": device_id, "threads": threads}
    opening |= {"decoder": decoder, "low_memory": low_memory}
    with opened_engines(source, opening, ray, workers) as engines:
        search, digest = engines.run(plan)
        folder = scanning.scan(dataset, total, search, digest, partial(engines.read, search, digest, total), out)
    print(*map(printable, _lines(folder, search, out)), sep="\n")


def _shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text, re.ASCII)
    if found is None or int(found[1]) >= int(found[2]):
        raise InvalidRequest(f"--shard is I/N with I from 0 to N - 1, such as 0/4, not {brief(text)}")
    return int(found[1]), int(found[2])


def _plan(
    lens: lensport.Lens, *, words: list[str], choices: dict[str, Any], fields: dict[str, Any]
) -> tuple[Search, str | None]:
    """A first request settles the sites and the lens, so that a bad setting is never blamed on the records."""
    concepts = {word.strip(): spellings_of(lens, word) for word in words}
    pins = sorted({token_id for ids in concepts.values() for token_id in ids})
    meta = lens.analyze(input_token_ids=pins[:1], pinned_token_ids=pins, max_new_tokens=0, **fields).collect().meta
    search = Search(concepts=concepts, sites=meta.sites, modes=meta.modes, lens=meta.lens, **choices)
    return search, meta.bundle_digest


def _lines(folder: ScanFolder, search: Search, out: Path) -> list[str]:
    tally, found = folder.tally(), records_within_rank(search, folder)
    lines = [f"{tally.read} records read, {tally.skipped.total()} skipped, {folder.count(HITS)} hits, in {out}"]
    lines += [f"  {count} skipped: {reason}" for reason, count in tally.skipped.most_common(_REASONS_SHOWN)]
    label = max(32, *(len(concept) + 2 for concept in search.concepts))
    lines.append(
        f"Records with a rank of {search.max_rank} or better".ljust(label + 8)
        + "".join(mode.rjust(10) for mode in search.modes)
    )
    for concept in search.concepts:
        lines.append(f"  {concept}".ljust(label + 8) + "".join(f"{found[concept, mode]:>10}" for mode in search.modes))
    return lines
