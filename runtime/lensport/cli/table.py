"""A result as coloured tables that fit the terminal: a row for each position, a column for some of the sites."""

from bisect import bisect
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lensport.client.grid import Grid
from lensport.outputs.figure import probability_shade, rank_shade, visible
from lensport.terminal import printable
from lensport_schemas.messages import Result, Token

_LABEL_WIDTH, _CELL_WIDTH = 16, 11
_SHADES = (
    "",
    "color(153) on color(17)",
    "color(231) on color(25)",
    "color(16) on color(39)",
    "color(16) on color(123)",
)
# The scores at which a concept's shade gets brighter.
_SCORE_STEPS = (2, 3, 4, 6)
_TITLES = {"jacobian": "Jacobian lens", "logit": "Logit lens"}


def print_grid(console: Console, grid: Grid, pin_names: list[str], unedited: Grid | None) -> None:
    for table in _tables(grid, pin_names, console.width) if grid.meta.sites else ():
        console.print(table, "")
    for table in _concept_tables(grid, console.width):
        console.print(table, "")
    if len(grid.tokens) > grid.meta.prompt_length:
        console.print(Text.assemble(("Completion: ", "bold"), printable(grid.completion)))
    if unedited is not None:
        console.print(Text.assemble(("Unedited:   ", "bold"), printable(unedited.completion)))


def _tables(grid: Grid, pin_names: list[str], width: int) -> Iterator[Table]:
    for index, mode in enumerate(grid.meta.modes):
        named = mode == "jacobian" and grid.meta.lens not in (None, mode)
        title = f"Lens {grid.meta.lens}" if named else _TITLES[mode]
        yield _results_table(grid, f"{title}: top token, shaded by probability", index, _top_cell, width)
        for pin, name in enumerate(pin_names):
            yield _results_table(grid, f"{title}: rank of {name!r}", index, partial(_rank_cell, pin), width)


def _concept_tables(grid: Grid, width: int) -> Iterator[Table]:
    """Each has only the sites at which its concept is scored."""
    tokens = [token for token in grid.tokens if token.concepts]
    for number, name in enumerate(grid.meta.concepts or []):
        own = np.flatnonzero(np.isfinite(grid.concepts[:, :, number]).any(0))
        sites = [(grid.meta.concept_sites or [])[place] for place in own]
        title = f"Concept {name!r}: " + ("standard deviations above ordinary text" if sites else "no scores here")
        yield _table(title, sites, tokens if sites else [], partial(_score_cell, grid.concepts[:, own, number]), width)


def _results_table(grid: Grid, title: str, mode: int, cell: Callable[[Result], Text], width: int) -> Table:
    modes, tokens = len(grid.meta.modes), [token for token in grid.tokens if token.results]
    return _table(title, grid.meta.sites, tokens, lambda token, site: cell(token.results[site * modes + mode]), width)


def _table(title: str, sites: list[str], tokens: list[Token], cell: Callable[[Token, int], Text], width: int) -> Table:
    count = max(1, min(len(sites), (width - _LABEL_WIDTH) // (_CELL_WIDTH + 1)))
    shown = np.linspace(len(sites) - 1, 0, count).round().astype(int)[::-1].tolist()[: len(sites)]
    cell_width = max(1, min(18, (width - _LABEL_WIDTH) // count - 1))
    some = f" ({count} of {len(sites)} sites; see --sites)" if count < len(sites) else ""
    table = Table(
        title=Text(printable(title) + some, "bold"),
        title_justify="left",
        min_width=min(width, len(title + some)),
        box=None,
        padding=(0, 0, 0, 1),
        pad_edge=False,
    )
    table.add_column("", width=_LABEL_WIDTH, no_wrap=True)
    for site in shown:
        table.add_column(Text(printable(sites[site].removesuffix(".post"))), width=cell_width, no_wrap=True)
    for token in tokens:
        label = Text.assemble(
            (f"{token.position:>3}{'+' if token.generated else ' '}", "dim"), (visible(token), "bold")
        )
        table.add_row(label, *(_padded(cell(token, site), cell_width) for site in shown))
    return table


def _padded(text: Text, width: int) -> Text:
    text.truncate(width, overflow="ellipsis", pad=True)
    return text


def _top_cell(result: Result) -> Text:
    if not result.top:
        return Text()
    return Text(visible(result.top[0]), _SHADES[probability_shade(result)])


def _score_cell(scores: NDArray[np.float32], token: Token, site: int) -> Text:
    """Position 0 is an attention sink, whose scores mean nothing."""
    score = scores[token.position, site]
    return Text(f"{score:5.1f}", _SHADES[bisect(_SCORE_STEPS, score)]) if token.position else Text()


def _rank_cell(pin: int, result: Result) -> Text:
    if not result.pinned:
        return Text()
    rank = result.pinned[pin].rank
    return Text(str(rank), _SHADES[rank_shade(rank)])
