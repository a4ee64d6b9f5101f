"""Score a request's concepts: one small product with each residual, and no pass over the vocabulary."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lensport.backend.activations import StepActivations
from lensport.backend.buffers import Floats, Ints
from lensport.backend.memory import HostMemory, Memory, host_view

# A step of up to this many tokens, as a generation step is, comes from a GPU in one copy.
_FEW_TOKENS = 64


class HostResiduals:
    """A step's residuals on the host, valid until the next step. From a long GPU step, only what is read is copied."""

    def __init__(self, memory: Memory, activations: StepActivations) -> None:
        self._memory = memory
        self._activations = activations
        self._whole: Floats | None = None
        if isinstance(memory, HostMemory):
            self._whole = host_view(activations.residuals)
        elif activations.tokens <= _FEW_TOKENS:
            self._whole = memory.read(activations.residuals)

    def span(self, site: int, first: int, count: int) -> Floats:
        """One site's residuals at `count` tokens from the step's token `first` on, as `[count, width]`."""
        if self._whole is not None:
            return self._whole[site, first : first + count]
        return self._memory.read(self._activations.vectors.rows(site * self._activations.tokens + first, count))


@dataclass(frozen=True, slots=True, kw_only=True)
class Scorer:
    """The directions of a request's concepts at each of its `sites`.

    A term's score is `direction . residual - offset`, and a concept's score is its best term's. Each concept's terms
    lie together: with `starts` [0, 3], the first concept has terms 0 to 2, and the second the rest. Where a concept is
    not `defined`, its score is NaN.
    """

    sites: tuple[int, ...]
    directions: Floats  # [sites, terms, width]
    offsets: Floats  # [sites, terms]
    starts: Ints  # [concepts]
    defined: NDArray[np.bool_]  # [sites, concepts]

    def scores(self, residuals: HostResiduals, tokens: Ints) -> Floats:
        """Score some of a step's tokens, given in ascending order. The result is `[tokens, sites, concepts]`."""
        first = int(tokens[0])
        count = int(tokens[-1] - tokens[0]) + 1
        own = slice(None) if count == len(tokens) else tokens - first
        products = np.empty((len(tokens), *self.offsets.shape), np.float32)
        with np.errstate(all="ignore"):  # The runner reports scores that are not finite.
            for place, site in enumerate(self.sites):
                # vecdot stays on this thread, where a matrix product would start a pool that competes with the model's.
                np.vecdot(residuals.span(site, first, count)[own, None], self.directions[place], out=products[:, place])
            best: Floats = np.maximum.reduceat(products - self.offsets, self.starts, axis=2)
        best[:, ~self.defined] = np.nan
        return best

    def all_finite(self, scores: Floats) -> bool:
        return bool(np.isfinite(scores[:, self.defined]).all())
