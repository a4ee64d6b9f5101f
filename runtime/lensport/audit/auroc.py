"""Measure AUROC with a 95% interval, for fixed scores of held-out records that may come in groups.

The AUROC is the chance that a positive record scores above a negative one, with a tie counting as half. The usual
intervals, DeLong's and the bootstrap's, shrink to nothing when a few records are separated perfectly. So this is
Newcombe's score interval, which holds every true value A that the observed one is near enough to:

    |observed - A| <= reach * sqrt(variance(A))

The variance is Hanley and McNeil's formula in Newcombe's symmetric form, for m positive and n negative records:

    variance(A) = A (1 - A) (1 + ((m + n) / 2 - 1) ((1 - A) / (2 - A) + A / (1 + A))) / (m n)

It is taken at A and not at the observed value, so it is not zero when that is 1. The reach is 1.96, unless the records
of a group are alike. DeLong's method then measures a larger variance over the groups, and the reach grows to match. An
interval costs three sorts of the scores and a few searches for a root.
"""

import math

import msgspec
import numpy as np
from scipy import optimize, special, stats

from lensport.audit.samples import Doubles, Sample

# 95% of a normal distribution lies within this many standard deviations of its mean.
_NORMAL_REACH = 1.96
_NEARLY_ZERO = 1e-12


class Estimate(msgspec.Struct, frozen=True):
    """A measured value, with the ends of its 95% interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.2f} [{self.low:.2f}, {self.high:.2f}]"


def auroc(scores: Doubles, sample: Sample) -> Estimate:
    """Measure how well `scores`, `[records]`, put a sample's positive records above its negative ones."""
    return _estimate(*_influences(scores, sample), sample)


def difference(first: Doubles, second: Doubles, sample: Sample) -> Estimate:
    """Measure the first scores' AUROC less the second's, on the same records.

    The difference is lowest when the first is at its low end and the second at its high end, and the other way round.
    Each such pair of distances a and b is joined as two errors with a correlation r are, to sqrt(a^2 + b^2 - 2 r a b).
    That is Newcombe's method for paired proportions.
    """
    our_value, ours = _influences(first, sample)
    their_value, theirs = _influences(second, sample)
    one = _estimate(our_value, ours, sample)
    other = _estimate(their_value, theirs, sample)
    sizes = float(np.linalg.norm(ours) * np.linalg.norm(theirs))
    correlation = float(ours @ theirs) / sizes if sizes > _NEARLY_ZERO else 0.0

    def joined(a: float, b: float) -> float:
        return math.sqrt(max(0, a * a + b * b - 2 * correlation * a * b))

    value = one.value - other.value
    below = joined(one.value - one.low, other.high - other.value)
    above = joined(one.high - one.value, other.value - other.low)
    return Estimate(value, value - below, value + above)


def _estimate(value: float, influences: Doubles, sample: Sample) -> Estimate:
    """Put an interval around an AUROC, given each group's part in its error."""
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
    low = min(surest, _lower_limit(value, reach, counts))
    # The variance is the same at A and at 1 - A, so the upper limit mirrors a lower one.
    high = 1 - min(surest, _lower_limit(1 - value, reach, counts))
    return Estimate(value, low, high)


def _lower_limit(observed: float, reach: float, counts: tuple[int, int]) -> float:
    """Find the true AUROC that lies `reach` of its own standard deviations below the observed one."""

    def gap(true: float) -> float:
        return observed - true - reach * math.sqrt(_variance(true, *counts))

    # The gap of a perfect result is also zero at 1 itself, so the search stops just short of that.
    return float(optimize.brentq(gap, 0, min(observed, 1 - _NEARLY_ZERO))) if observed else 0.0


def _influences(scores: Doubles, sample: Sample) -> tuple[float, Doubles]:
    """Give the AUROC, and each group's part in its error, `[groups]`.

    A record's *placement* is the share of the other label's records against which it is on the right side. The AUROC is
    the mean placement of either label. So to first order, a record adds (placement - AUROC) / (records of its label) to
    the error. The groups are independent, so the squares of their sums add up to the variance (DeLong's method).
    """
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
    """Give the variance of the observed AUROC of independent records, if the true one is `true`."""
    others = (positives + negatives) / 2 - 1
    spread = 1 + others * ((1 - true) / (2 - true) + true / (1 + true))
    return true * (1 - true) * spread / (positives * negatives)
