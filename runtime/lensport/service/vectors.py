"""Answer the requests about vectors: for activations, for a token's direction, and for a sparse decomposition."""

import base64
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from lensport.backend.buffers import Floats, Ints
from lensport.engine.edits import direction
from lensport.errors import InvalidRequest, ReaderLeft
from lensport.service.body import typed
from lensport.service.decomposition import Dictionary
from lensport.service.names import lens_index, require_real, site_indices
from lensport.service.requests import PreparedRequest, unknown_keys
from lensport.service.service import Service
from lensport_schemas.messages import Atom, Decomposition, Direction, Meta
from lensport_schemas.requests import DecomposeRequest, DirectionRequest, Pass

# The atoms' lengths are kept for this many pairs of a lens and a site.
_KEPT_DICTIONARIES = 128
_POLL_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class Vectors:
    """The activations of one input. `projections` have the same shape as `residuals`."""

    meta: Meta
    token_ids: Ints  # [all positions]
    positions: Ints  # those that were read
    residuals: Floats  # [positions, sites, width]
    projections: Floats


@dataclass(frozen=True, slots=True)
class PreparedDecomposition:
    """A checked request to decompose: the request for its one residual, and the most atoms to use."""

    activations: PreparedRequest
    k: int


class VectorService:
    """Answers the requests about vectors, through a `Service`'s engine."""

    def __init__(self, service: Service) -> None:
        self._service = service
        bundle = service.bundle
        self._dictionary = lru_cache(_KEPT_DICTIONARIES)(
            lambda lens, site: Dictionary(bundle, bundle.lenses[lens].matrix(site))
        )
        # Only one decomposition runs at a time, since each uses all of NumPy's cores.
        self._decomposing = threading.Lock()

    def activations(self, prepared: PreparedRequest, reader_left: Callable[[], bool] = lambda: False) -> Vectors:
        """Run a request from `prepare_activations`, and collect all its vectors."""
        request = prepared.request
        service = self._service
        positions = request.positions_read(0, len(request.token_ids))
        vectors = np.empty((len(positions), len(request.columns), service.bundle.width), np.float32)
        done = 0
        for output in service.run(prepared, reader_left):
            if output.activations is not None:
                vectors[done : done + len(output.read)] = output.activations
                done += len(output.read)
        residuals, projections = (
            vectors[:, [cell.column for cell in prepared.cells if cell.mode == mode]] for mode in ("logit", "jacobian")
        )
        return Vectors(service.meta(prepared), np.array(request.token_ids), positions, residuals, projections)

    def direction(self, fields: Any) -> Direction:
        """Return the unit vector along which edits move one token at one site. This does not run the model."""
        request = typed(fields, DirectionRequest)
        bundle = self._service.bundle
        lens = bundle.lenses[lens_index(bundle, request.lens)]
        require_real(bundle, [request.token_id], "token_id")
        (site,) = site_indices(bundle, [request.site], lens)
        return Direction(direction(bundle, lens, site, request.token_id).tolist())

    def prepare_decomposition(self, fields: Any) -> PreparedDecomposition:
        """Check a request to decompose, as a request for the activations of one site and position."""
        request = typed(fields, DecomposeRequest)
        checker = self._service.checker
        if request.k > checker.limits.max_atoms:
            raise InvalidRequest(f"k {request.k} is over the limit of {checker.limits.max_atoms} (max_atoms)")
        own = {key: fields[key] for key in Pass.__struct_fields__ if key in fields}
        prepared = checker.prepare_activations(own | {"sites": [request.site], "read_positions": [request.position]})
        if "read_positions[0]" in prepared.ignored:
            length = len(prepared.request.token_ids)
            raise InvalidRequest(f"position {request.position} is outside this input of {length} tokens")
        return PreparedDecomposition(
            replace(prepared, ignored=[*unknown_keys(fields, request), *prepared.ignored]), request.k
        )

    def decomposition(
        self, prepared: PreparedDecomposition, reader_left: Callable[[], bool] = lambda: False
    ) -> Decomposition:
        """Compute the request's residual, and write it as a sum of a few tokens' atoms."""
        bundle = self._service.bundle
        asked = prepared.activations
        found = self.activations(asked, reader_left)
        with self._turn_to_decompose(reader_left):
            dictionary = self._dictionary(asked.request.lens, bundle.sites.index(asked.sites[0]))
            ids, weights, share = dictionary.decompose(found.residuals[0, 0], prepared.k, reader_left)
        spellings = map(bundle.prompter.vocabulary.bytes_of, ids)
        return Decomposition(
            site=asked.sites[0],
            position=int(found.positions[0]),
            lens=bundle.lenses[asked.request.lens].name,
            tokens=[
                Atom(token_id, exact.decode(errors="replace"), weight, base64.b64encode(exact).decode())
                for token_id, exact, weight in zip(ids, spellings, weights, strict=True)
            ],
            share=share,
            bundle_digest=bundle.digest,
            ignored=asked.ignored,
        )

    @contextmanager
    def _turn_to_decompose(self, reader_left: Callable[[], bool]) -> Iterator[None]:
        """Hold the lock on decomposing. The wait for it ends if the reader leaves."""
        while not self._decomposing.acquire(timeout=_POLL_SECONDS):
            if reader_left():
                raise ReaderLeft
        try:
            yield
        finally:
            self._decomposing.release()
