"""A lens's logit as an affine function of the residual, which it is once the final norm's scale is known.

The lens carries a residual h to `p = J (h - source mean) + target mean`. With the final norm's gain g and bias b, its
scale s at p, and a token's row w and bias c of the unembedding, that token's logit before any soft cap is

    logit scale * ((g * w) . p / s + b . w + c)

LayerNorm first removes the mean of p, which is the same as removing that of `g * w`. So the logit is a constant plus
`u . h` times `logit scale / s`, where the *direction* u is `J^T (g * w)`. The logit lens has the identity for J.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from lensport.backend.buffers import Floats, Ints
from lensport.bundle import layout
from lensport.bundle.folder import Bundle
from lensport.bundle.lenses import BundleLens
from lensport.bundle.tensors import widened

Doubles = NDArray[np.float64]
_ROWS_AT_ONCE = 2048


class LinearLogit:
    """One token's logit at one site. A `lens` of None is the logit lens."""

    def __init__(self, bundle: Bundle, lens: BundleLens | None, site: int, token_id: int) -> None:
        self._bundle, self._norm, self._finish = bundle, bundle.final_norm, bundle.logit_finish
        self._matrix: Floats | None = None
        self._offset = np.zeros(bundle.width)
        # The last site is the model's own output, which no lens changes.
        if lens is not None and site != lens.sites[-1]:
            self._matrix = lens.matrix(site)
            if layout.TARGET_MEAN_KEY in lens.tensors.extents:
                source_mean = lens.tensors[layout.source_mean_key(lens.sites.index(site))]
                self._offset = lens.tensors[layout.TARGET_MEAN_KEY] - self._transported(source_mean)
        row = widened(bundle.unembedding[token_id]).astype(np.float64)
        self._bias = float(self._norm.bias @ row)
        if layout.UNEMBEDDING_BIAS_KEY in bundle.embeddings.extents:
            self._bias += float(bundle.embeddings[layout.UNEMBEDDING_BIAS_KEY][token_id])
        self._row = self._centered(self._norm.gain * row)
        self.direction: Doubles = self._row if self._matrix is None else np.einsum("i,ij->j", self._row, self._matrix)

    def slope(self, residual: Floats) -> float:
        """The factor from a product with the direction to a logit, where the residual is this `[width]` vector."""
        projection = self._centered(self._transported(residual) + self._offset)
        return self._finish.scale / math.sqrt(np.mean(projection**2) + self._norm.eps)

    def constant(self, slope: float) -> float:
        """What the lens's means and the biases after it add to the logit."""
        return slope * float(self._row @ self._offset) + self._finish.scale * self._bias

    def capped(self, logit: float) -> float:
        softcap = self._finish.softcap
        return logit if softcap is None else softcap * math.tanh(logit / softcap)

    def top_tokens(self, vectors: Doubles, k: int, require_wanted: Callable[[], None]) -> tuple[Ints, Floats]:
        """Find the tokens whose directions have the largest products with each vector.

        Args:
            vectors: Terms of the residual, `[count, width]`.
            k: How many tokens to find for each.
            require_wanted: Called now and then. It raises to stop the work.

        Returns:
            The tokens' ids and the products, both `[count, k]`, best first.
        """
        unembedding, real = self._bundle.unembedding, self._bundle.prompter.vocabulary.real
        columns = np.stack([self._norm.gain * self._centered(self._transported(each)) for each in vectors], 1)
        products = np.empty((len(unembedding), len(vectors)), np.float32)
        for first in range(0, len(unembedding), _ROWS_AT_ONCE):
            require_wanted()
            rows = slice(first, first + _ROWS_AT_ONCE)
            products[rows] = widened(unembedding[rows]) @ columns.astype(np.float32)
        products[~real] = -np.inf
        ids = np.argsort(-products.T, kind="stable")[:, : min(k, real.sum())]
        return ids, np.take_along_axis(products.T, ids, 1)

    def _transported(self, vector: Floats | Doubles) -> Doubles:
        exact = vector.astype(np.float64)
        # einsum widens J a piece at a time, where `@` would make a float64 copy of it.
        return exact if self._matrix is None else np.einsum("ij,j->i", self._matrix, exact)

    def _centered(self, vector: Doubles) -> Doubles:
        return vector - vector.mean() if self._norm.centered else vector
