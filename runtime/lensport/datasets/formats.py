"""The formats that a dataset may have, and the reader of each."""

from collections.abc import Callable, Iterator
from pathlib import Path

from lensport.datasets import columnar, delimited, json_files, prose
from lensport.datasets.lines import COMPRESSIONS, CorpusError
from lensport.datasets.tables import Columns, Row

_PROSE = {"lines": prose.by_line, "paragraphs": prose.by_paragraph}
_TABLES: dict[str, Callable[[Path, Columns], Iterator[Row]]] = {
    "jsonl": json_files.from_json_lines,
    "json": json_files.from_json,
    "eval": json_files.from_inspect_log,
    "csv": delimited.from_csv,
    "tsv": delimited.from_unquoted_tsv,
    "parquet": columnar.from_parquet,
    "arrow": columnar.from_arrow,
}
# Spreadsheets and pandas quote a .tsv as they do a .csv.
_OTHER_SUFFIXES = {".ndjson": "jsonl", ".tsv": "csv", ".pq": "parquet", ".feather": "arrow"}
_SUFFIXES = {f".{name}": name for name in _TABLES} | _OTHER_SUFFIXES


def format_of(path: Path, kind: str, column: str | None) -> str:
    if path.is_dir():
        raise CorpusError(path, None, "this is a folder; name a file in it, such as a .parquet or an .arrow")
    if not path.is_file():
        raise CorpusError(path, None, "no such file")
    if kind == "auto":
        kind = _SUFFIXES.get(_suffix_of(path)) or prose.layout_of(path)
    if column is not None and is_prose(kind):
        raise CorpusError(path, None, "plain text has no columns; drop --column, or name the --corpus-format")
    return kind


def is_prose(kind: str) -> bool:
    return kind in _PROSE


def rows_of(path: Path, kind: str, columns: Columns) -> Iterator[Row]:
    return _PROSE[kind](path) if kind in _PROSE else _TABLES[kind](path, columns)


def _suffix_of(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()
