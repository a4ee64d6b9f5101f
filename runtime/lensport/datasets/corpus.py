"""The first prompts of a corpus file, the same whichever format holds them."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

from lensport.datasets.formats import format_of, rows_of
from lensport.datasets.lines import CorpusError
from lensport.datasets.records import input_of, note_unread
from lensport.datasets.tables import Columns
from lensport.errors import InvalidRequest
from lensport.terminal import note
from lensport.transcripts.record import CHAT_COLUMNS, COMPANIONS, Text, Transcript

_COLUMNS = ("text", *CHAT_COLUMNS, "prompt")


def read_corpus(path: Path, count: int, kind: str = "auto", column: str | None = None) -> list[str | Transcript]:
    """Each prompt is a text or a chat. Blank ones are left out, and a text loses the white space around it."""
    kind = format_of(path, kind, column)
    found = list(itertools.islice(_inputs(path, kind, column), count))
    if not found:
        raise CorpusError(path, None, "it holds no prompts")
    shortfall = f", which is all it has of the {count} asked for" if len(found) < count else ""
    note(f"Read {len(found)} prompts from {path} as {kind}{shortfall}")
    note_unread(path, (name for each in found for name in each.ignored))
    return [each.text if isinstance(each, Text) else each for each in found]


def _inputs(path: Path, kind: str, column: str | None) -> Iterator[Text | Transcript]:
    columns = Columns(_COLUMNS if column is None else (column,), COMPANIONS)
    for row in rows_of(path, kind, columns):
        try:
            found = input_of(row, kind, columns, chosen=column is not None)
            json.dumps(found.text if isinstance(found, Text) else found.fields(), ensure_ascii=False).encode()
        except InvalidRequest as error:
            raise CorpusError(path, row.place, str(error)) from error
        except UnicodeEncodeError:
            raise CorpusError(path, row.place, "the text has a lone surrogate, which is no character") from None
        if isinstance(found, Transcript) or found.text:
            yield found
