"""Plain text as prompts: one a line, or one a paragraph where the text is plainly hard-wrapped."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import mean

from lensport.datasets.lines import CorpusError, fault_in, read_lines
from lensport.datasets.tables import Row

_SAMPLE_LINES = 2000
_WIDEST_WRAP = 160
_SENTENCE_ENDS = tuple(".!?\"')\u201d\u2019\u3002\uff01\uff1f")


def by_line(path: Path) -> Iterator[Row]:
    lines = enumerate(read_lines(path, keep_faults=True), 1)
    return (Row(f"line {number}", line, fault_in(line)) for number, line in lines if line.strip())


def by_paragraph(path: Path) -> Iterator[Row]:
    lines = enumerate(read_lines(path, keep_faults=True), 1)
    for filled, group in itertools.groupby(lines, lambda pair: bool(pair[1].strip())):
        if filled:
            numbers, texts = zip(*group, strict=True)
            number = next((n for n, text in zip(numbers, texts, strict=True) if fault_in(text)), numbers[0])
            yield Row(f"line {number}", " ".join(map(str.strip, texts)), fault_in("".join(texts)))


def layout_of(path: Path) -> str:
    """`lines` or `paragraphs`. No suffix tells these apart, so a file that could be read in two ways is refused."""
    blocks = list(_blocks(itertools.islice(read_lines(path, keep_faults=True), _SAMPLE_LINES)))
    if blocks and (fault := fault_in(blocks[0][0])):
        raise CorpusError(path, "line 1", fault)
    if other := _structured_format([line for block in blocks for line in block]):
        raise _two_ways(path, "this looks like a table or JSON", other)
    breaks = [pair for block in blocks for pair in itertools.pairwise(block)]
    if not breaks:
        return "lines"
    width = sorted(len(line) for line, _ in breaks)[len(breaks) * 9 // 10]
    full = mean(len(line) + 1 + len(following.split()[0]) > 0.85 * width for line, following in breaks)
    unfinished = mean(not line.endswith(_SENTENCE_ENDS) for line, _ in breaks)
    if width > _WIDEST_WRAP or full < 0.7 or unfinished < 0.5:
        return "lines"
    # Lines of one length may still be a list. Wrapped prose also carries on in lower case, and ends its paragraphs.
    carries_on = mean(following.lstrip()[0].islower() for _, following in breaks) >= 0.3
    ends_paragraphs = len(blocks) > 1 and mean(block[-1].endswith(_SENTENCE_ENDS) for block in blocks) >= 0.5
    if carries_on != ends_paragraphs:
        raise _two_ways(path, "this may be hard-wrapped", "paragraphs")
    return "paragraphs" if carries_on else "lines"


def _structured_format(lines: list[str]) -> str | None:
    if not lines:
        return None
    first = lines[0].strip()
    with contextlib.suppress(ValueError, RecursionError):
        if first in ("[", "{") or isinstance(value := json.loads(first), list):
            return "json"
        if isinstance(value, dict):
            return "jsonl"
    has_header = re.search(r'(?i)(^|[,;|])"?(text|messages)"?([,;|]|$)', first)
    return "csv" if has_header or all("\t" in line.strip() for line in lines[:20]) else None


def _two_ways(path: Path, doubt: str, other: str) -> CorpusError:
    return CorpusError(path, "line 1", f"{doubt}; pass --corpus-format {other}, or --corpus-format lines")


def _blocks(lines: Iterable[str]) -> Iterator[list[str]]:
    stripped = (line.rstrip() for line in lines)
    return (list(block) for filled, block in itertools.groupby(stripped, bool) if filled)
