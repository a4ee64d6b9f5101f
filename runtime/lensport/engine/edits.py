"""Interventions as the vectors of the decoder's one kind of edit."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lensport.backend.decoder import EDIT_ROWS, Edit
from lensport.bundle import layout
from lensport.bundle.folder import Bundle
from lensport.bundle.tensors import widened
from lensport.errors import InvalidRequest
from lensport_schemas.requests import Ablate, Intervention, Steer

_OWN, _TWIN, _WRITE, _PUSH = 0, 2, 4, 6


def edits_of(bundle: Bundle, intervention: Intervention, sites: Sequence[int]) -> list[Edit]:
    positions = None if intervention.positions is None else np.unique(np.array(intervention.positions, np.int64))
    vectors = [_vectors(bundle, intervention, site) for site in sites]
    needs_twin = not isinstance(intervention, Steer | Ablate)
    return [Edit(site, rows, positions, needs_twin) for site, rows in zip(sites, vectors, strict=True)]


def _vectors(bundle: Bundle, intervention: Intervention, site: int) -> NDArray[np.float32]:
    vectors = np.zeros((EDIT_ROWS, bundle.width))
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
    centered = widened(row) - bundle.embeddings[layout.UNEMBEDDING_MEAN_KEY]
    # einsum stays on this thread, where BLAS would start a pool that competes with the engine's.
    direction = np.einsum("i,ij->j", centered, bundle.transports[layout.transport_key(site)]).astype(np.float64)
    size = float(np.linalg.norm(direction))
    if not size > 0:
        raise InvalidRequest(f"token {token_id} has no direction at {bundle.sites[site]}")
    return np.asarray(direction / size)
