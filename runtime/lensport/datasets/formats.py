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


def format_of(path: Path, corpus_format: str, column: str | None) -> str:
    """Check that a file exists, and settle its format. With `auto`, the suffix decides, or else the text's layout."""
    if path.is_dir():
        raise CorpusError(path, None, "this is a folder; name a file in it, such as a .parquet or an .arrow")
    if not path.is_file():
        raise CorpusError(path, None, "no such file")
    if corpus_format == "auto":
        corpus_format = _SUFFIXES.get(_suffix_of(path)) or prose.layout_of(path)
    if column is not None and is_prose(corpus_format):
        raise CorpusError(path, None, "plain text has no columns; drop --column, or name the --corpus-format")
    return corpus_format


def is_prose(corpus_format: str) -> bool:
    """Say whether a format is plain text, which has no columns."""
    return corpus_format in _PROSE


def rows_of(path: Path, corpus_format: str, columns: Columns) -> Iterator[Row]:
    """Read a file's rows as they are needed, with the reader of its format."""
    return _PROSE[corpus_format](path) if corpus_format in _PROSE else _TABLES[corpus_format](path, columns)


def _suffix_of(path: Path) -> str:
    """Give the suffix that names the format, so `.jsonl` for `data.jsonl.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()
