"""Draw a token from logits, by the Gumbel-max trick: the largest of `logits / temperature` plus Gumbel noise.

Unlike a search of the cumulative sum, it gives the same token when batching moves a logit's last bit.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_OFFSETS = 2**20


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """A request's `index`-th sample. It holds no state, so a step that is taken again draws the same token."""

    temperature: float
    seed: int
    index: int
    top_p: float = 1.0

    def on_host(self, logits: NDArray[np.float32]) -> int:
        bits = np.random.PCG64(self.seed).advance(self.index * len(logits))
        logits = logits if self.top_p >= 1 else _nucleus(logits, self.temperature, self.top_p)
        return sample(logits, self.temperature, np.random.Generator(bits))

    def offsets(self) -> NDArray[np.int64]:
        """Where the device's two windows into `uniform_table` start."""
        return np.random.default_rng([self.seed, self.index]).integers(_OFFSETS, size=2)

    def weights(self) -> tuple[float, float]:
        """Of the logits and of the noise, in the ratio of 1 to the temperature. Neither can overflow float32."""
        return max(1e-30, 1 / max(1.0, self.temperature)), min(1.0, self.temperature)


def sample(logits: NDArray[np.floating[Any]], temperature: float, generator: np.random.Generator) -> int:
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = (logits.astype(np.float64) - logits.max()) / temperature
    return int(np.argmax(scaled + generator.gumbel(size=len(logits))))


def _nucleus(logits: NDArray[np.float32], temperature: float, top_p: float) -> NDArray[np.float32]:
    """Minus infinity for all but the fewest best tokens whose probabilities, at this temperature, add up to `top_p`."""
    order = np.argsort(-logits, kind="stable")
    with np.errstate(over="ignore", invalid="ignore"):
        totals = np.exp((logits[order].astype(np.float64) - logits.max()) / temperature).cumsum()
    kept = logits.copy()
    kept[order[1 + np.searchsorted(totals, top_p * totals[-1]) :]] = -np.inf
    return kept


def uniform_table(vocabulary: int) -> NDArray[np.float64]:
    """Two windows of this, added modulo 1, are a row of uniform noise.

    ONNX's random operators take no seed for each row, and a CUDA graph would replay their values. This way the host
    sends two integers for a sample, and they choose among 2**39 rows.
    """
    return np.random.default_rng(0).random(vocabulary + _OFFSETS)
