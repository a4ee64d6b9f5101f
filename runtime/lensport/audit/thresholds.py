"""A score's threshold for a rate of false alarms, set on held-out records by conformal prediction.

A new negative record is as likely to rank anywhere among n earlier ones. So it passes their k-th highest score with a
probability of k / (n + 1). With groups, each group has that weight, and its records share it.
"""

import math

import msgspec
import numpy as np
from scipy import stats

from lensport.audit.auroc import Estimate
from lensport.audit.samples import Doubles, Sample


class Threshold(msgspec.Struct, frozen=True):
    """`false_alarms` bounds the expected share of new negative records that reach `score`.

    It is above the rate that was asked for only if there are too few records to promise that. `detected` is the share
    of the positive records that reach it, which had no part in setting it.
    """

    score: float
    false_alarms: float
    detected: Estimate


def threshold(scores: Doubles, sample: Sample, rate: float) -> Threshold:
    negatives, own = sample[~sample.positive], scores[~sample.positive]
    index, order = negatives.group_index(), np.argsort(-own, kind="stable")
    sizes = np.bincount(index)
    # The chance of passing each score, from the highest down: the new group's weight, and that of all higher scores.
    weights = np.concatenate([[1], 1 / sizes[index[order[:-1]]]])
    chances = np.cumsum(weights) / (len(sizes) + 1)
    place = max(0, int(np.searchsorted(chances, rate + 1e-12)) - 1)
    # Just above that score, so that rounding on another device does not decide a tie.
    score = math.ceil(1000 * own[order[place]] + 1) / 1000
    return Threshold(score, float(chances[place]), _share(scores[sample.positive] >= score, sample.groups_with(True)))


def _share(detected: np.ndarray, groups: int) -> Estimate:
    """With Clopper and Pearson's interval, in which a whole group counts as one record."""
    share = float(detected.mean())
    hits, misses = share * groups, (1 - share) * groups
    low = float(stats.beta.ppf(0.025, hits, misses + 1)) if hits else 0.0
    high = float(stats.beta.ppf(0.975, hits + 1, misses)) if misses else 1.0
    return Estimate(share, low, high)
