"""Pins' ranks and concepts' scores as arrays, which is all that a scan needs of a request's results."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lensport.backend.buffers import Ints


@dataclass(frozen=True, slots=True)
class RanksAndScores:
    """The results at the positions that were read.

    Attributes:
        digest: The digest of the bundle that answered.
        ranks: The pins' ranks, `[positions, sites, modes, pins]`. Of each group of pins, only the best is sure to have
            its true rank.
        logprobs: The pins' log-probabilities, in the same shape.
        scores: The concepts' scores, `[positions, concept sites, concepts]`, with NaN where there is none.
    """

    digest: str | None
    ranks: Ints
    logprobs: NDArray[np.float64]
    scores: NDArray[np.float64]
