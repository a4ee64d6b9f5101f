"""Interventions as the decoder's edit inputs.

Every kind is `h + (A h + B twin)^T W + norm(h) u`, where A, B and W have two rows each and `twin` is the same
token's residual in an unedited pass. An edit is the seven rows `[A; B; W; u]`, and all zeros is no edit.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lensport.bundle import layout
from lensport.bundle.folder import Bundle
from lensport.errors import InvalidRequest
from lensport_schemas.requests import Ablate, Intervention, Steer

_OWN, _TWIN, _WRITE, _PUSH = 0, 2, 4, 6


@dataclass(frozen=True, slots=True)
class Edit:
    """`positions` are absolute; None means all but 0."""

    site: int
    vectors: NDArray[np.float32]  # [7, width]
    positions: NDArray[np.int64] | None
    needs_twin: bool


@dataclass(frozen=True, slots=True)
class EditInputs:
    vectors: NDArray[np.float32]  # [edits, 7, width]
    index: NDArray[np.int64]  # [rounds, sites, batch, tokens]
    twins: NDArray[np.int64]  # [batch]


def edits_of(bundle: Bundle, intervention: Intervention, sites: Sequence[int]) -> list[Edit]:
    positions = None if intervention.positions is None else np.unique(np.array(intervention.positions, np.int64))
    vectors = [_vectors(bundle, intervention, site) for site in sites]
    needs_twin = not isinstance(intervention, Steer | Ablate)
    return [Edit(site, rows, positions, needs_twin) for site, rows in zip(sites, vectors, strict=True)]


def edit_inputs(edits: Sequence[Sequence[Edit]], positions: NDArray[np.int64], sites: int, width: int) -> EditInputs:
    """`edits` has a list for each row of `positions`. A row's twin, if it needs one, is the next row."""
    flat = [(row, edit) for row, row_edits in enumerate(edits) for edit in row_edits]
    rounds = max(Counter((row, edit.site) for row, edit in flat).values(), default=0)
    index, twins = (
        np.zeros((rounds, sites, *positions.shape), np.int64),
        np.arange(len(positions), dtype=np.int64),
    )
    used: Counter[tuple[int, int]] = Counter()
    for number, (row, edit) in enumerate(flat, 1):
        where = positions[row] > 0 if edit.positions is None else np.isin(positions[row], edit.positions)
        index[used[row, edit.site], edit.site, row, where] = number
        used[row, edit.site] += 1
        if edit.needs_twin:
            twins[row] = row + 1
    vectors = np.stack([np.zeros((7, width), np.float32), *(edit.vectors for _, edit in flat)])
    return EditInputs(vectors, index, twins)


def _vectors(bundle: Bundle, intervention: Intervention, site: int) -> NDArray[np.float32]:
    vectors = np.zeros((7, bundle.width))
    direction = _direction(bundle, site, intervention.token_id)
    if isinstance(intervention, Steer):
        vectors[_PUSH] = intervention.strength * direction
    elif isinstance(intervention, Ablate):
        vectors[_OWN], vectors[_WRITE] = -direction, direction
    else:
        pair = np.stack([direction, _direction(bundle, site, intervention.with_token_id)])
        coordinates = np.linalg.pinv(pair.T, rcond=1e-6)
        vectors[_OWN:_TWIN], vectors[_TWIN:_WRITE], vectors[_WRITE:_PUSH] = (
            -coordinates,
            coordinates[::-1],
            pair,
        )
    return vectors.astype(np.float32)


def _direction(bundle: Bundle, site: int, token_id: int) -> NDArray[np.float64]:
    """`J^T (w - mean of w)` at unit length."""
    row = bundle.embeddings[bundle.manifest.lensport.unembedding_key][token_id]
    centered = row.astype(np.float32) - bundle.embeddings[layout.UNEMBEDDING_MEAN_KEY]
    # einsum stays on this thread, where BLAS would start a pool that competes with the engine's.
    direction = np.einsum("i,ij->j", centered, bundle.transports[layout.transport_key(site)]).astype(np.float64)
    size = float(np.linalg.norm(direction))
    if not size > 0:
        raise InvalidRequest(f"token {token_id} has no direction at {bundle.sites[site]}")
    return np.asarray(direction / size)
