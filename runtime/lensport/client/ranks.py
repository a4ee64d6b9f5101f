"""Pinned tokens' ranks and concepts' scores as arrays: all that a scan needs of a stream."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lensport.backend.buffers import Ints


@dataclass(frozen=True, slots=True)
class Ranks:
    """For the positions that were read. Of each group of pins, only the best is sure to have its rank."""

    digest: str | None
    ranks: Ints  # [positions, sites, modes, pins]
    logprobs: NDArray[np.float64]  # the same
    scores: NDArray[np.float64]  # [positions, concept sites, concepts], NaN where there is none
