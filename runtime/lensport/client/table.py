"""A grid as tables that fit a terminal, with a row for each position and a column for some of the sites."""

import io
from bisect import bisect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lensport.errors import InvalidRequest, brief
from lensport.outputs.figure import probability_shade, rank_shade, visible
from lensport.terminal import printable
from lensport_schemas.messages import Result, Token

if TYPE_CHECKING:
    from lensport.client.grid import Grid

# Widths are in characters. The label is a row's position and token, and one space comes before each cell.
_LABEL_WIDTH = 16
_NARROWEST_CELL = 11
_WIDEST_CELL = 18
# The styles of a cell, from weak to strong.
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


def print_grid(console: Console, grid: "Grid", pin_names: list[str], unedited: "Grid | None") -> None:
    """Print a grid's tables in colour, then its completion, and that of the `unedited` run if there was one."""
    _Printer(console, grid, pin_names, shading=", shaded by probability", sites_option="--sites").print()
    if unedited is not None:
        console.print(Text.assemble(("Unedited:   ", "bold"), printable(unedited.completion)))


def grid_text(grid: "Grid", width: int) -> str:
    """Give what `print_grid` prints, without colours or trailing spaces."""
    least = _LABEL_WIDTH + 1 + _NARROWEST_CELL
    if width < least:
        raise InvalidRequest(f"a table needs a width of at least {least} characters, not {brief(width)}")
    text = io.StringIO()
    # In a notebook, rich would otherwise display the tables itself, and write nothing to the file.
    console = Console(file=text, width=width, color_system=None, force_terminal=False, force_jupyter=False)
    _Printer(console, grid, pin_texts(grid), shading="", sites_option="width=").print()
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).rstrip()


def pin_texts(grid: "Grid") -> list[str]:
    """Give the text of each of a grid's pins. If an older server does not name a pin, its id stands for it."""
    texts = {token_id: exact.decode(errors="replace") for exact, token_id in grid.pin_ids.items()}
    texts |= {token.id: token.text for token in grid.meta.named_tokens or []}
    return [texts.get(token_id, str(token_id)) for token_id in grid.request.get("pinned_token_ids") or []]


@dataclass(frozen=True, slots=True)
class _Printer:
    """Prints one grid. `shading` ends the top tokens' title, and `sites_option` says how to see other sites."""

    console: Console
    grid: "Grid"
    pin_names: list[str]
    shading: str
    sites_option: str

    def print(self) -> None:
        grid = self.grid
        for table in (*self._lens_tables(), *self._concept_tables()):
            self.console.print(table, "")
        if len(grid.tokens) > grid.meta.prompt_length:
            self.console.print(Text.assemble(("Completion: ", "bold"), printable(grid.completion)))

    def _lens_tables(self) -> Iterator[Table]:
        meta = self.grid.meta
        for index, mode in enumerate(meta.modes if meta.sites else []):
            has_own_name = mode == "jacobian" and meta.lens not in (None, mode)
            title = f"Lens {meta.lens}" if has_own_name else _TITLES[mode]
            yield self._results_table(f"{title}: top token{self.shading}", index, _top_cell)
            for pin, name in enumerate(self.pin_names):
                yield self._results_table(f"{title}: rank of {name!r}", index, partial(_rank_cell, pin))

    def _concept_tables(self) -> Iterator[Table]:
        """Make a table for each concept, with only the sites at which that concept is scored."""
        grid = self.grid
        tokens = [token for token in grid.tokens if token.concepts]
        for number, name in enumerate(grid.meta.concepts or []):
            scored = np.flatnonzero(np.isfinite(grid.concepts[:, :, number]).any(0))
            sites = [(grid.meta.concept_sites or [])[place] for place in scored]
            title = f"Concept {name!r}: " + ("standard deviations above ordinary text" if sites else "no scores here")
            cell = partial(_score_cell, grid.concepts[:, scored, number])
            yield self._table(title, sites, tokens if sites else [], cell)

    def _results_table(self, title: str, mode: int, cell: Callable[[Result], Text]) -> Table:
        meta = self.grid.meta
        tokens = [token for token in self.grid.tokens if token.results]
        # A token's results go by site, and then by mode.
        modes = len(meta.modes)
        return self._table(title, meta.sites, tokens, lambda token, site: cell(token.results[site * modes + mode]))

    def _table(self, title: str, sites: list[str], tokens: list[Token], cell: Callable[[Token, int], Text]) -> Table:
        room = self.console.width - _LABEL_WIDTH
        count = max(1, min(len(sites), room // (_NARROWEST_CELL + 1)))
        # The sites are spaced evenly from the last one back, so that a single column shows the last.
        shown = np.linspace(len(sites) - 1, 0, count).round().astype(int)[::-1].tolist() if sites else []
        cell_width = max(1, min(_WIDEST_CELL, room // count - 1))
        some = f" ({count} of {len(sites)} sites; see {self.sites_option})" if count < len(sites) else ""
        table = Table(
            title=Text(printable(title) + some, "bold"),
            title_justify="left",
            min_width=min(self.console.width, len(title + some)),
            box=None,
            padding=(0, 0, 0, 1),
            pad_edge=False,
        )
        table.add_column("", width=_LABEL_WIDTH, no_wrap=True)
        for site in shown:
            table.add_column(Text(printable(sites[site].removesuffix(".post"))), width=cell_width, no_wrap=True)
        for token in tokens:
            position = f"{token.position:>3}{'+' if token.generated else ' '}"
            label = Text.assemble((position, "dim"), (visible(token), "bold"))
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
    """Show one score of `[positions, sites]`. Position 0 stays empty, since an attention sink's scores mean nothing."""
    score = scores[token.position, site]
    return Text(f"{score:5.1f}", _SHADES[bisect(_SCORE_STEPS, score)]) if token.position else Text()


def _rank_cell(pin: int, result: Result) -> Text:
    if not result.pinned:
        return Text()
    rank = result.pinned[pin].rank
    return Text(str(rank), _SHADES[rank_shade(rank)])
