"""The result of activation patching, as an array and as a heat map."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lensport.client.alignment import common_start
from lensport.outputs.figure import visible
from lensport.outputs.heat_map import HeatMap
from lensport_schemas.messages import PromptToken

# A common start that is longer than this, such as a system prompt, is drawn as one row.
_LONGEST_START_DRAWN = 8


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class PatchingMap:
    """How much of the clean run's answer each of its residuals restores in the corrupted run, from `Lens.trace`.

    Printing it gives a table, and in a notebook it draws itself.

    Args:
        shares: `[positions, sites]`, by the corrupted prompt's positions. 0 means that the patch changed nothing, and
            1 that it restored the clean run's value. A position that was left out, or has no partner, is NaN.
        sites: The names of the sites that were patched.
        tokens: The corrupted prompt's tokens.
        clean_tokens: The clean prompt's tokens.
        partners: `[positions]`. The clean prompt's position from which each one was patched, or -1 if it has none.
        target: What was measured, in words.
        clean_value: The target's value in the clean run.
        corrupted_value: The target's value in the corrupted run, with no patch.
    """

    shares: NDArray[np.float32]
    sites: list[str]
    tokens: list[PromptToken]
    clean_tokens: list[PromptToken]
    partners: NDArray[np.int64]
    target: str
    clean_value: float
    corrupted_value: float

    def svg(self, *, title: str | None = None) -> str:
        """Draw the heat map as SVG, with a row for each position and a column for each site.

        Args:
            title: The figure's heading, in place of the usual one.
        """
        return heat_map_of(self, title).svg()

    def to_text(self, *, width: int = 120) -> str:
        """Write the table that `lensport trace` prints, without its colours.

        Args:
            width: The most characters in a line. Sites that do not fit go into further tables.
        """
        return heat_map_of(self).text(width).plain

    def __str__(self) -> str:
        return self.to_text()

    def __repr__(self) -> str:
        return f"PatchingMap({len(self.tokens)} positions, {len(self.sites)} sites, target={self.target!r})"

    def _repr_svg_(self) -> str:
        return self.svg()


def heat_map_of(found: PatchingMap, title: str | None = None) -> HeatMap:
    """Label a map's rows and columns. A row whose two tokens differ shows both, the clean one first."""
    labels = {}
    for token, partner in zip(found.tokens, found.partners.tolist(), strict=True):
        if partner < 0:
            labels[token.position] = f"{token.position} {visible(token)} (no partner)"
        elif not np.isnan(found.shares[token.position]).all():
            donor = found.clean_tokens[partner]
            differing = "" if donor.id == token.id else f"{visible(donor)} → "
            labels[token.position] = f"{token.position} {differing}{visible(token)}"
    start = common_start(found.tokens, found.clean_tokens)
    alike = [position for position in labels if position < start and not found.shares[position].any()]
    if len(alike) > _LONGEST_START_DRAWN:
        labels = {position: label for position, label in labels.items() if not alike[0] < position <= alike[-1]}
        labels[alike[0]] = f"{alike[0]}-{alike[-1]} (common start)"
    values = f"{found.clean_value:.2f} in the clean run, {found.corrupted_value:.2f} in the corrupted run"
    return HeatMap(
        title=title or "Percent of the effect that each patch restores",
        notes=[f"Target: {found.target}", values],
        rows=list(labels.values()),
        sites=found.sites,
        shares=found.shares[list(labels)],
    )
