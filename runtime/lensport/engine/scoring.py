"""Score a request's concepts: one small product with each residual, and no pass over the vocabulary."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lensport.backend.activations import StepActivations
from lensport.backend.buffers import Floats, Ints
from lensport.backend.memory import HostMemory, Memory, host_view


@dataclass(frozen=True, slots=True, kw_only=True)
class Scorer:
    """A term's score is `direction . residual - offset`, and a concept's is its best term's.

    Each concept's terms lie together: with `starts` [0, 3], the first concept has terms 0 to 2, and the second the
    rest. Where a concept is not `defined`, its score is NaN.
    """

    sites: tuple[int, ...]
    directions: Floats  # [sites, terms, width]
    offsets: Floats  # [sites, terms]
    starts: Ints  # [concepts]
    defined: NDArray[np.bool_]  # [sites, concepts]

    def scores(self, residuals: Floats, tokens: Ints) -> Floats:
        """`[tokens, sites, concepts]`, from a step's `[all sites, all tokens, width]`. `tokens` ascend."""
        consecutive = tokens[-1] - tokens[0] == len(tokens) - 1
        own = slice(tokens[0], tokens[-1] + 1) if consecutive else tokens
        products = np.empty((len(tokens), *self.offsets.shape), np.float32)
        with np.errstate(all="ignore"):  # The runner reports scores that are not finite.
            for place, site in enumerate(self.sites):
                # vecdot stays on this thread, where a matrix product would start a pool that competes with the model's.
                np.vecdot(residuals[site, own, None], self.directions[place], out=products[:, place])
            best: Floats = np.maximum.reduceat(products - self.offsets, self.starts, axis=2)
        best[:, ~self.defined] = np.nan
        return best

    def all_finite(self, scores: Floats) -> bool:
        return bool(np.isfinite(scores[:, self.defined]).all())


def residuals_on_host(memory: Memory, activations: StepActivations, sites: int) -> Floats:
    """`[sites, tokens, width]` for the first `sites` sites, valid until the next step. A GPU's come in one copy."""
    residuals = activations.residuals.rows(0, sites)
    return host_view(residuals) if isinstance(memory, HostMemory) else memory.read(residuals)
