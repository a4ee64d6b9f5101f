"""Measure how well the two halves of a corpus agree on J, and say whether more prompts would help.

Suppose that one prompt's Jacobian has variance v, and that the halves have a and b prompts, n in all. The difference
between the halves' means then has variance `v n / (a b)`, and the mean of all has `v / n`. So the error of the whole
mean is about `|difference| * sqrt(a b) / n`. It shrinks with the square root of the number of prompts.
"""

import statistics
from collections.abc import Iterable, Sequence

import numpy as np

from lensport_schemas.manifest import site_id
from lensport_schemas.reports import Agreement

# A lens counts as settled once J's estimated error is at most this share of its size.
_SETTLED = 0.1


def split_half(
    blocks: Sequence[int], halves: Iterable[Sequence[np.ndarray]], counts: Sequence[int]
) -> list[Agreement] | None:
    """Compare the halves at each block, or return None if one half has no prompts yet.

    `halves` yields each block's two mean Jacobians, which are over `counts` prompts.
    """
    even_count, odd_count = counts
    if not odd_count:
        return None
    total = even_count + odd_count
    agreements = []
    for block, pair in zip(blocks, halves, strict=True):
        even, odd = (mean.astype(np.float64) for mean in pair)
        cosine = np.vdot(even, odd) / (np.linalg.norm(even) * np.linalg.norm(odd))
        noise = np.linalg.norm(even - odd) * np.sqrt(even_count * odd_count) / total
        error = noise / np.linalg.norm((even * even_count + odd * odd_count) / total)
        agreements.append(Agreement(site_id(block), round(float(cosine), 6), round(float(error), 6)))
    return agreements


def advice(agreements: list[Agreement] | None, prompts: int) -> str:
    """Say in a sentence how settled the lens is, and how many prompts would settle it."""
    if not agreements:
        return "There are no two halves to compare; fit more prompts to learn how settled this lens is."
    error = statistics.median(agreement.relative_error for agreement in agreements)
    worst = min(agreements, key=lambda agreement: agreement.cosine)
    cosine = statistics.median(agreement.cosine for agreement in agreements)
    found = f"The corpus's halves agree at cosine {cosine:.2f} (median; {worst.cosine:.2f} at {worst.site})"
    if error <= _SETTLED:
        return f"{found}: J's error is about {error:.0%}, and more prompts would change little."
    wanted = int(np.ceil(prompts * (error / _SETTLED) ** 2))
    return f"{found}: J's error is about {error:.0%}, so more prompts would help (about {wanted} for {_SETTLED:.0%})."
