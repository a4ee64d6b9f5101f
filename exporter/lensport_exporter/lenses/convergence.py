"""How well the two halves of a corpus agree on J, and whether more prompts would help."""

import statistics
from collections.abc import Iterable, Sequence

import numpy as np

from lensport_schemas.manifest import site_id
from lensport_schemas.reports import Agreement

_SETTLED = 0.1


def split_half(
    blocks: Sequence[int], halves: Iterable[Sequence[np.ndarray]], counts: Sequence[int]
) -> list[Agreement] | None:
    """`halves` has each block's two means, of `counts` prompts. None until each half has a prompt."""
    even_count, odd_count = counts
    if not odd_count:
        return None
    total = even_count + odd_count
    agreements = []
    for block, pair in zip(blocks, halves, strict=True):
        even, odd = (mean.astype(np.float64) for mean in pair)
        cosine = np.vdot(even, odd) / (np.linalg.norm(even) * np.linalg.norm(odd))
        # With a prompt's variance v, the halves' difference has v n / (a b), and the mean of all has v / n.
        noise = np.linalg.norm(even - odd) * np.sqrt(even_count * odd_count) / total
        error = noise / np.linalg.norm((even * even_count + odd * odd_count) / total)
        agreements.append(Agreement(site_id(block), round(float(cosine), 6), round(float(error), 6)))
    return agreements


def advice(agreements: list[Agreement] | None, prompts: int) -> str:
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
