"""Draw a result as an SVG figure, with a row for each position that was read and a column for each site."""

import base64
import math
from html import escape

from lensport.errors import InvalidRequest, brief
from lensport.terminal import printable
from lensport_schemas.messages import Atom, Meta, NamedToken, PromptToken, Result, Token, TopToken
from lensport_schemas.requests import Mode

# These are in pixels: a row's height, the room for the headings and for a row's label, and a character's width.
_ROW = 20
_TOP = 64
_LABEL = 130
_CHARACTER = 7
# A token with more characters than this is cut short.
_LONGEST_TEXT = 12
# The shades go from weak to strong. Each has a fill, and a colour of text that can be read on it.
_SHADES = (("#ffffff", "#111"), ("#dbe9f6", "#111"), ("#a6cde4", "#111"), ("#2b6fb0", "#fff"), ("#0b3a73", "#fff"))
# A cell gets one shade stronger for each of these that it reaches.
_PROBABILITIES = (0.1, 0.3, 0.6, 0.9)
_RANKS = (1000, 100, 10, 1)


def figure(meta: Meta, tokens: list[Token], *, mode: Mode | None, pin: int | None, title: str | None) -> str:
    """Draw each cell's top token, or the rank of the pin with the number `pin`. `Grid.svg` has the details."""
    mode = mode or meta.modes[0]
    read = [token for token in tokens if token.results]
    if mode not in meta.modes or not read:
        raise InvalidRequest(f"this result has no readouts in the mode {brief(mode)}")
    rows = [[_cell(result, pin) for result in token.results if result.mode == mode] for token in read]
    column = 10 + _CHARACTER * max(len(text) for row in rows for text, _ in row)
    lens = "logit lens" if mode == "logit" else f"lens {meta.lens or mode}"
    edits = "".join(f", {edit['kind']}" for edit in meta.interventions or [])
    headings = [title or f"{meta.model_repo}, {lens}{edits}", _legend(read[0].results[0], pin)]
    width = max(_LABEL + column * len(meta.sites), _CHARACTER * max(map(len, headings))) + 16
    height = _TOP + _ROW * len(rows) + 8
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'font-family="monospace" font-size="11" role="img"><title>{escape(printable(headings[0]))}</title>',
        '<rect width="100%" height="100%" fill="#fff"/>',
        svg_text(8, 18, headings[0], 'font-weight="bold"'),
        svg_text(8, 34, headings[1], 'fill="#444"'),
        svg_text(8, _TOP - 6, "token / block", 'fill="#444"'),
    ]
    for index, site in enumerate(meta.sites):
        parts.append(svg_text(_LABEL + column * index + 5, _TOP - 6, block_label(site), 'fill="#444"'))
    for y, token, row in zip(range(_TOP, height, _ROW), read, rows, strict=False):
        parts.append(svg_text(8, y + 14, f"{token.position} {_short(visible(token))}", 'font-weight="bold"'))
        for x, (text, shade) in zip(range(_LABEL, width, column), row, strict=False):
            fill, ink = _SHADES[shade]
            parts.append(f'<rect x="{x}" y="{y}" width="{column}" height="{_ROW}" fill="{fill}" stroke="#ddd"/>')
            parts.append(svg_text(x + 5, y + 14, text, f'fill="{ink}"'))
    return "\n".join([*parts, "</svg>\n"])


def visible(token: Token | PromptToken | NamedToken | TopToken | Atom) -> str:
    """Spell a token with its spaces, newlines and stray bytes made visible, and control characters made harmless."""
    exact = token.bytes_base64
    text = token.text if exact is None else base64.b64decode(exact).decode(errors="backslashreplace")
    return printable(text.replace(" ", "·"))


def quoted(token: PromptToken | TopToken) -> str:
    """A token as it is named in a sentence: its text in quotes, or its bytes if it is no whole text."""
    return repr(base64.b64decode(token.bytes_base64) if "\ufffd" in token.text and token.bytes_base64 else token.text)


def block_label(site: str) -> str:
    """A site's block number, such as `4` for `block.004.post`."""
    return site.removeprefix("block.").removesuffix(".post").lstrip("0") or "0"


def probability_shade(result: Result) -> int:
    """Choose a shade, from 0 to 4, by the top token's probability. Without log-probabilities it is 0."""
    logprob = result.top[0].logprob if result.top else None
    return 0 if logprob is None else sum(math.exp(min(0, logprob)) >= step for step in _PROBABILITIES)


def rank_shade(rank: int) -> int:
    """Choose a shade, from 0 to 4, by a pin's rank."""
    return sum(rank <= step for step in _RANKS)


def _cell(result: Result, pin: int | None) -> tuple[str, int]:
    """Give a cell's text and its shade."""
    if pin is None:
        return _short(visible(result.top[0])) if result.top else "", probability_shade(result)
    if not 0 <= pin < len(result.pinned or []) or result.pinned is None:
        raise InvalidRequest(f"no pin number {pin}; this result has {len(result.pinned or [])} pins, counted from 0")
    return str(result.pinned[pin].rank), rank_shade(result.pinned[pin].rank)


def _legend(result: Result, pin: int | None) -> str:
    if pin is not None:
        return "The pinned token's rank, darker from 1,000, 100, 10 and 1"
    shaded = result.top and result.top[0].logprob is not None
    return "The top token" + (", darker from a probability of 0.1, 0.3, 0.6 and 0.9" if shaded else "")


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 1] + "…"


def svg_text(x: int, y: int, text: str, style: str) -> str:
    """An SVG element that shows any text safely. `style` has its further attributes."""
    return f'<text x="{x}" y="{y}" {style}>{escape(printable(text))}</text>'
