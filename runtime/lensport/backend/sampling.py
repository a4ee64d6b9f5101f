"""Draw a token from logits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def sample(logits: NDArray[np.floating[Any]], temperature: float, generator: np.random.Generator) -> int:
    """One draw from `softmax(logits / temperature)`, by the Gumbel-max trick.

    Unlike a search of the cumulative sum, it gives the same token when batching moves a logit's last bit.
    """
    with np.errstate(over="ignore"):
        scaled = (logits.astype(np.float64) - logits.max()) / temperature
    return int(np.argmax(scaled + generator.gumbel(size=len(logits))))
