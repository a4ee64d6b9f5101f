"""Sample a token from logits with the Gumbel-max trick.

If each token gets independent noise `g = -log(-log(u))`, with u uniform, then the token with the largest
`logit / temperature + g` is distributed as `softmax(logits / temperature)`. That takes one pass over the vocabulary.
Unlike a search of the cumulative sum, it almost always gives the same token when batching changes a logit's last bit.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A window into the table of noise can start at this many places.
_OFFSETS = 2**20
# A weight of 0 would turn the minus infinity of a masked token into NaN.
_SMALLEST_WEIGHT = 1e-30


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """The settings for sampling a request's generated token number `index`.

    The noise depends only on `seed` and `index`, so a step that is run again samples the same token.
    """

    temperature: float
    seed: int
    index: int
    top_p: float = 1.0

    def on_host(self, logits: NDArray[np.float32]) -> int:
        """Sample a token id from `[vocabulary]` logits, with NumPy."""
        bits = np.random.PCG64(self.seed).advance(self.index * len(logits))
        logits = logits if self.top_p >= 1 else _nucleus(logits, self.temperature, self.top_p)
        return sample(logits, self.temperature, np.random.Generator(bits))

    def offsets(self) -> NDArray[np.int64]:
        """Return where this sample's two windows into `uniform_table` start, for sampling on the device."""
        return np.random.default_rng([self.seed, self.index]).integers(_OFFSETS, size=2)

    def weights(self) -> tuple[float, float]:
        """Return the weights of the logits and of the noise, for sampling on the device.

        Their ratio is 1 to the temperature, and neither is above 1, so the weighted sum can't overflow float32.
        """
        logits_weight = max(_SMALLEST_WEIGHT, 1 / max(1.0, self.temperature))
        return logits_weight, min(1.0, self.temperature)


def sample(logits: NDArray[np.floating[Any]], temperature: float, generator: np.random.Generator) -> int:
    """Sample a token id from `softmax(logits / temperature)`."""
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = (logits.astype(np.float64) - logits.max()) / temperature
    return int(np.argmax(scaled + generator.gumbel(size=len(logits))))


def _nucleus(logits: NDArray[np.float32], temperature: float, top_p: float) -> NDArray[np.float32]:
    """Keep the fewest best tokens whose probabilities add up to `top_p`, and set the other logits to minus infinity."""
    order = np.argsort(-logits, kind="stable")
    with np.errstate(over="ignore", invalid="ignore"):
        totals = np.exp((logits[order].astype(np.float64) - logits.max()) / temperature).cumsum()
    kept = logits.copy()
    kept[order[1 + np.searchsorted(totals, top_p * totals[-1]) :]] = -np.inf
    return kept


def uniform_table(vocabulary: int) -> NDArray[np.float64]:
    """Return the fixed table of random numbers from which a device makes its noise.

    Two windows of the table, added modulo 1, are a row of uniform noise. ONNX's random operators take no seed for each
    row, and a CUDA graph would repeat their values at every launch. With the table, the host sends only two offsets for
    a sample, and they choose among 2**39 different rows.
    """
    return np.random.default_rng(0).random(vocabulary + _OFFSETS)
