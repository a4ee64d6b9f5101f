"""Seeded random rotations of the residual space, which turn an edit into a control of the same size."""

import numpy as np
from numpy.typing import NDArray

# One round already spreads a vector over every dimension. More rounds leave no trace of where it was.
_ROUNDS = 3


def rotated(vectors: NDArray[np.floating], seed: int) -> NDArray[np.float64]:
    """Apply one random orthogonal map to each of `[..., width]` vectors. It keeps their lengths and their angles.

    A dense random rotation would cost `width**3` to make. Here each round flips the signs of random dimensions, and
    then shifts each Fourier component by a random phase. Both steps are orthogonal, and cost `width * log(width)`.
    """
    width, random = vectors.shape[-1], np.random.default_rng(seed)
    turned = vectors.astype(np.float64)
    for _ in range(_ROUNDS):
        signs = random.choice([-1.0, 1.0], width)
        phases = np.exp(2j * np.pi * random.random(width // 2 + 1))
        # A real vector's constant component is real, and so is the last one if the width is even.
        phases[0] = 1
        if width % 2 == 0:
            phases[-1] = 1
        turned = np.fft.irfft(phases * np.fft.rfft(signs * turned), width)
    return turned
