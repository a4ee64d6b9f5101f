"""Turn checked concepts into the engine's `Scorer`. Each term's direction is computed once, and kept in a cache."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lensport.backend import heap
from lensport.backend.buffers import FLOAT, Floats
from lensport.concepts.background import Background
from lensport.concepts.passes import Passes
from lensport.concepts.store import background_of
from lensport.concepts.terms import Term
from lensport.engine.scoring import Scorer
from lensport.errors import Unavailable

CACHE_BYTES = 256 * 2**20
_POLL_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class CheckedConcept:
    """A concept with its terms tokenized. With `sites` None, it is scored wherever its terms have a direction."""

    name: str
    terms: tuple[Term, ...]
    sites: frozenset[int] | None


@dataclass(frozen=True, slots=True)
class ConceptRequest:
    """A request's concepts, and the sites at which they are scored."""

    concepts: tuple[CheckedConcept, ...]
    sites: tuple[int, ...]

    @property
    def terms(self) -> list[Term]:
        return [term for concept in self.concepts for term in concept.terms]


@dataclass(frozen=True, slots=True)
class _Standardized:
    """A term's directions, each divided by its standard deviation, so that a score is `direction . h - offset`."""

    directions: Floats  # [all sites, width]
    offsets: Floats  # [all sites]
    defined: NDArray[np.bool_]  # [all sites]


class Directions:
    """Computes terms' directions, and caches the most recently used. Threads may share it."""

    def __init__(self, passes: Passes) -> None:
        self._passes = passes
        bytes_a_term = FLOAT.itemsize * len(passes.bundle.sites) * passes.bundle.width
        self._capacity = max(1, CACHE_BYTES // bytes_a_term)
        self._cache: OrderedDict[Term, _Standardized] = OrderedDict()
        self._background: Background | None = None
        self._caching, self._computing = threading.Lock(), threading.Lock()

    def cached_scorer(self, request: ConceptRequest) -> Scorer | None:
        """The request's scorer, or None if any of its terms is still to be computed."""
        found = [cached for term in request.terms if (cached := self._cached(term)) is not None]
        return _scorer(request, found) if len(found) == len(request.terms) else None

    def scorer(self, request: ConceptRequest, abandoned: Callable[[], bool] = lambda: False) -> Scorer:
        """The request's scorer. It runs the model for new terms, and gives up between two if `abandoned` says so."""
        return _scorer(request, [self._cached(term) or self._compute(term, abandoned) for term in request.terms])

    def _cached(self, term: Term) -> _Standardized | None:
        with self._caching:
            if term in self._cache:
                self._cache.move_to_end(term)
            return self._cache.get(term)

    def _compute(self, term: Term, abandoned: Callable[[], bool]) -> _Standardized:
        """Compute a term's direction. Only one is computed at a time, so requests that share it wait for each other."""
        while not abandoned():
            if self._computing.acquire(timeout=_POLL_SECONDS):
                try:
                    return self._cached(term) or self._remember(term, self._standardized(term))
                finally:
                    self._computing.release()
        raise Unavailable("the reader left")

    def _remember(self, term: Term, found: _Standardized) -> _Standardized:
        with self._caching:
            self._cache[term] = found
            while len(self._cache) > self._capacity:
                self._cache.popitem(last=False)
        return found

    def _standardized(self, term: Term) -> _Standardized:
        if self._background is None:
            self._background = background_of(self._passes)
            heap.return_freed_memory()
        background = self._background
        directions = np.zeros(background.mean.shape, np.float32)
        for site, direction in term.directions(self._passes, background).items():
            # At unit length first, since a user's vector may be too small or too large for float32's squares.
            unit = direction / (np.linalg.norm(direction) or 1)
            if deviation := background.deviations(site, unit):
                directions[site] = unit / deviation
        offsets = np.vecdot(directions, background.mean, dtype=np.float64).astype(np.float32)
        return _Standardized(directions, offsets, np.any(directions, axis=1))


def _scorer(request: ConceptRequest, found: list[_Standardized]) -> Scorer:
    sites = list(request.sites)
    starts = np.cumsum([0, *(len(concept.terms) for concept in request.concepts[:-1])])
    has_direction = np.stack([term.defined[sites] for term in found], 1)
    wanted = [[concept.sites is None or site in concept.sites for concept in request.concepts] for site in sites]
    return Scorer(
        sites=request.sites,
        directions=np.stack([term.directions[sites] for term in found], 1),
        offsets=np.stack([term.offsets[sites] for term in found], 1),
        starts=starts,
        defined=np.logical_and.reduceat(has_direction, starts, axis=1) & np.array(wanted),
    )
