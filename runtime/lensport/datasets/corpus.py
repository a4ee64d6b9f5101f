"""The first prompts of a corpus file, the same whichever format holds them."""

import itertools
import re
from pathlib import Path

from lensport.datasets import prose, tables
from lensport.datasets.lines import COMPRESSIONS, CorpusError
from lensport.terminal import note

_PROSE = {"lines": prose.by_line, "paragraphs": prose.by_paragraph}
_TABLES = {
    "jsonl": tables.from_json_lines,
    "json": tables.from_json,
    "csv": tables.from_csv,
    "tsv": tables.from_unquoted_tsv,
    "parquet": tables.from_parquet,
}
# Spreadsheets and pandas quote a .tsv as they do a .csv.
_SUFFIXES = {f".{name}": name for name in _TABLES} | {".ndjson": "jsonl", ".tsv": "csv", ".pq": "parquet"}


def read_corpus(path: Path, count: int, kind: str = "auto", column: str | None = None) -> list[str]:
    """Blank prompts are left out, and the others lose the white space around them."""
    if not path.is_file():
        raise CorpusError(path, None, "no such file")
    if kind == "auto":
        kind = _SUFFIXES.get(_suffix_of(path)) or prose.layout_of(path)
    if column is not None and kind in _PROSE:
        raise CorpusError(path, None, "plain text has no columns; drop --column, or name the --corpus-format")
    texts = _PROSE[kind](path) if kind in _PROSE else _TABLES[kind](path, column or "text")
    cleaned = (re.sub("\r\n?", "\n", text).strip() for text in texts)
    prompts = list(itertools.islice(filter(None, cleaned), count))
    if not prompts:
        raise CorpusError(path, None, "it holds no prompts")
    shortfall = f", which is all it has of the {count} asked for" if len(prompts) < count else ""
    note(f"Read {len(prompts)} prompts from {path} as {kind}{shortfall}")
    return prompts


def _suffix_of(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()
