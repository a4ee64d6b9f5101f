"""Signed shares by position and site, as a table for the terminal and as an SVG figure."""

import math
from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape

from rich.cells import cell_len
from rich.text import Text

from lensport.backend.buffers import Floats
from lensport.outputs.figure import block_label, svg_text
from lensport.terminal import printable

# The sizes of a share at which its shade gets stronger.
_STEPS = (0.05, 0.25, 0.5, 0.75)
# From weak to strong: blue for a positive share and orange for a negative one, which colour-blind readers tell apart.
_BLUES = ("#ffffff", "#dbe9f6", "#a6cde4", "#2b6fb0", "#0b3a73")
_ORANGES = ("#ffffff", "#fee6ce", "#fdae6b", "#b84a02", "#7f2704")
_FIRST_DARK_SHADE = 3
_LONGEST_LABEL = 32
# In pixels.
_ROW, _MARGIN, _CHARACTER = 20, 8, 7


@dataclass(frozen=True, slots=True, kw_only=True)
class HeatMap:
    """A grid of `shares`, `[rows, sites]`, each written as a percentage. A cell that is NaN stays empty."""

    title: str
    notes: list[str]
    rows: list[str]
    sites: list[str]
    shares: Floats

    def text(self, width: int) -> Text:
        """Coloured lines for a terminal. Sites that do not fit in `width` go into further tables."""
        lines = [Text(printable(self.title), "bold"), *(Text(printable(note)) for note in self.notes)]
        label_width, cell_width = self._label_width(), self._cell_width() + 1
        most = max(1, (width - label_width) // cell_width)
        # Tables of equal sizes, so that the last is not left with one column.
        count = math.ceil(len(self.sites) / math.ceil(len(self.sites) / most))
        for first in range(0, len(self.sites), count):
            blocks = "".join(block_label(site).rjust(cell_width) for site in self.sites[first : first + count])
            lines += [Text(), Text("block".rjust(label_width) + blocks, "bold")]
            for row, shares in zip(self.rows, self.shares[:, first : first + count].tolist(), strict=True):
                cells = [(_percent(share).rjust(cell_width), _terminal_style(share)) for share in shares]
                lines.append(Text.assemble(_fitted(row, label_width), *cells))
        return Text("\n").join(lines)

    def svg(self) -> str:
        """The same as one figure, with a key to its shades."""
        steps = ", ".join(f"{step:.0%}" for step in _STEPS)
        headings = [self.title, *self.notes, f"Blue is positive and orange negative, darker from {steps}"]
        left, column = 2 * _MARGIN + _CHARACTER * self._label_width(), _MARGIN + _CHARACTER * self._cell_width()
        top = _ROW * (len(headings) + 1) + _MARGIN
        width = max(left + column * len(self.sites), _MARGIN + _CHARACTER * max(map(cell_len, headings))) + _MARGIN
        height = top + _ROW * len(self.rows) + _MARGIN
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
            f'font-family="monospace" font-size="11" role="img"><title>{escape(printable(self.title))}</title>',
            '<rect width="100%" height="100%" fill="#fff"/>',
        ]
        for line, heading in enumerate(headings):
            parts.append(svg_text(_MARGIN, _ROW * (line + 1), heading, 'fill="#444"' if line else 'font-weight="bold"'))
        return "\n".join([*parts, *self._svg_grid(left, top, column), "</svg>\n"])

    def _svg_grid(self, left: int, top: int, column: int) -> Iterator[str]:
        yield svg_text(_MARGIN, top - 6, "token / block", 'fill="#444"')
        edges = range(left, left + column * len(self.sites), column)
        for x, site in zip(edges, self.sites, strict=True):
            yield svg_text(x + column // 2, top - 6, block_label(site), 'fill="#444" text-anchor="middle"')
        for number, (row, shares) in enumerate(zip(self.rows, self.shares.tolist(), strict=True)):
            y = top + _ROW * number
            yield svg_text(_MARGIN, y + 14, _fitted(row, _LONGEST_LABEL).rstrip(), 'font-weight="bold"')
            for x, share in zip(edges, shares, strict=True):
                fill, ink = _colours(share)
                yield f'<rect x="{x}" y="{y}" width="{column}" height="{_ROW}" fill="{fill}" stroke="#ddd"/>'
                yield svg_text(x + column // 2, y + 14, _percent(share), f'fill="{ink}" text-anchor="middle"')

    def _label_width(self) -> int:
        return min(_LONGEST_LABEL, max(map(cell_len, ["token / block", *self.rows])))

    def _cell_width(self) -> int:
        return max(map(len, ["100", *map(_percent, self.shares.ravel().tolist())]))


def _percent(share: float) -> str:
    return "" if math.isnan(share) else str(round(100 * share))


def _colours(share: float) -> tuple[str, str]:
    """A cell's fill, and a colour of text that reads on it."""
    shade = 0 if math.isnan(share) else bisect(_STEPS, abs(share))
    return (_ORANGES if share < 0 else _BLUES)[shade], "#ffffff" if shade >= _FIRST_DARK_SHADE else "#111111"


def _terminal_style(share: float) -> str:
    fill, ink = _colours(share)
    return "dim" if fill == _BLUES[0] else f"{ink} on {fill}"


def _fitted(label: str, width: int) -> str:
    text = Text(label)
    text.truncate(width, overflow="ellipsis", pad=True)
    return text.plain
