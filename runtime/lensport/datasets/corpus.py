"""Read the prompts that a lens is fitted on. They are the same whichever format holds them."""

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


def read_corpus(
    path: Path, count: int, corpus_format: str = "auto", column: str | None = None
) -> list[str | Transcript]:
    """Read the first `count` prompts of a file, each of which is a text or a chat.

    Blank prompts are left out, and a text loses the white space around it. A scan skips a record that it can't read,
    but a fit is refused, since its lens would silently come from other prompts than were meant.
    """
    corpus_format = format_of(path, corpus_format, column)
    found = list(itertools.islice(_inputs(path, corpus_format, column), count))
    if not found:
        raise CorpusError(path, None, "it holds no prompts")
    shortfall = f", which is all it has of the {count} asked for" if len(found) < count else ""
    note(f"Read {len(found)} prompts from {path} as {corpus_format}{shortfall}")
    note_unread(path, (name for each in found for name in each.ignored))
    return [each.text if isinstance(each, Text) else each for each in found]


def _inputs(path: Path, corpus_format: str, column: str | None) -> Iterator[Text | Transcript]:
    columns = Columns(_COLUMNS if column is None else (column,), COMPANIONS)
    for row in rows_of(path, corpus_format, columns):
        try:
            found = input_of(row, corpus_format, columns, chosen=column is not None)
            # This only tests that the prompt can be encoded, which the tokenizer needs.
            json.dumps(found.text if isinstance(found, Text) else found.fields(), ensure_ascii=False).encode()
        except InvalidRequest as error:
            raise CorpusError(path, row.place, str(error)) from error
        except UnicodeEncodeError:
            raise CorpusError(path, row.place, "the text has a lone surrogate, which is no character") from None
        if isinstance(found, Transcript) or found.text:
            yield found
