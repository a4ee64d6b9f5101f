"""Split labelled records, and shuffle their labels, with regard to their groups.

The records of one group are related, as the rollouts of one task are. If a group were split, a classifier could score
well by recognising the task. If its labels were shuffled one by one, chance would look smaller than it is. So a group
always stays on one side of a split, and a shuffle respects it.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lensport.backend.buffers import Ints

Bools = NDArray[np.bool_]
Doubles = NDArray[np.float64]
# These are the most records of each label. They bound the memory and the time of training and scoring, however large
# the dataset is.
MOST_FOR_TRAINING = 1000
MOST_HELD_OUT = 5000


@dataclass(frozen=True, slots=True)
class Sample:
    """Some labelled records. Indexing it gives a smaller sample.

    Attributes:
        records: Their numbers in the file, in ascending order, `[records]`.
        positive: Whether each has the positive label, `[records]`.
        groups: Each one's group, `[records]`.
    """

    records: Ints
    positive: Bools
    groups: Ints

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, chosen: Bools | Ints) -> "Sample":
        return Sample(self.records[chosen], self.positive[chosen], self.groups[chosen])

    def find(self, records: Ints) -> tuple[Ints, Ints]:
        """Look up some records' numbers. Give the indices of those that this sample holds, and their places in it.

        For example, a sample of the records 2, 5 and 9 turns `[9, 3, 2]` into the indices `[0, 2]` and the places `[2,
        0]`.
        """
        places = np.searchsorted(self.records, records).clip(max=len(self) - 1)
        held = np.flatnonzero(self.records[places] == records)
        return held, places[held]

    def groups_with(self, positive: bool) -> int:
        """Count the groups that hold a record with this label."""
        return len(np.unique(self.groups[self.positive == positive]))

    def group_index(self) -> Ints:
        """Give each record's group, numbered from 0 with no gaps."""
        return np.unique(self.groups, return_inverse=True)[1]

    def positive_shares(self) -> Doubles:
        """Give the share of each group's records that is positive, in the order of `group_index`."""
        index = self.group_index()
        return np.bincount(index, self.positive) / np.bincount(index)


def folds(sample: Sample, count: int, random: np.random.Generator) -> Ints:
    """Give each record one of `count` folds, so that every fold has an even share of each label's groups.

    The groups are lined up with the wholly negative ones first, then the mixed ones, then the wholly positive ones, and
    are dealt out in turn. The groups that hold either label then stand together in the line, so they spread evenly.
    scikit-learn's `StratifiedGroupKFold` does not promise that, and may leave a fold without a label.
    """
    shares = sample.positive_shares()
    # A group's kind is 0 if it is all negative, 1 if it is mixed, and 2 if it is all positive.
    kinds = (shares > 0).astype(int) + (shares == 1)
    line = np.lexsort((random.random(len(kinds)), kinds))
    return (np.argsort(line) % count)[sample.group_index()]


def halves(sample: Sample, random: np.random.Generator) -> tuple[Sample, Sample]:
    """Split a sample into the records on which everything is chosen, and those on which it is measured."""
    held_out = folds(sample, 2, random) == 0
    return _at_most(sample[~held_out], MOST_FOR_TRAINING, random), _at_most(sample[held_out], MOST_HELD_OUT, random)


def shuffled_labels(sample: Sample, count: int, random: np.random.Generator) -> Bools:
    """Shuffle the labels `count` times, to give `[records, count]`.

    Groups that have only one label trade their labels with each other, whole. A group with both shuffles its own.
    """
    index = sample.group_index()
    shares = sample.positive_shares()
    # `pure` lists the groups of one label. `mixed` lists the records of all the other groups, one group after another.
    pure = np.flatnonzero((shares == 0) | (shares == 1))
    mixed = np.flatnonzero(~np.isin(index, pure))
    mixed = mixed[np.argsort(index[mixed], kind="stable")]
    labels = np.empty((len(sample), count), np.bool_)
    of_groups = np.zeros(len(shares), np.bool_)
    for column in labels.T:
        of_groups[pure] = random.permutation(shares[pure] == 1)
        column[:] = of_groups[index]
        within_groups = np.lexsort((random.random(len(mixed)), index[mixed]))
        column[mixed] = sample.positive[mixed[within_groups]]
    return labels


def _at_most(sample: Sample, most: int, random: np.random.Generator) -> Sample:
    """Keep up to `most` records of each label: one from every group, then a second from every group, and so on."""
    kept = []
    for label in (False, True):
        own = random.permutation(np.flatnonzero(sample.positive == label))
        own = own[np.argsort(sample.groups[own], kind="stable")]
        # For the sorted groups [4, 4, 7, 7, 7], the first indices are [0, 0, 2, 2, 2], which leaves [0, 1, 0, 1, 2].
        place_in_group = np.arange(len(own)) - np.searchsorted(sample.groups[own], sample.groups[own])
        kept.append(own[np.lexsort((random.random(len(own)), place_in_group))[:most]])
    return sample[np.sort(np.concatenate(kept))]
