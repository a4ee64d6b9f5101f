"""Write a residual as a sum of a few tokens' directions with non-negative weights, by orthogonal matching pursuit.

A token with the unembedding row w has the *atom* `J^T w`. Each round takes the remainder r, which is what the atoms so
far leave of the residual x. It adds the atom with the largest `r . atom / |atom|`, and fits all the weights again.

The atoms are never stored, because `r . J^T w = w . J r`. So a round costs one product with J and one with the
unembedding. Only the atoms' lengths are kept.
"""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from lensport.backend.buffers import Floats
from lensport.bundle.folder import Bundle
from lensport.bundle.tensors import widened
from lensport.errors import ReaderLeft

Doubles = NDArray[np.float64]
# A correlation below this share of |x| is only rounding noise. The number is the square root of float32's epsilon.
_WEAKEST_CORRELATION = 3.45e-4
# The least-squares weights are optimal once no slope is above this share of |x|.
_FLAT_SLOPE = 1e-10
# The unembedding is widened to float32 this many rows at a time, so that it is never copied whole.
_ROWS_AT_ONCE = 2048


class Dictionary:
    """The atoms of one site. The first decomposition finds their lengths, at the cost of reading out `width` rows."""

    def __init__(self, bundle: Bundle, matrix: Floats) -> None:
        self._matrix = matrix
        self._unembedding = bundle.unembedding
        self._real = bundle.prompter.vocabulary.real
        self._lengths: Floats | None = None

    def decompose(
        self, residual: Floats, k: int, reader_left: Callable[[], bool]
    ) -> tuple[list[int], list[float], float]:
        """Choose up to `k` atoms for a residual `[width]`.

        Returns the token ids in the order chosen, their weights, and the share of `|x|^2` that lies in their span.
        """
        if self._lengths is None:
            blocks = self._blocks_of_rows(reader_left)
            lengths = np.concatenate([np.linalg.norm(rows @ self._matrix, axis=1) for rows in blocks])
            self._lengths = np.where(self._real & (lengths > 0), lengths, np.inf)
        x = residual.astype(np.float64)
        chosen: list[int] = []
        atoms, weights = np.zeros((0, len(x))), np.zeros(0)
        for _ in range(k):
            carried = self._matrix @ (x - weights @ atoms).astype(np.float32)
            products = np.concatenate([rows @ carried for rows in self._blocks_of_rows(reader_left)])
            correlations = products / self._lengths
            correlations[chosen] = -np.inf
            best = int(correlations.argmax())
            if correlations[best] <= _WEAKEST_CORRELATION * np.linalg.norm(x):
                break
            chosen.append(best)
            atoms = np.vstack([atoms, widened(self._unembedding[best]) @ self._matrix])
            weights = _non_negative_least_squares(atoms, x, np.append(weights, 0))
        if not chosen:
            return [], [], 0.0
        inside = np.linalg.lstsq(atoms.T, x)[0] @ atoms
        return chosen, weights.tolist(), float(inside @ inside / (x @ x))

    def _blocks_of_rows(self, reader_left: Callable[[], bool]) -> Iterator[Floats]:
        """Yield the unembedding in float32 blocks. Nearly all the time goes here, so abandoned work stops here too."""
        for first in range(0, len(self._unembedding), _ROWS_AT_ONCE):
            if reader_left():
                raise ReaderLeft
            rows = self._unembedding[first : first + _ROWS_AT_ONCE]
            yield rows if rows.dtype == np.float32 else widened(rows)


def _non_negative_least_squares(atoms: Doubles, x: Doubles, weights: Doubles) -> Doubles:
    """Find the `weights >= 0` that bring `weights @ atoms` closest to x, by Lawson and Hanson's active-set method.

    It starts from the given weights, whose positive entries must already be optimal for their own atoms.
    """
    lengths = np.linalg.norm(atoms, axis=1)
    for _ in range(3 * len(atoms)):
        free = weights > 0
        slopes = np.where(free, 0, atoms @ (x - weights @ atoms) / lengths)
        if slopes.max() <= _FLAT_SLOPE * np.linalg.norm(x):
            break
        free[slopes.argmax()] = True
        while True:
            unbounded = np.zeros(len(atoms))
            unbounded[free] = np.linalg.lstsq(atoms[free].T, x)[0]
            if (unbounded >= 0).all():
                break
            # Go towards that solution until a weight reaches zero, and hold it there.
            negative = np.flatnonzero(unbounded < 0)
            steps = weights[negative] / (weights[negative] - unbounded[negative])
            weights = weights + steps.min() * (unbounded - weights)
            free[negative[steps.argmin()]] = False
        weights = unbounded
    return weights
