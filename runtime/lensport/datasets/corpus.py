"""The first prompts of a corpus file, the same whichever format holds them."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from lensport.datasets import prose, tables
from lensport.datasets.lines import COMPRESSIONS, CorpusError
from lensport.datasets.tables import Row
from lensport.errors import brief
from lensport.terminal import note

_PROSE = {"lines": prose.by_line, "paragraphs": prose.by_paragraph}
_TABLES: dict[str, Callable[[Path, Sequence[str]], Iterator[Row]]] = {
    "jsonl": tables.from_json_lines,
    "json": tables.from_json,
    "csv": tables.from_csv,
    "tsv": tables.from_unquoted_tsv,
    "parquet": tables.from_parquet,
}
# Spreadsheets and pandas quote a .tsv as they do a .csv.
_SUFFIXES = {f".{name}": name for name in _TABLES} | {".ndjson": "jsonl", ".tsv": "csv", ".pq": "parquet"}


def format_of(path: Path, kind: str, column: str | None) -> str:
    if not path.is_file():
        raise CorpusError(path, None, "no such file")
    if kind == "auto":
        kind = _SUFFIXES.get(_suffix_of(path)) or prose.layout_of(path)
    if column is not None and kind in _PROSE:
        raise CorpusError(path, None, "plain text has no columns; drop --column, or name the --corpus-format")
    return kind


def rows_of(path: Path, kind: str, columns: Sequence[str]) -> Iterator[Row]:
    return _PROSE[kind](path) if kind in _PROSE else _TABLES[kind](path, columns)


def cleaned(text: str) -> str:
    return re.sub("\r\n?", "\n", text).strip()


def read_corpus(path: Path, count: int, kind: str = "auto", column: str | None = None) -> list[str]:
    """Blank prompts are left out, and the others lose the white space around them."""
    kind, columns = format_of(path, kind, column), [column or "text"]
    texts = (cleaned(_text_of(row, columns, path)) for row in rows_of(path, kind, columns))
    prompts = list(itertools.islice(filter(None, texts), count))
    if not prompts:
        raise CorpusError(path, None, "it holds no prompts")
    shortfall = f", which is all it has of the {count} asked for" if len(prompts) < count else ""
    note(f"Read {len(prompts)} prompts from {path} as {kind}{shortfall}")
    return prompts


def _text_of(row: Row, columns: Sequence[str], path: Path) -> str:
    """A null counts as a blank line."""
    value = row.value
    if row.fault:
        raise CorpusError(path, row.place, row.fault)
    if isinstance(value, dict):
        if (name := tables.column_among(value, columns)) is None:
            raise CorpusError(path, row.place, tables.no_column(columns, value))
        value = value[name]
    if not isinstance(value, str | None):
        raise CorpusError(path, row.place, f"expected text, but found {brief(value)}")
    try:
        return (value or "").encode().decode()
    except UnicodeEncodeError:
        raise CorpusError(path, row.place, "the text has a lone surrogate, which is no character") from None


def _suffix_of(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()
