"""Write each kind of intervention in the one form of edit that the decoder computes.

That form is `h - d * h + (A h + B twin)^T W + norm(h) u + c`, and whatever a kind does not set is zero. With v for a
unit direction:

    steer    u = strength * v
    ablate   A = -v and W = v, which removes the part of h along v
    swap     A h = minus the coordinates of h along two tokens' directions, B twin = the twin's, exchanged,
             and W = strength * those directions
    add      c = strength * vector
    patch    d = 1, and c is the position's own vector
"""

import numpy as np
from numpy.typing import NDArray

from lensport.backend.decoders.decoder import CONSTANT, DROP, EDIT_ROWS, OWN, PUSH, TWIN, WRITE, Edit
from lensport.bundle import layout
from lensport.bundle.folder import Bundle
from lensport.bundle.lenses import BundleLens
from lensport.bundle.tensors import widened
from lensport.engine.rotation import rotated
from lensport.errors import InvalidRequest
from lensport_schemas.requests import Ablate, Add, Intervention, Patch, Steer, Swap


def edit_of(bundle: Bundle, lens: BundleLens, intervention: Intervention, site: int) -> Edit:
    """Turn a checked intervention into its edit at one site."""
    positions = None
    order = None
    if intervention.positions is not None:
        positions, order = np.unique(np.array(intervention.positions, np.int64), return_index=True)
    constants = np.array(intervention.vectors, np.float32)[order] if isinstance(intervention, Patch) else None
    vectors = _vectors(bundle, lens, intervention, site)
    needs_twin = isinstance(intervention, Swap)
    if not isinstance(intervention, Patch) and intervention.control is not None:
        vectors = _control_of(vectors, intervention.control)
        needs_twin = isinstance(intervention, Swap | Ablate)
    return Edit(site, vectors.astype(np.float32), positions, needs_twin, constants)


def direction(bundle: Bundle, lens: BundleLens, site: int, token_id: int) -> NDArray[np.float64]:
    """Return a token's direction at a site: `J^T (w - mean of w)` at unit length, for its unembedding row w."""
    row = bundle.unembedding[token_id]
    centered = widened(row) - bundle.embeddings[layout.UNEMBEDDING_MEAN_KEY]
    # einsum stays on this thread, where BLAS would start a pool that competes with the engine's.
    return _unit(np.einsum("i,ij->j", centered, lens.matrix(site)), f"token {token_id} at {bundle.sites[site]}")


def _vectors(bundle: Bundle, lens: BundleLens, intervention: Intervention, site: int) -> NDArray[np.float64]:
    """Return an edit's rows. Only add and patch need the rows from `CONSTANT` on, which old decoders don't take."""
    vectors = np.zeros((EDIT_ROWS if isinstance(intervention, Add | Patch) else CONSTANT, bundle.width))
    match intervention:
        case Steer(strength=strength):
            vectors[PUSH] = strength * _along(bundle, lens, intervention, site)
        case Ablate():
            vectors[WRITE] = _along(bundle, lens, intervention, site)
            vectors[OWN] = -vectors[WRITE]
        case Swap(token_id=first, with_token_id=second, strength=strength):
            pair = np.stack([direction(bundle, lens, site, first), direction(bundle, lens, site, second)])
            coordinates = np.linalg.pinv(pair.T, rcond=1e-6)
            vectors[OWN:TWIN] = -coordinates
            vectors[TWIN:WRITE] = coordinates[::-1]
            vectors[WRITE:PUSH] = strength * pair
        case Add(vector=vector, strength=strength):
            vectors[CONSTANT] = strength * np.array(vector)
        case Patch():
            vectors[DROP] = 1
    return vectors


def _control_of(vectors: NDArray[np.float64], seed: int) -> NDArray[np.float64]:
    """The same edit, turned by a random rotation R about the unedited run.

    With `e = h - twin`, the real edit writes the amounts `A e + (A + B) twin` along the rows of W. The control reads
    `e` along the turned rows of A, takes the same amounts from the twin, and writes along the turned rows of W. So
    where the real edit sets the residual apart from its twin by d, the control sets it apart by R d.
    """
    turned = rotated(vectors, seed)
    turned[TWIN:WRITE] = vectors[OWN:TWIN] + vectors[TWIN:WRITE] - turned[OWN:TWIN]
    return turned


def _along(bundle: Bundle, lens: BundleLens, intervention: Steer | Ablate, site: int) -> NDArray[np.float64]:
    if intervention.token_id is None:
        return _unit(np.array(intervention.vector), "a vector of zeros")
    return direction(bundle, lens, site, intervention.token_id)


def _unit(vector: np.ndarray, name: str) -> NDArray[np.float64]:
    size = float(np.linalg.norm(vector.astype(np.float64)))
    if not size > 0:
        raise InvalidRequest(f"{name} has no direction")
    return vector.astype(np.float64) / size
