"""Activation patching: find where the difference between two prompts reaches the model's answer.

The model runs on a *clean* prompt and on a *corrupted* one. Then it runs on the corrupted prompt again, with the
residual at one site and position replaced by the clean run's. That cell's share of the effect is

    (patched - corrupted) / (clean - corrupted)

where each is the target's value in that run. So 0 means that the patch changed nothing, and 1 that it restored the
clean run's value.

A plain loop costs one forward pass for each cell. Here it costs less, in three ways:

- Some cells need no run. Before the prompts first differ, both runs have the same residuals, so the share is 0. After
  the last block only the last position reaches the answer, so the share is 1 there and 0 elsewhere.
- A patch changes nothing before its own position, so the prefix cache supplies those tokens. The positions go from last
  to first, so that whatever an earlier patch left in the cache is long enough for the next.
- Many patches are in flight at once, and share the engine's steps.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lensport.backend.buffers import Floats, Ints
from lensport.bundle.sites import Sites
from lensport.client.alignment import NO_PARTNER, common_start, partners_of
from lensport.client.fields import AnyInput, TokenLike, site_ids
from lensport.client.many import fields_of
from lensport.client.patching_map import PatchingMap
from lensport.client.target import NEXT_TOKEN, Target
from lensport.errors import InvalidRequest, UnsupportedSite, brief
from lensport.outputs.figure import quoted
from lensport.progress import progress_bar
from lensport_schemas.requests import Input

if TYPE_CHECKING:
    from lensport.client.lens import Lens

# Below this difference between the two runs, a share would be mostly rounding error.
_SMALLEST_EFFECT = 1e-3
# The clean residuals that are fetched at once. With their projections they take 16 MiB, a quarter of a server's limit.
_NUMBERS_AT_ONCE = 2**21


def trace(
    lens: "Lens",
    clean: AnyInput,
    corrupted: AnyInput,
    *,
    target: TokenLike | None,
    versus: TokenLike | None,
    sites: Sites | None,
    positions: Sequence[int] | None,
    cache_salt: str | None,
    progress: bool,
) -> PatchingMap:
    """Compute a patching map. `Lens.trace` describes the arguments."""
    donor = lens.tokenize(**fields_of(0, clean, Input.__struct_fields__, "trace"))
    receiver = lens.tokenize(**fields_of(1, corrupted, Input.__struct_fields__, "trace"))
    start = common_start(donor, receiver)
    if start == len(donor) == len(receiver):
        raise InvalidRequest("the two prompts have the same tokens, so there is nothing to patch")
    partners, names = partners_of(receiver, donor), _site_names(lens, sites)
    wanted = [position for position in _positions(positions, len(receiver)) if partners[position] != NO_PARTNER]
    clean_run, corrupted_run = (
        {"input_token_ids": [token.id for token in tokens], "cache_salt": cache_salt} for tokens in (donor, receiver)
    )
    measure = _target(lens, [clean_run, corrupted_run], target, versus)
    clean_value, corrupted_value = map(measure.value, lens.analyze_many([clean_run, corrupted_run], **measure.fields))
    effect = clean_value - corrupted_value
    if abs(effect) < _SMALLEST_EFFECT:
        raise InvalidRequest(f"{measure} is {clean_value:.3f} after both prompts, so there is no effect to restore")

    shares = np.full((len(receiver), len(names)), np.nan, np.float32)
    shares[wanted] = 0
    last_site, last_position = lens.sites[-1], len(receiver) - 1
    if last_site in names and last_position in wanted:
        shares[last_position, names.index(last_site)] = 1
    run_sites = [name for name in names if name != last_site]
    run_positions = [position for position in wanted[::-1] if position >= start or partners[position] != position]
    cells = [(position, names.index(name)) for position in run_positions for name in run_sites]
    patches = _patches(lens, clean_run, run_sites, run_positions, partners) if cells else []
    grids = lens.analyze_many(({"interventions": [patch]} for patch in patches), **corrupted_run, **measure.fields)
    # A patch costs the tokens from its position on.
    costs = np.cumsum([len(receiver) - position for position, _ in cells]).tolist()
    with progress_bar("Patching", max(costs, default=0), shown=progress and bool(cells)) as report:
        for cell, grid, done in zip(cells, grids, costs, strict=True):
            shares[cell] = (measure.value(grid) - corrupted_value) / effect
            report(done)
    return PatchingMap(
        shares=shares,
        sites=names,
        tokens=receiver,
        clean_tokens=donor,
        partners=partners,
        target=str(measure),
        clean_value=clean_value,
        corrupted_value=corrupted_value,
    )


def _site_names(lens: "Lens", sites: Sites | None) -> list[str]:
    known = lens.sites
    names = known if sites is None else list(dict.fromkeys(site_ids(sites, lambda: known)))
    if unknown := [name for name in names if name not in known]:
        raise UnsupportedSite(f"no site {brief(unknown[0])}; this bundle has {known[0]} to {known[-1]}")
    if not names:
        raise InvalidRequest("give at least one site to patch")
    return names


def _positions(given: Sequence[int] | None, length: int) -> list[int]:
    """The corrupted prompt's positions that were asked for, in ascending order."""
    if given is None:
        return list(range(length))
    chosen = set()
    for position in given:
        if not isinstance(position, int | np.integer) or not -length <= position < length:
            raise InvalidRequest(f"the corrupted prompt has {length} tokens, and no position {brief(position)}")
        chosen.add(int(position) % length)
    return sorted(chosen)


def _target(lens: "Lens", runs: list[dict[str, Any]], target: TokenLike | None, versus: TokenLike | None) -> Target:
    """The target that was asked for, or else the clean run's likeliest next token against the corrupted run's."""
    if target is not None:
        return Target.of(lens, target, versus)
    if versus is not None:
        raise InvalidRequest("versus needs a target to be compared with")
    clean, corrupted = (grid.tokens[-1].results[0].top[0] for grid in lens.analyze_many(runs, **NEXT_TOKEN))
    if clean.id == corrupted.id:
        raise InvalidRequest(f"the model continues both prompts with {quoted(clean)}, so name a target")
    return Target.of(lens, clean.id, corrupted.id)


def _patches(
    lens: "Lens", clean_run: dict[str, Any], sites: list[str], positions: list[int], partners: Ints
) -> Iterator[dict[str, Any]]:
    """One intervention for each position, and within that for each site."""
    at_once = max(1, _NUMBERS_AT_ONCE // (len(sites) * lens.manifest["target_site"]["width"]))
    for first in range(0, len(positions), at_once):
        group = positions[first : first + at_once]
        found = lens.activations(sites=sites, read_positions=partners[group].tolist(), **clean_run)
        residuals: dict[int, Floats] = dict(zip(found.positions.tolist(), found.residuals, strict=True))
        for position in group:
            for site, vector in zip(sites, residuals[partners[position]], strict=True):
                yield {"kind": "patch", "sites": [site], "positions": [position], "vectors": [vector]}
