"""Plain text as prompts: one a line, or one a paragraph where the text is hard-wrapped."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from lensport.datasets.lines import CorpusError, read_lines

_SAMPLE_LINES = 2000
_WIDEST_WRAP = 160
_SENTENCE_ENDS = tuple(".!?\"')\u201d\u2019\u3002\uff01\uff1f")


def by_line(path: Path) -> Iterator[str]:
    return read_lines(path)


def by_paragraph(path: Path) -> Iterator[str]:
    return (" ".join(line.strip() for line in block) for block in _blocks(read_lines(path)))


def layout_of(path: Path) -> str:
    """`lines` or `paragraphs`, from how the file's first lines break."""
    blocks = list(_blocks(itertools.islice(read_lines(path), _SAMPLE_LINES)))
    breaks = [pair for block in blocks for pair in itertools.pairwise(block)]
    if not breaks:
        return "lines"
    lengths = sorted(len(line) for line, _ in breaks)
    width = lengths[len(lengths) * 9 // 10]
    full = sum(len(line) + 1 + len(following.split()[0]) > 0.85 * width for line, following in breaks)
    unfinished = sum(not line.endswith(_SENTENCE_ENDS) for line, _ in breaks)
    wrapped = width <= _WIDEST_WRAP and full >= 0.7 * len(breaks) and unfinished >= 0.5 * len(breaks)
    if wrapped and len(blocks) > 1:
        return "paragraphs"
    carried_on = sum(following.lstrip()[0].islower() for _, following in breaks)
    if wrapped and carried_on >= 0.3 * len(breaks):
        raise CorpusError(
            path,
            "line 1",
            "this looks hard-wrapped, but no blank line parts its paragraphs; "
            "add some, or pass --corpus-format lines or --corpus-format paragraphs",
        )
    return "lines"


def _blocks(lines: Iterable[str]) -> Iterator[list[str]]:
    stripped = (line.rstrip() for line in lines)
    return (list(block) for filled, block in itertools.groupby(stripped, bool) if filled)
