"""Draw a line chart as SVG, with the blocks along its horizontal axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from lensport.terminal import printable

# Colour-blind readers can tell these apart. They are Okabe and Ito's colours, and a grey.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#555555")
_DASHES = ("none", "7 4", "2 3", "10 3 2 3", "1 5")
# These are the margins in pixels. The left one holds the values' labels, and the top one the title and the legend.
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 14, 52, 38
# The values' axis is cut into this many equal steps.
STEPS = 4
_MOST_BLOCK_LABELS = 16
# A character of the legend is about this many pixels wide.
_CHARACTER = 6.5


@dataclass(frozen=True, slots=True)
class Line:
    """One line of a chart.

    Attributes:
        name: Its name in the legend.
        values: A value for each block, or a single value for a level line.
        interval: The low and the high edge of a band around it, each with a value for each block.
    """

    name: str
    values: Sequence[float]
    interval: tuple[Sequence[float], Sequence[float]] | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Chart:
    """A chart of up to five lines.

    Attributes:
        title: Its heading.
        blocks: The blocks that the values belong to, in ascending order.
        lines: The lines.
        limits: The values at the bottom and at the top.
        marked: The first and the last block of a stretch to shade.
        width: Its width in pixels.
        height: Its height in pixels.
    """

    title: str
    blocks: Sequence[int]
    lines: Sequence[Line]
    limits: tuple[float, float]
    marked: tuple[int, int] | None = None
    width: int = 480
    height: int = 280

    def svg(self, x: int = 0, y: int = 0) -> str:
        """Give the chart as an SVG element. `x` and `y` place it within another."""
        size = f'width="{self.width}" height="{self.height}"'
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" x="{x}" y="{y}" {size} viewBox="0 0 {self.width} {self.height}" '
            f'font-family="sans-serif" font-size="12" role="img"><title>{escape(printable(self.title))}</title>',
            f'<rect {size} fill="#fff"/>',
            _text(_LEFT, 18, self.title, 'font-weight="bold" font-size="13"'),
        ]
        if self.marked:
            left, right = self._x(self.marked[0] - 0.5), self._x(self.marked[1] + 0.5)
            tall = self.height - _TOP - _BOTTOM
            parts.append(f'<rect x="{left}" y="{_TOP}" width="{right - left:.1f}" height="{tall}" fill="#fdf3d0"/>')
        return "\n".join([*parts, *self._axes(), *self._lines(), "</svg>"])

    def _axes(self) -> list[str]:
        low, high = self.limits
        parts = []
        for value in (low + (high - low) * tick / STEPS for tick in range(STEPS + 1)):
            y = self._y(value)
            parts.append(f'<path d="M{_LEFT} {y}H{self.width - _RIGHT}" stroke="#ddd"/>')
            parts.append(_text(_LEFT - 6, y + 4, f"{value:.3g}", 'text-anchor="end"'))
        stride = 1 + (len(self.blocks) - 1) // _MOST_BLOCK_LABELS
        for block in self.blocks[::stride]:
            parts.append(_text(self._x(block), self.height - _BOTTOM + 16, str(block), 'text-anchor="middle"'))
        return [*parts, _text((_LEFT + self.width - _RIGHT) / 2, self.height - 6, "block", 'text-anchor="middle"')]

    def _lines(self) -> list[str]:
        parts = []
        # Each entry of the legend is a short stroke and a name. The next one starts this far from the left.
        legend = float(_LEFT)
        for line, colour, dashes in zip(self.lines, _COLOURS, _DASHES, strict=False):
            pen = f'fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"'
            if line.interval:
                outline = self._points(line.interval[0]) + self._points(line.interval[1])[::-1]
                parts.append(f'<polygon points="{" ".join(outline)}" fill="{colour}" fill-opacity="0.15"/>')
            parts.append(f'<polyline points="{" ".join(self._points(line.values))}" {pen}/>')
            parts += [f'<path d="M{legend} 35h22" {pen}/>', _text(legend + 27, 39, line.name)]
            legend += 42 + _CHARACTER * len(line.name)
        return parts

    def _points(self, values: Sequence[float]) -> list[str]:
        if len(values) == 1:
            return [f"{x},{self._y(values[0])}" for x in (_LEFT, self.width - _RIGHT)]
        return [f"{self._x(block)},{self._y(value)}" for block, value in zip(self.blocks, values, strict=True)]

    def _x(self, block: float) -> float:
        """Give a block's distance from the left in pixels. Half a block is left free at each end."""
        share = (block - self.blocks[0] + 0.5) / (self.blocks[-1] - self.blocks[0] + 1)
        return round(_LEFT + share * (self.width - _LEFT - _RIGHT), 1)

    def _y(self, value: float) -> float:
        """Give a value's distance from the top in pixels."""
        low, high = self.limits
        return round(_TOP + (high - value) / (high - low) * (self.height - _TOP - _BOTTOM), 1)


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" fill="#222" {style}>{escape(printable(text))}</text>'
