"""A result as coloured tables that fit the terminal: a row for each position, a column for some of the sites."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lensport.client.grid import Grid
from lensport.outputs.figure import probability_shade, rank_shade, visible
from lensport.terminal import printable
from lensport_schemas.messages import Result

_LABEL_WIDTH, _CELL_WIDTH = 16, 11
_SHADES = (
    "",
    "color(153) on color(17)",
    "color(231) on color(25)",
    "color(16) on color(39)",
    "color(16) on color(123)",
)
_TITLES = {"jacobian": "Jacobian lens", "logit": "Logit lens"}


def print_grid(console: Console, grid: Grid, pin_names: list[str], unedited: Grid | None) -> None:
    for table in _tables(grid, pin_names, console.width) if grid.meta.sites else ():
        console.print(table, "")
    if len(grid.tokens) > grid.meta.prompt_length:
        console.print(Text.assemble(("Completion: ", "bold"), printable(grid.completion)))
    if unedited is not None:
        console.print(Text.assemble(("Unedited:   ", "bold"), printable(unedited.completion)))


def _tables(grid: Grid, pin_names: list[str], width: int) -> Iterator[Table]:
    for index, mode in enumerate(grid.meta.modes):
        named = mode == "jacobian" and grid.meta.lens not in (None, mode)
        title = f"Lens {grid.meta.lens}" if named else _TITLES[mode]
        yield _table(grid, f"{title}: top token, shaded by probability", index, _top_cell, width)
        for pin, name in enumerate(pin_names):
            yield _table(grid, f"{title}: rank of {name!r}", index, partial(_rank_cell, pin), width)


def _table(grid: Grid, title: str, mode: int, cell: Callable[[Result], Text], width: int) -> Table:
    sites, modes = grid.meta.sites, len(grid.meta.modes)
    count = max(1, min(len(sites), (width - _LABEL_WIDTH) // (_CELL_WIDTH + 1)))
    shown = np.linspace(len(sites) - 1, 0, count).round().astype(int)[::-1].tolist()
    cell_width = max(1, min(18, (width - _LABEL_WIDTH) // count - 1))
    some = f" ({count} of {len(sites)} sites; see --sites)" if count < len(sites) else ""
    table = Table(
        title=Text(printable(title) + some, "bold"),
        title_justify="left",
        box=None,
        padding=(0, 0, 0, 1),
        pad_edge=False,
    )
    table.add_column("", width=_LABEL_WIDTH, no_wrap=True)
    for site in shown:
        table.add_column(Text(printable(sites[site].removesuffix(".post"))), width=cell_width, no_wrap=True)
    for token in (token for token in grid.tokens if token.results):
        label = Text.assemble(
            (f"{token.position:>3}{'+' if token.generated else ' '}", "dim"), (visible(token), "bold")
        )
        table.add_row(label, *(_padded(cell(token.results[site * modes + mode]), cell_width) for site in shown))
    return table


def _padded(text: Text, width: int) -> Text:
    text.truncate(width, overflow="ellipsis", pad=True)
    return text


def _top_cell(result: Result) -> Text:
    if not result.top:
        return Text()
    return Text(visible(result.top[0]), _SHADES[probability_shade(result)])


def _rank_cell(pin: int, result: Result) -> Text:
    if not result.pinned:
        return Text()
    rank = result.pinned[pin].rank
    return Text(str(rank), _SHADES[rank_shade(rank)])
