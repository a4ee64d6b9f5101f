"""AUROC with a 95% interval, for fixed scores of held-out records that may come in groups.

The usual intervals, DeLong's and the bootstrap's, shrink to nothing when a few records are separated perfectly. So this
is Newcombe's score interval: all the true values from which the observed one is within 1.96 standard deviations.
Its variance is Hanley and McNeil's formula, widened wherever the variance measured over the groups is larger.
"""

import math

import msgspec
import numpy as np
from scipy import optimize, special, stats

from lensport.audit.samples import Doubles, Sample

_NORMAL_REACH = 1.96


class Estimate(msgspec.Struct, frozen=True):
    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.2f} [{self.low:.2f}, {self.high:.2f}]"


def auroc(scores: Doubles, sample: Sample) -> Estimate:
    return _estimate(*_influences(scores, sample), sample)


def difference(first: Doubles, second: Doubles, sample: Sample) -> Estimate:
    """The first scores' AUROC less the second's, on the same records.

    Each limit joins the two intervals' own, allowing for their correlation, as Newcombe does for paired proportions.
    """
    (our_value, ours), (their_value, theirs) = _influences(first, sample), _influences(second, sample)
    one, other = _estimate(our_value, ours, sample), _estimate(their_value, theirs, sample)
    sizes = float(np.linalg.norm(ours) * np.linalg.norm(theirs))
    correlation = float(ours @ theirs) / sizes if sizes > 1e-12 else 0.0

    def joined(a: float, b: float) -> float:
        return math.sqrt(max(0, a * a + b * b - 2 * correlation * a * b))

    value = one.value - other.value
    below = joined(one.value - one.low, other.high - other.value)
    above = joined(one.high - one.value, other.value - other.low)
    return Estimate(value, value - below, value + above)


def _estimate(value: float, influences: Doubles, sample: Sample) -> Estimate:
    counts = int(sample.positive.sum()), int((~sample.positive).sum())
    groups = sample.groups_with(True), sample.groups_with(False)
    reach = _NORMAL_REACH
    if 0 < value < 1:
        # A variance that was measured on a few groups is itself uncertain, hence Student's t.
        fewest = min(groups)
        measured = fewest / (fewest - 1) * float(influences @ influences)
        reach = max(reach, special.stdtrit(fewest - 1, 0.975) * math.sqrt(measured / _variance(value, *counts)))
    # Near 1, the groups show little variance. No result proves more than a perfect one with a record from each group.
    surest = _lower_limit(1, _NORMAL_REACH, groups)
    low, from_above = (min(surest, _lower_limit(observed, reach, counts)) for observed in (value, 1 - value))
    return Estimate(value, low, 1 - from_above)


def _lower_limit(observed: float, reach: float, counts: tuple[int, int]) -> float:
    """The true AUROC that lies `reach` of its own standard deviations below the observed one."""

    def gap(true: float) -> float:
        return observed - true - reach * math.sqrt(_variance(true, *counts))

    return float(optimize.brentq(gap, 0, min(observed, 1 - 1e-12))) if observed else 0.0


def _influences(scores: Doubles, sample: Sample) -> tuple[float, Doubles]:
    """The AUROC, and each group's part in its error, by DeLong's placement values."""
    positive = sample.positive
    # A record's rank among all, less its rank among its own label, is how many of the other label it beats.
    beaten = stats.rankdata(scores).astype(np.float64)
    for own in (positive, ~positive):
        beaten[own] -= stats.rankdata(scores[own])
    positives, negatives = int(positive.sum()), int((~positive).sum())
    value = float(beaten[positive].sum() / (positives * negatives))
    parts = np.where(positive, (beaten / negatives - value) / positives, (1 - beaten / positives - value) / negatives)
    return value, np.bincount(sample.group_index(), parts).astype(np.float64)


def _variance(true: float, positives: int, negatives: int) -> float:
    others = (positives + negatives) / 2 - 1
    spread = 1 + others * ((1 - true) / (2 - true) + true / (1 + true))
    return true * (1 - true) * spread / (positives * negatives)
