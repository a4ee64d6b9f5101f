"""Read plain text as prompts: one for each line, or one for each paragraph if the text is hard-wrapped.

No suffix tells those two layouts apart, so `layout_of` looks at the line breaks. An editor wraps a line when the next
word would not fit. So in wrapped text most lines are nearly full, and most stop in the middle of a sentence. A list of
prompts of one length can look like that too. Two more signs must therefore agree: lines go on in lower case, and
paragraphs end with a full stop. If they disagree, the user is asked.
"""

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
# If this many lines all have a tab, the file is taken for a table.
_TABBED_LINES = 20
# Editors wrap at 70 to 120 characters, so longer lines were not wrapped.
_WIDEST_WRAP = 160
# A line is full if, with the next line's first word, it would pass this share of the width.
_FULL_LINE = 0.85
# Wrapped text has at least these shares of each sign. They are rules of thumb, with room for headings and lists.
_FEWEST_FULL_LINES = 0.7
_FEWEST_UNFINISHED_LINES = 0.5
_FEWEST_LOWER_CASE_STARTS = 0.3
_FEWEST_FINISHED_PARAGRAPHS = 0.5
_SENTENCE_ENDS = tuple(".!?\"')\u201d\u2019\u3002\uff01\uff1f")


def by_line(path: Path) -> Iterator[Row]:
    """Read each line that is not blank as a prompt."""
    lines = enumerate(read_lines(path, keep_faults=True), 1)
    return (Row(f"line {number}", line, fault_in(line)) for number, line in lines if line.strip())


def by_paragraph(path: Path) -> Iterator[Row]:
    """Read each run of lines between blank ones as a prompt, with its lines joined by spaces."""
    lines = enumerate(read_lines(path, keep_faults=True), 1)
    for filled, group in itertools.groupby(lines, lambda pair: bool(pair[1].strip())):
        if filled:
            numbers, texts = zip(*group, strict=True)
            faulty = [number for number, text in zip(numbers, texts, strict=True) if fault_in(text)]
            yield Row(f"line {(faulty or numbers)[0]}", " ".join(map(str.strip, texts)), fault_in("".join(texts)))


def layout_of(path: Path) -> str:
    """Choose `lines` or `paragraphs` for a file, and refuse one that could be read in two ways."""
    blocks = list(_blocks(itertools.islice(read_lines(path, keep_faults=True), _SAMPLE_LINES)))
    if blocks and (fault := fault_in(blocks[0][0])):
        raise CorpusError(path, "line 1", fault)
    if other := _structured_format([line for block in blocks for line in block]):
        raise _two_ways(path, "this looks like a table or JSON", other)
    breaks = [pair for block in blocks for pair in itertools.pairwise(block)]
    if not breaks:
        return "lines"
    # The width is the 90th percentile of the lines' lengths, so that a few long URLs don't set it.
    width = sorted(len(line) for line, _ in breaks)[len(breaks) * 9 // 10]
    full = mean(len(line) + 1 + len(following.split()[0]) > _FULL_LINE * width for line, following in breaks)
    unfinished = mean(not line.endswith(_SENTENCE_ENDS) for line, _ in breaks)
    if width > _WIDEST_WRAP or full < _FEWEST_FULL_LINES or unfinished < _FEWEST_UNFINISHED_LINES:
        return "lines"
    carries_on = mean(following.lstrip()[0].islower() for _, following in breaks) >= _FEWEST_LOWER_CASE_STARTS
    finished = mean(block[-1].endswith(_SENTENCE_ENDS) for block in blocks)
    ends_paragraphs = len(blocks) > 1 and finished >= _FEWEST_FINISHED_PARAGRAPHS
    if carries_on != ends_paragraphs:
        raise _two_ways(path, "this may be hard-wrapped", "paragraphs")
    return "paragraphs" if carries_on else "lines"


def _structured_format(lines: list[str]) -> str | None:
    """Name the format that these lines seem to be in, if they look like JSON or a table."""
    if not lines:
        return None
    first = lines[0].strip()
    with contextlib.suppress(ValueError, RecursionError):
        if first in ("[", "{") or isinstance(value := json.loads(first), list):
            return "json"
        if isinstance(value, dict):
            return "jsonl"
    has_header = re.search(r'(?i)(^|[,;|])"?(text|messages)"?([,;|]|$)', first)
    return "csv" if has_header or all("\t" in line.strip() for line in lines[:_TABBED_LINES]) else None


def _two_ways(path: Path, doubt: str, other: str) -> CorpusError:
    return CorpusError(path, "line 1", f"{doubt}; pass --corpus-format {other}, or --corpus-format lines")


def _blocks(lines: Iterable[str]) -> Iterator[list[str]]:
    """Group lines into the runs that lie between blank ones."""
    stripped = (line.rstrip() for line in lines)
    return (list(block) for filled, block in itertools.groupby(stripped, bool) if filled)
