"""Compare two lenses, or two checkpoints, on the same tokens.

Each side reads the input twice. The first reading gives every cell's top tokens, and so how far the two sides overlap.
It also suggests which tokens' probabilities differ most, but only roughly, since a token may be in one side's top list
alone. So the second reading pins the likeliest of those, and measures them exactly on both sides.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from lensport.client.grid import Grid
from lensport.client.lens import Lens
from lensport.errors import InvalidRequest, LensportError
from lensport_schemas.manifest import site_id

_TOP = 10
# This many rising tokens are pinned, and as many falling ones. Together they are within a server's default limit.
_CANDIDATES = 64


@dataclass(frozen=True, slots=True)
class Side:
    """One of the two that are compared. `name` is one of the bundle's lenses, `logit`, or None for its first lens."""

    lens: Lens
    name: str | None

    @property
    def sites(self) -> list[str]:
        """The sites that this side's lens has."""
        for listed in self.lens.manifest.get("lensport", {}).get("lenses", []):
            if listed["name"] == self.name:
                return [site_id(block) for block in listed["blocks"]]
        return self.lens.sites

    def read(self, **fields: Any) -> Grid:
        """Read an input through this side's lens, with log-probabilities."""
        mode, name = ("logit", None) if self.name == "logit" else ("jacobian", self.name)
        return self.lens.analyze(max_new_tokens=0, logprobs=True, modes=mode, lens=name, **fields).collect()


class Overlap(msgspec.Struct, frozen=True):
    """How far the two sides agree at one site, as a mean over the positions.

    Attributes:
        site: The site.
        top_1: The share of the positions at which both have the same top token.
        top_10: The share of the first side's top 10 tokens that are also among the second's.
    """

    site: str
    top_1: float
    top_10: float


class Mover(msgspec.Struct, frozen=True):
    """A token whose probability differs between the sides.

    Attributes:
        id: The token's id.
        text: Its text.
        first: Its mean probability over all the cells, on the first side.
        second: The same on the second side.
        site: The site of the cell in which it moves most.
        position: That cell's position.
    """

    id: int
    text: str
    first: float
    second: float
    site: str
    position: int


class Comparison(msgspec.Struct, frozen=True):
    """The result of `compare`. `rising` are likelier on the second side, and the largest change comes first."""

    token_ids: list[int]
    overlap: list[Overlap]
    rising: list[Mover]
    falling: list[Mover]


def compare(
    first: Side, second: Side, given: dict[str, Any], sites: list[str] | None, *, words_only: bool, count: int
) -> Comparison:
    """Compare two sides on one input.

    Args:
        first: The side that also tokenizes the input for both.
        second: The other side.
        given: A prompt or a chat, as a request's fields.
        sites: The sites to compare. By default, all that both sides have.
        words_only: Whether the top lists have only word tokens.
        count: How many rising tokens to list, and how many falling ones.
    """
    token_ids = [token.id for token in first.lens.tokenize(**given)]
    sites = [site for site in first.sites if site in second.sites] if sites is None else sites
    if not sites:
        raise InvalidRequest("there is no site to compare")
    shared = {"input_token_ids": token_ids, "sites": sites}
    grids = [side.read(top_k=_TOP, filter_non_word_tokens=words_only, **shared) for side in (first, second)]
    texts = _texts(grids)
    pins = _candidates(grids)
    before, after = (_probabilities(side.read(top_k=1, pinned_token_ids=pins, **shared)) for side in (first, second))
    movers = [_mover(pin, texts[pin], before[..., index], after[..., index], sites) for index, pin in enumerate(pins)]
    movers.sort(key=lambda mover: mover.first - mover.second)
    rising = [mover for mover in movers if mover.second > mover.first]
    falling = [mover for mover in reversed(movers) if mover.second < mover.first]
    return Comparison(token_ids, _overlaps(grids, sites), rising[:count], falling[:count])


def _overlaps(grids: list[Grid], sites: list[str]) -> list[Overlap]:
    ours, theirs = (grid.top_ids[:, :, 0] for grid in grids)  # [positions, sites, k]
    same_top = ours[..., 0] == theirs[..., 0]
    in_both = (ours[..., None] == theirs[..., None, :]).any(-1)
    return list(map(Overlap, sites, same_top.mean(0).tolist(), in_both.mean((0, 2)).tolist()))


def _mover(token_id: int, text: str, before: np.ndarray, after: np.ndarray, sites: list[str]) -> Mover:
    """Describe a token by its probabilities `[positions, sites]`. It moves most where it goes furthest its own way."""
    change = after - before
    position, site = np.unravel_index((change * np.sign(change.mean())).argmax(), change.shape)
    return Mover(token_id, text, float(before.mean()), float(after.mean()), sites[site], int(position))


def _texts(grids: list[Grid]) -> dict[int, str]:
    """Give the text of every token that either side shows, and refuse two sides whose vocabularies differ."""
    ours, theirs = (
        {token.id: token.text for token in grid.tokens}
        | {entry.id: entry.text for token in grid.tokens for result in token.results for entry in result.top}
        for grid in grids
    )
    if any(ours[token_id] != theirs[token_id] for token_id in ours.keys() & theirs.keys()):
        raise LensportError("these two have different vocabularies, so their tokens can't be compared")
    return ours | theirs


def _candidates(grids: list[Grid]) -> list[int]:
    """Choose the tokens that seem to rise or fall most. Outside a top list, a token's probability counts as 0."""
    changes: dict[int, float] = defaultdict(float)
    for sign, grid in zip((-1, 1), grids, strict=True):
        for entry in (entry for token in grid.tokens for result in token.results for entry in result.top):
            changes[entry.id] += sign * math.exp(entry.logprob or 0)
    ranked = sorted(changes, key=changes.__getitem__)
    return sorted({*ranked[:_CANDIDATES], *ranked[-_CANDIDATES:]})


def _probabilities(grid: Grid) -> np.ndarray:
    """Give the pins' probabilities in a grid of one mode, `[positions, sites, pins]`."""
    return np.exp(grid.pinned_logprobs[:, :, 0].astype(np.float64))
