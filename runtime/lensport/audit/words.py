"""Which words tell the labels apart, corrected for having tried every word.

A word's statistic is the z of the difference between its two rates. The labels are then shuffled many times, and each
shuffle keeps its largest statistic over all the words. A word's corrected p is the share of the shuffles that reach its
own (Westfall and Young's method). If the labels mean nothing, any word at all has p <= 0.05 at most one time in twenty.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from lensport.audit.samples import Bools, Doubles, Sample, shuffled_labels
from lensport.backend.buffers import Ints, equal_parts

SHUFFLES, SIGNIFICANT = 999, 0.05
# The most entries of a `[records or words, shuffles]` array. More shuffles than fit take another pass over the disk.
_MOST_ENTRIES = 2**21
# Streams a sample in batches: their places in it, and a `[batch, words]` matrix with a 1 for each word that is present.
Presence = Callable[[Sample], Iterable[tuple[Ints, sparse.csr_array]]]


@dataclass(frozen=True, slots=True)
class WordTest:
    """Arrays of `[words]`. `z` is above 0 where a word is commoner under the positive label."""

    positive_rates: Doubles
    negative_rates: Doubles
    z: Doubles
    p_corrected: Doubles


def compare_words(presence: Presence, sample: Sample, words: int, random: np.random.Generator) -> WordTest:
    positive_rates, negative_rates, z = word_rates(presence, sample, words)
    totals = np.rint(positive_rates * sample.positive.sum() + negative_rates * (~sample.positive).sum())
    largest = []
    for part in equal_parts(SHUFFLES, max(16, _MOST_ENTRIES // max(len(sample), words))):
        labels = shuffled_labels(sample, len(range(SHUFFLES)[part]), random)
        for counts, positives in zip(_counts(presence, sample, labels, words).T, labels.sum(0), strict=True):
            largest.append(np.abs(_z(counts, totals, int(positives), len(sample))).max(initial=0))
    # Ties count against the word, and rounding must not break them.
    reaching = SHUFFLES - np.searchsorted(np.sort(largest), np.abs(z) - 1e-9)
    return WordTest(positive_rates, negative_rates, z, (1 + reaching) / (1 + SHUFFLES))


def word_rates(presence: Presence, sample: Sample, words: int) -> tuple[Doubles, Doubles, Doubles]:
    """Each word's rate among the positive records and among the negative ones, and the z of their difference."""
    labels = np.stack([sample.positive, ~sample.positive], 1)
    counts, sizes = _counts(presence, sample, labels, words), labels.sum(0)
    z = _z(counts[:, 0], counts.sum(1, dtype=np.float64), int(sizes[0]), len(sample))
    return counts[:, 0] / sizes[0], counts[:, 1] / sizes[1], z


def _counts(presence: Presence, sample: Sample, labels: Bools, words: int) -> np.ndarray:
    """`[words, labellings]`: how many of the records that each column of `labels` marks hold each word."""
    counts = np.zeros((words, labels.shape[1]), np.int32)
    for places, matrix in presence(sample):
        # In float32, which is exact for a batch, and several times faster than integers.
        counts += (matrix.T @ labels[places].astype(np.float32)).astype(np.int32)
    return counts


def _z(counts: np.ndarray, totals: Doubles, positives: int, records: int) -> Doubles:
    """The pooled z of two proportions, which is 0 for a word that is in all of the records or in none."""
    share = positives / records
    variances = totals * (1 - totals / records) * share * (1 - share)
    z: Doubles = (counts - totals * share) / np.sqrt(np.where(variances > 0, variances, np.inf))
    return z
