"""Two lenses, or two checkpoints, on the same tokens: how far their readouts overlap, and which tokens move."""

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

_TOP, _CANDIDATES = 10, 64


@dataclass(frozen=True, slots=True)
class Side:
    """`name` is one of the bundle's lenses, `logit`, or None for its first."""

    lens: Lens
    name: str | None

    @property
    def sites(self) -> list[str]:
        listed = [
            each for each in self.lens.manifest.get("lensport", {}).get("lenses", []) if each["name"] == self.name
        ]
        return [site_id(block) for block in listed[0]["blocks"]] if listed else self.lens.sites

    def read(self, **fields: Any) -> Grid:
        chosen: dict[str, Any] = (
            {"modes": "logit"} if self.name == "logit" else {"modes": "jacobian", "lens": self.name}
        )
        return self.lens.analyze(max_new_tokens=0, logprobs=True, **chosen, **fields).collect()


class Overlap(msgspec.Struct, frozen=True):
    """Means over the positions: whether the top tokens are the same, and the share of the top 10 that is."""

    site: str
    top_1: float
    top_10: float


class Mover(msgspec.Struct, frozen=True):
    """`first` and `second` are its mean probability over all cells. `site` and `position` are where it moves most."""

    id: int
    text: str
    first: float
    second: float
    site: str
    position: int


class Comparison(msgspec.Struct, frozen=True):
    token_ids: list[int]
    overlap: list[Overlap]
    rising: list[Mover]
    falling: list[Mover]


def compare(
    first: Side, second: Side, given: dict[str, Any], sites: list[str] | None, *, words_only: bool, count: int
) -> Comparison:
    """`given` is a prompt or a chat, which the first side tokenizes for both."""
    token_ids = [token.id for token in first.lens.tokenize(**given)]
    sites = [site for site in first.sites if site in second.sites] if sites is None else sites
    if not sites:
        raise InvalidRequest("there is no site to compare")
    shared = {"input_token_ids": token_ids, "sites": sites}
    grids = [side.read(top_k=_TOP, filter_non_word_tokens=words_only, **shared) for side in (first, second)]
    texts = _texts(grids)
    ours, theirs = (grid.top_ids[:, :, 0] for grid in grids)
    in_both = (ours[..., None] == theirs[..., None, :]).any(-1).mean((0, 2))
    overlap = list(map(Overlap, sites, (ours[..., 0] == theirs[..., 0]).mean(0).tolist(), in_both.tolist()))
    # A token may be in only one side's top 10, so the likeliest movers are read again, exactly, on both.
    pins = _candidates(grids)
    before, after = (_probabilities(side.read(top_k=1, pinned_token_ids=pins, **shared)) for side in (first, second))
    movers = []
    for index, token_id in enumerate(pins):
        change = after[..., index] - before[..., index]
        position, site = np.unravel_index((change * np.sign(change.mean())).argmax(), change.shape)
        means = float(before[..., index].mean()), float(after[..., index].mean())
        movers.append(Mover(token_id, texts[token_id], *means, sites[site], int(position)))
    movers.sort(key=lambda mover: mover.first - mover.second)
    rising, falling = [m for m in movers if m.second > m.first], [m for m in movers[::-1] if m.second < m.first]
    return Comparison(token_ids, overlap, rising[:count], falling[:count])


def _texts(grids: list[Grid]) -> dict[int, str]:
    """Of every token seen. The two sides must agree on them."""
    ours, theirs = (
        {token.id: token.text for token in grid.tokens}
        | {entry.id: entry.text for token in grid.tokens for result in token.results for entry in result.top}
        for grid in grids
    )
    if any(ours[token_id] != theirs[token_id] for token_id in ours.keys() & theirs.keys()):
        raise LensportError("these two have different vocabularies, so their tokens can't be compared")
    return ours | theirs


def _candidates(grids: list[Grid]) -> list[int]:
    changes: dict[int, float] = defaultdict(float)
    for sign, grid in zip((-1, 1), grids, strict=True):
        for entry in (entry for token in grid.tokens for result in token.results for entry in result.top):
            changes[entry.id] += sign * math.exp(entry.logprob or 0)
    ranked = sorted(changes, key=changes.__getitem__)
    return sorted({*ranked[:_CANDIDATES], *ranked[-_CANDIDATES:]})


def _probabilities(grid: Grid) -> np.ndarray:
    """`[positions, sites, pins]`"""
    return np.exp(grid.pinned_logprobs[:, :, 0].astype(np.float64))
