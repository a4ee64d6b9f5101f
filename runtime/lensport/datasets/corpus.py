"""The first prompts of a corpus file, the same whichever format holds them."""

import itertools
import re
from pathlib import Path

from lensport.datasets import prose, tables
from lensport.datasets.lines import CorpusError, read_lines
from lensport.terminal import note

_PROSE = {"lines": prose.by_line, "paragraphs": prose.by_paragraph}
_TABLES = {
    "jsonl": tables.from_json_lines,
    "json": tables.from_json,
    "csv": tables.from_csv,
    "parquet": tables.from_parquet,
}
_SUFFIXES = {".ndjson": "jsonl", ".tsv": "csv", ".pq": "parquet"} | {f".{name}": name for name in _TABLES}


def read_corpus(path: Path, count: int, kind: str = "auto", column: str | None = None) -> list[str]:
    """Blank prompts are left out, and the others lose the white space around them."""
    if not path.is_file():
        raise CorpusError(path, None, "no such file")
    kind = _format_of(path) if kind == "auto" else kind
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


def _format_of(path: Path) -> str:
    with path.open("rb") as file:
        if file.read(4) == b"PAR1":
            return "parquet"
    named = _SUFFIXES.get(path.suffix.lower())
    if named and named != "jsonl":
        return named
    start = "".join(itertools.islice(read_lines(path), 20)).lstrip()
    if named:
        return "json" if start.startswith("[") else named
    if re.match(r'\{ *"[^\n]*\}\s*(\n|$)', start):
        return "jsonl"
    return "json" if re.match(r'\{\s*"|\[\s*["{]', start) else prose.layout_of(path)
