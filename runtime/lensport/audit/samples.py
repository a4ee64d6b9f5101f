"""Labelled records in groups: how they are split, and how their labels are shuffled.

Records of one group are related, so a group is never split between folds, and a shuffle respects it.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lensport.backend.buffers import Ints

Bools = NDArray[np.bool_]
Doubles = NDArray[np.float64]
# Of each label. These bound the memory and the time of training and scoring, however large the dataset is.
MOST_FOR_TRAINING, MOST_HELD_OUT = 1000, 5000


@dataclass(frozen=True, slots=True)
class Sample:
    """Some records: their numbers in the file, which ascend, whether each has the positive label, and its group."""

    records: Ints
    positive: Bools
    groups: Ints

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, chosen: Bools | Ints) -> "Sample":
        return Sample(self.records[chosen], self.positive[chosen], self.groups[chosen])

    def find(self, records: Ints) -> tuple[Ints, Ints]:
        """Which of these record numbers it holds, and its own places of those."""
        places = np.searchsorted(self.records, records).clip(max=len(self) - 1)
        held = np.flatnonzero(self.records[places] == records)
        return held, places[held]

    def groups_with(self, positive: bool) -> int:
        return len(np.unique(self.groups[self.positive == positive]))

    def group_index(self) -> Ints:
        """Each record's group, numbered from 0 with no gaps."""
        return np.unique(self.groups, return_inverse=True)[1]

    def positive_shares(self) -> Doubles:
        """The share of each group's records that is positive, in the order of `group_index`."""
        index = self.group_index()
        return np.bincount(index, self.positive) / np.bincount(index)


def folds(sample: Sample, count: int, random: np.random.Generator) -> Ints:
    """Each record's fold. Every fold gets an even share of the groups that hold each label.

    The groups are lined up as all negative, mixed and all positive, and dealt out in turn. Those that hold one label
    then stand together in the line. scikit-learn's `StratifiedGroupKFold` may leave a fold without a label.
    """
    shares = sample.positive_shares()
    kinds = (shares > 0).astype(int) + (shares == 1)
    line = np.lexsort((random.random(len(kinds)), kinds))
    return (np.argsort(line) % count)[sample.group_index()]


def halves(sample: Sample, random: np.random.Generator) -> tuple[Sample, Sample]:
    """The records on which everything is chosen, and those on which it is measured."""
    held_out = folds(sample, 2, random) == 0
    return _at_most(sample[~held_out], MOST_FOR_TRAINING, random), _at_most(sample[held_out], MOST_HELD_OUT, random)


def shuffled_labels(sample: Sample, count: int, random: np.random.Generator) -> Bools:
    """`[records, count]`. Groups of one label swap their labels whole, and a mixed group shuffles its own."""
    index, shares = sample.group_index(), sample.positive_shares()
    pure = np.flatnonzero((shares == 0) | (shares == 1))
    mixed = np.flatnonzero(~np.isin(index, pure))
    mixed = mixed[np.argsort(index[mixed], kind="stable")]
    labels, of_groups = np.empty((len(sample), count), np.bool_), np.zeros(len(shares), np.bool_)
    for column in labels.T:
        of_groups[pure] = random.permutation(shares[pure] == 1)
        column[:] = of_groups[index]
        within_groups = np.lexsort((random.random(len(mixed)), index[mixed]))
        column[mixed] = sample.positive[mixed[within_groups]]
    return labels


def _at_most(sample: Sample, most: int, random: np.random.Generator) -> Sample:
    """Up to `most` records of each label: one from every group, then a second from every group, and so on."""
    kept = []
    for label in (False, True):
        own = random.permutation(np.flatnonzero(sample.positive == label))
        own = own[np.argsort(sample.groups[own], kind="stable")]
        place_in_group = np.arange(len(own)) - np.searchsorted(sample.groups[own], sample.groups[own])
        kept.append(own[np.lexsort((random.random(len(own)), place_in_group))[:most]])
    return sample[np.sort(np.concatenate(kept))]
