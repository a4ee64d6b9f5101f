"""Set a score's threshold for a rate of false alarms, by conformal prediction on held-out records.

A new negative record is equally likely to take any of the n + 1 places among n earlier ones. So it passes their k-th
highest score with a probability of k / (n + 1), whatever the scores' distribution. The threshold is the lowest such
score whose probability is within the rate. For example, 39 negative records and a rate of 5% give the second highest
score, since 2 / 40 is 5%. With groups, n counts the groups, and each group's records share its weight.
"""

import math

import msgspec
import numpy as np
from scipy import stats

from lensport.audit.auroc import Estimate
from lensport.audit.samples import Doubles, Sample

# A chance that equals the rate is within it, even if its sum was rounded up.
_ROUNDING = 1e-12
# A threshold has three decimals.
_STEPS_IN_A_UNIT = 1000


class Threshold(msgspec.Struct, frozen=True):
    """A concept's threshold, and what it promises.

    Attributes:
        score: The threshold.
        false_alarms: A bound on the expected share of new negative records that reach it. That is above the rate that
            was asked for only if there are too few records to promise the rate.
        detected: The share of the positive records that reach it. They had no part in setting it.
    """

    score: float
    false_alarms: float
    detected: Estimate


def threshold(scores: Doubles, sample: Sample, rate: float) -> Threshold:
    """Set the threshold that at most a share `rate` of new negative records should reach."""
    own = scores[~sample.positive]
    index = sample[~sample.positive].group_index()
    order = np.argsort(-own, kind="stable")
    sizes = np.bincount(index)
    # From the highest score down, the chance of passing each is the new group's own weight, plus the weights of all the
    # higher scores.
    weights = np.concatenate([[1], 1 / sizes[index[order[:-1]]]])
    chances = np.cumsum(weights) / (len(sizes) + 1)
    place = max(0, int(np.searchsorted(chances, rate + _ROUNDING)) - 1)
    # The threshold lies just above that score, so that rounding on another device does not decide a tie.
    score = math.ceil(_STEPS_IN_A_UNIT * own[order[place]] + 1) / _STEPS_IN_A_UNIT
    return Threshold(score, float(chances[place]), _share(scores[sample.positive] >= score, sample.groups_with(True)))


def _share(detected: np.ndarray, groups: int) -> Estimate:
    """Give the share that was detected, with Clopper and Pearson's interval. A whole group counts as one record."""
    share = float(detected.mean())
    hits, misses = share * groups, (1 - share) * groups
    low = float(stats.beta.ppf(0.025, hits, misses + 1)) if hits else 0.0
    high = float(stats.beta.ppf(0.975, hits + 1, misses)) if misses else 1.0
    return Estimate(share, low, high)
