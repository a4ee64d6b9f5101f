"""Write a residual x as a few tokens' atoms `J^T w` with non-negative weights, by orthogonal matching pursuit.

The atoms are never stored: their products with a remainder r are the unembedding times `J r`. Only their lengths are.
"""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from lensport.backend.buffers import Floats
from lensport.bundle.folder import Bundle
from lensport.bundle.tensors import widened
from lensport.errors import ReaderLeft

Doubles = NDArray[np.float64]
# Of |x|. A correlation below it is float32's noise.
_WEAKEST_CORRELATION = 3.45e-4
_ROWS_AT_ONCE = 2048


class Dictionary:
    """One site's atoms. The first decomposition finds their lengths, which costs as much as reading `width` rows."""

    def __init__(self, bundle: Bundle, matrix: Floats) -> None:
        self._matrix, self._unembedding = matrix, bundle.unembedding
        self._real = bundle.prompter.vocabulary.real
        self._lengths: Floats | None = None

    def decompose(
        self, residual: Floats, k: int, reader_left: Callable[[], bool]
    ) -> tuple[list[int], list[float], float]:
        """The tokens in the order chosen, their weights, and the share of `|x|^2` that lies in their span."""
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
        """Nearly all of the time is spent on these, so this is where abandoned work stops."""
        for first in range(0, len(self._unembedding), _ROWS_AT_ONCE):
            if reader_left():
                raise ReaderLeft
            rows = self._unembedding[first : first + _ROWS_AT_ONCE]
            yield rows if rows.dtype == np.float32 else widened(rows)


def _non_negative_least_squares(atoms: Doubles, x: Doubles, weights: Doubles) -> Doubles:
    """Lawson and Hanson's active-set method, from `weights` that are best for those of them that are positive."""
    lengths = np.linalg.norm(atoms, axis=1)
    for _ in range(3 * len(atoms)):
        free = weights > 0
        slopes = np.where(free, 0, atoms @ (x - weights @ atoms) / lengths)
        if slopes.max() <= 1e-10 * np.linalg.norm(x):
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
