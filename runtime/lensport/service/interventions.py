"""Check a request's interventions and vectors, and describe them for its `meta`."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from lensport.backend.buffers import Floats
from lensport.backend.decoders.decoder import EDIT_ROWS, Edit
from lensport.bundle import fingerprints
from lensport.bundle.folder import Bundle
from lensport.bundle.lenses import BundleLens
from lensport.engine.edits import edit_of
from lensport.errors import InvalidRequest
from lensport.service.limits import Limits, require_within
from lensport.service.names import require_real, site_indices
from lensport_schemas.requests import Ablate, Add, Intervention, Patch, Steer, Vector

# This is the largest strength that an intervention may have.
_STRONGEST = 1e6
# This is far above any residual, yet its square still fits a float32 at the greatest strength.
_LARGEST_ENTRY = 1e10


def with_absolute_positions(interventions: Sequence[Intervention], prompt_length: int) -> list[Intervention]:
    """Return the interventions with their negative positions counted back from the end of the prompt."""
    absolute = []
    for number, each in enumerate(interventions):
        least = min(each.positions or [0])
        if least < -prompt_length:
            before = f"before the start of this prompt of {prompt_length} tokens"
            raise InvalidRequest(f"interventions[{number}] has position {least}, which is {before}")
        positions = each.positions and [p if p >= 0 else prompt_length + p for p in each.positions]
        absolute.append(msgspec.structs.replace(each, positions=positions))
    return absolute


def checked_edits(
    bundle: Bundle, lens: BundleLens, interventions: Sequence[Intervention], limits: Limits, context: int
) -> tuple[Edit, ...]:
    """Check the interventions, and turn each into one `Edit` for each of its sites."""
    _require_few(bundle, interventions, limits.max_interventions)
    vectors = [vector for each in interventions for vector in _vectors_of(each)]
    require_within(vectors, limits.max_vectors, "the interventions' list of vectors", "max_vectors")
    edits = []
    for number, each in enumerate(interventions):
        name = f"interventions[{number}]"
        token_ids = [i for key in ("token_id", "with_token_id") if (i := getattr(each, key, None)) is not None]
        require_real(bundle, token_ids, name)
        require_within(each.positions or [], context, f"{name}.positions", "max_context")
        checked_vectors(_vectors_of(each), bundle.width, name)
        _check_kind(bundle, each, name)
        edits += [
            edit_of(bundle, lens, each, site) for site in site_indices(bundle, each.sites, lens if token_ids else None)
        ]
    return tuple(edits)


def checked_vectors(vectors: Sequence[Vector], width: int, name: str) -> Floats:
    """Check the length and size of a request's vectors, and return them as `[vectors, width]`."""
    if wrong := [len(vector) for vector in vectors if len(vector) != width]:
        raise InvalidRequest(f"{name} has a vector of {wrong[0]} numbers, but this model's width is {width}")
    array = np.array(vectors, np.float64).reshape(-1, width)
    if not (np.abs(array) <= _LARGEST_ENTRY).all():
        raise InvalidRequest(f"{name} has a number over the limit of {_LARGEST_ENTRY:g} in size")
    return array.astype(np.float32)


def described(intervention: Intervention) -> dict[str, Any]:
    """Return an intervention's fields for `meta`, with a fingerprint in place of each vector."""
    fields = {key: value for key, value in msgspec.to_builtins(intervention).items() if value is not None}
    hashes = [fingerprints.of_bytes(np.array(vector, "<f4").tobytes()) for vector in _vectors_of(intervention)]
    return fields | {key: hashes if key == "vectors" else hashes[0] for key in ("vector", "vectors") if key in fields}


def _require_few(bundle: Bundle, interventions: Sequence[Intervention], limit: int) -> None:
    """Limit the interventions at any one site. A step runs one round for each, however many sites a round edits."""
    counts = Counter(site for each in interventions for site in set(each.sites))
    for site in bundle.sites:
        if counts[site] > limit:
            over = f"over the limit of {limit} at one site (max_interventions)"
            raise InvalidRequest(f"{counts[site]} interventions edit {site}, {over}")


def _vectors_of(intervention: Intervention) -> list[Vector]:
    if isinstance(intervention, Patch):
        return intervention.vectors
    vector = getattr(intervention, "vector", None)
    return [] if vector is None else [vector]


def _check_kind(bundle: Bundle, intervention: Intervention, name: str) -> None:
    """Apply the rules that belong to one kind of intervention."""
    if not abs(strength := getattr(intervention, "strength", 0)) <= _STRONGEST:
        raise InvalidRequest(f"strength {strength:g} is over the limit of {_STRONGEST:g} in size")
    if isinstance(intervention, Steer | Ablate) and (intervention.token_id is None) == (intervention.vector is None):
        raise InvalidRequest(f"{name} needs exactly one of token_id and vector")
    if isinstance(intervention, Add | Patch) and bundle.manifest.lensport.edit_rows < EDIT_ROWS:
        raise InvalidRequest("this bundle's decoder takes no add or patch; export the model again with --lens BUNDLE")
    if isinstance(intervention, Patch):
        positions = intervention.positions or []
        if len(set(intervention.sites)) != 1:
            raise InvalidRequest(f"{name} is a patch, which takes one site, not {len(set(intervention.sites))}")
        if not 0 < len(positions) == len(set(positions)) == len(intervention.vectors):
            counts = f"{len(intervention.vectors)} vectors and {len(set(positions))} distinct positions"
            raise InvalidRequest(
                f"{name} is a patch, which takes one vector for each of its positions; it has {counts}"
            )
