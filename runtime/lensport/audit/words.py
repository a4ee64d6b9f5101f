"""Find which words tell the labels apart, corrected for having tried every word.

A word's statistic is the z of the difference between its two rates. Say that t of the N records hold the word, that a
share s of the records is positive, and that c positive records hold it. If the labels mean nothing, c is about t s, so

    z = (c - t s) / sqrt(t (1 - t / N) s (1 - s))

Among thousands of words, some have a large z by chance. So the labels are shuffled many times, and each shuffle keeps
its largest |z| over all the words. A word's corrected p is the share of the shuffles that reach its own (Westfall and
Young's method). If the labels mean nothing, at most one audit in twenty has any word with p <= 0.05.

Only c changes with the shuffle. So all the shuffles together cost one product of the sparse matrix `[words, records]`
with the labels `[records, shuffles]`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from lensport.audit.samples import Bools, Doubles, Sample, shuffled_labels
from lensport.backend.buffers import Ints, equal_parts

# With the true labels that makes 1,000 labellings, so the smallest p is 0.001.
SHUFFLES = 999
SIGNIFICANT = 0.05
# An array `[records or words, shuffles]` should have no more entries than this, so the shuffles go in several passes
# over the disk. But a pass is slow, and always takes a few of them.
_MOST_ENTRIES = 2**21
_FEWEST_SHUFFLES_IN_A_PASS = 16
_ROUNDING = 1e-9
# This reads a sample in batches. Each has its records' places in the sample, and a `[batch, words]` matrix with a 1 for
# each word that a record holds.
Presence = Callable[[Sample], Iterable[tuple[Ints, sparse.csr_array]]]


@dataclass(frozen=True, slots=True)
class WordTest:
    """The results for every word, as arrays `[words]`. `z` is above 0 where the positive label has it more often."""

    positive_rates: Doubles
    negative_rates: Doubles
    z: Doubles
    p_corrected: Doubles


def compare_words(presence: Presence, sample: Sample, words: int, random: np.random.Generator) -> WordTest:
    """Test each of the `words` that `presence` numbers, on one sample."""
    positive_rates, negative_rates, z = word_rates(presence, sample, words)
    totals = np.rint(positive_rates * sample.positive.sum() + negative_rates * (~sample.positive).sum())
    largest = []
    in_a_pass = max(_FEWEST_SHUFFLES_IN_A_PASS, _MOST_ENTRIES // max(len(sample), words))
    for part in equal_parts(SHUFFLES, in_a_pass):
        labels = shuffled_labels(sample, len(range(SHUFFLES)[part]), random)
        for counts, positives in zip(_counts(presence, sample, labels, words).T, labels.sum(0), strict=True):
            largest.append(np.abs(_z(counts, totals, int(positives), len(sample))).max(initial=0))
    # Ties count against the word, and rounding must not break them.
    reaching = SHUFFLES - np.searchsorted(np.sort(largest), np.abs(z) - _ROUNDING)
    return WordTest(positive_rates, negative_rates, z, (1 + reaching) / (1 + SHUFFLES))


def word_rates(presence: Presence, sample: Sample, words: int) -> tuple[Doubles, Doubles, Doubles]:
    """Give each word's rate among the positive records, its rate among the others, and the z of the difference."""
    labels = np.stack([sample.positive, ~sample.positive], 1)
    counts = _counts(presence, sample, labels, words)
    sizes = labels.sum(0)
    z = _z(counts[:, 0], counts.sum(1, dtype=np.float64), int(sizes[0]), len(sample))
    return counts[:, 0] / sizes[0], counts[:, 1] / sizes[1], z


def _counts(presence: Presence, sample: Sample, labels: Bools, words: int) -> np.ndarray:
    """Count, for each column of `labels`, the marked records that hold each word, as `[words, labellings]`."""
    counts = np.zeros((words, labels.shape[1]), np.int32)
    for places, matrix in presence(sample):
        # The product is in float32, which is exact for a batch and several times faster than integers.
        counts += (matrix.T @ labels[places].astype(np.float32)).astype(np.int32)
    return counts


def _z(counts: np.ndarray, totals: Doubles, positives: int, records: int) -> Doubles:
    """Give the pooled z of two proportions. It is 0 for a word that is in all of the records or in none."""
    share = positives / records
    variances = totals * (1 - totals / records) * share * (1 - share)
    z: Doubles = (counts - totals * share) / np.sqrt(np.where(variances > 0, variances, np.inf))
    return z
