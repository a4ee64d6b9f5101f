"""The audit's statistics, against independent answers, and against their own promises in seeded simulations."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats
from sklearn.metrics import roc_auc_score

from lensport.audit import classifiers, samples, words
from lensport.audit.auroc import auroc, difference
from lensport.audit.samples import Sample, folds, halves, shuffled_labels
from lensport.audit.thresholds import threshold


def sample_of(positive, groups=None):
    records = np.arange(len(positive))
    return Sample(records, np.array(positive, bool), records if groups is None else np.array(groups))


def streamed(matrix):
    """Three batches, out of order, as a resumed scan leaves them."""

    def batches(sample):
        return [(places, matrix[sample.records[places]]) for places in np.array_split(np.arange(len(sample))[::-1], 3)]

    return batches


def compared(present, sample, seed=0):
    presence = streamed(sparse.csr_array(present.astype(np.float32)))
    return words.compare_words(presence, sample, present.shape[1], np.random.default_rng(seed))


def test_corrected_p_is_that_of_every_possible_labelling(monkeypatch):
    monkeypatch.setattr(words, "SHUFFLES", 4999)
    monkeypatch.setattr(words, "_MOST_ENTRIES", 20_000)
    present, positive = np.random.default_rng(0).random((10, 12)) < 0.4, np.arange(10) < 4
    present[:, 0], present[:, 1], present[:, 2] = positive, True, np.arange(10) > 4

    def chi_squares(labels):
        return np.array([10 * np.corrcoef(labels, word)[0, 1] ** 2 if word.std() else 0 for word in present.T])

    largest = [chi_squares(np.isin(range(10), chosen)).max() for chosen in itertools.combinations(range(10), 4)]
    exact = (np.array(largest)[:, None] >= chi_squares(positive) - 1e-9).mean(0)
    found = compared(present, sample_of(positive))
    np.testing.assert_allclose(found.z**2, chi_squares(positive), atol=1e-9)
    np.testing.assert_allclose(found.p_corrected, exact, atol=0.02)
    np.testing.assert_allclose(found.positive_rates, present[:4].mean(0))
    np.testing.assert_allclose(found.negative_rates, present[4:].mean(0))
    assert found.z[0] > 0 > found.z[2] and found.p_corrected[0] < 0.05 and found.p_corrected[1] == 1


def test_related_records_give_false_words_unless_their_groups_are_named(monkeypatch):
    monkeypatch.setattr(words, "SHUFFLES", 99)
    random, groups, alarms = np.random.default_rng(0), np.arange(60) // 5, []
    for seed in range(60):
        present = (random.random((12, 200)) < 0.3)[groups] ^ (random.random((60, 200)) < 0.05)
        both = [sample_of(groups % 2, groups), sample_of(groups % 2)]
        alarms.append([compared(present, sample, seed).p_corrected.min() <= 0.05 for sample in both])
    grouped, ungrouped = np.sum(alarms, 0)
    assert grouped <= 6 and ungrouped >= 55


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 12)), min_size=1, max_size=60), st.integers(2, 5))
def test_folds_and_shuffles_respect_groups(records, count):
    sample, random = sample_of(*zip(*records, strict=True)), np.random.default_rng(0)
    fold_of, shuffles = folds(sample, count, random), shuffled_labels(sample, 5, random)
    for label, fold in itertools.product((False, True), range(count)):
        assert sample[fold_of == fold].groups_with(label) >= sample.groups_with(label) // count
    for own in (sample.groups == group for group in set(sample.groups)):
        assert len(set(fold_of[own])) == 1
        if len(set(sample.positive[own])) == 1:
            assert (shuffles[own] == shuffles[own][0]).all()
        else:
            assert (shuffles[own].sum(0) == sample.positive[own].sum()).all()


def test_a_large_dataset_is_sampled_from_every_group(monkeypatch):
    monkeypatch.setattr(samples, "MOST_FOR_TRAINING", 6)
    monkeypatch.setattr(samples, "MOST_HELD_OUT", 9)
    groups = np.repeat(np.arange(16), [200, 200, *[3] * 14])
    training, held_out = halves(sample_of(groups % 2, groups), np.random.default_rng(0))
    assert (len(training), training.positive.sum(), len(held_out), held_out.positive.sum()) == (12, 6, 18, 9)
    assert sorted([*set(training.groups), *set(held_out.groups)]) == list(range(16))


def test_auroc_counts_ties_as_half_and_is_never_certain():
    sample, scores = sample_of(np.arange(30) < 12), np.random.default_rng(0).integers(0, 5, 30).astype(float)
    assert auroc(scores, sample).value == pytest.approx(roc_auc_score(sample.positive, scores))
    perfect, backwards = (auroc(sign * sample.positive.astype(float), sample) for sign in (1, -1))
    assert (perfect.value, perfect.high) == (1, 1) and 0.8 < perfect.low < 0.9
    assert (backwards.value, backwards.low, backwards.high) == pytest.approx((0, 0, 1 - perfect.low))


@pytest.mark.parametrize(("groups", "size", "true"), [(30, 1, 0.8), (12, 10, 0.8), (20, 10, 0.95)])
def test_intervals_cover_the_truth_and_are_not_needlessly_wide(groups, size, true):
    random, group_of = np.random.default_rng(0), np.arange(groups * size) // size
    sample, covered, differences = sample_of(group_of % 2, group_of), [], []

    def noise():
        return 0.8 * random.normal(size=groups)[group_of] + 0.6 * random.normal(size=len(sample))

    for _ in range(200):
        signal, shared = 2**0.5 * stats.norm.ppf(true) * sample.positive, noise()
        first, second = (signal + 0.6 * shared + 0.8 * noise() for _ in range(2))
        found, gap = auroc(first, sample), difference(first, second, sample)
        covered.append([found.low <= true <= found.high, gap.low <= 0 <= gap.high])
        differences.append([found.value, found.high - found.low])
    values, widths = np.transpose(differences)
    assert np.mean(covered, 0).min() >= 0.93
    assert widths.mean() < 2 * 2 * 1.96 * values.std()


def test_a_threshold_is_the_conformal_rank():
    scores = np.r_[np.arange(39.0), 30, 37, 37.5, 50]
    sample = sample_of(np.arange(43) >= 39)
    found = threshold(scores, sample, 0.06)
    assert (found.score, found.false_alarms, found.detected.value) == (37.001, 2 / 40, 0.5)
    exact = stats.binomtest(2, 4).proportion_ci()
    assert (found.detected.low, found.detected.high) == pytest.approx(tuple(exact))
    too_strict = threshold(scores, sample, 0.001)
    assert (too_strict.score, too_strict.false_alarms) == (38.001, 1 / 40)


def test_thresholds_keep_their_rate_on_new_groups():
    random, sizes = np.random.default_rng(0), np.tile([1, 9], 10)
    group_of = np.r_[np.repeat(np.arange(20), sizes), 20]
    sample, rates = sample_of(group_of == 20, group_of), []
    for _ in range(400):
        scores = 0.9 * random.normal(size=21)[group_of] + 0.19**0.5 * random.normal(size=len(sample))
        rates.append(stats.norm.sf(threshold(scores, sample, 0.2).score))
    assert 0.15 < np.mean(rates) <= 0.2


def probes_of(features, training, held_out):
    def residuals(sample, site):
        return streamed(features[site])(sample)

    return classifiers.train_probes(residuals, len(features), training, held_out, np.random.default_rng(0))


def test_a_probe_is_a_ridge_regression_that_never_sees_a_held_out_label():
    random, sample = np.random.default_rng(0), sample_of(np.arange(80) % 2)
    features = random.normal(size=(3, 80, 50))
    features[1, :, :10] += 1.5 * sample.positive[:, None]
    features = (features * random.uniform(0.1, 30, 50) + 100).astype(np.float32)
    training, held_out = halves(sample, random)
    found = probes_of(features, training, held_out)
    own = features[1, training.records].astype(float)
    standard = (own - own.mean(0)) / own.std(0)
    weights = np.linalg.solve(standard.T @ standard + 50 * np.eye(50), standard.T @ training.positive) / own.std(0)
    assert found.best == 1
    np.testing.assert_allclose(found.directions[1], weights, rtol=1e-6)
    np.testing.assert_allclose(found.scores[1], features[1, held_out.records] @ weights, rtol=1e-6)
    assert auroc(found.scores[1], held_out).low > 0.8
    assert found.shuffled.low < 0.45 < found.shuffled.value < 0.55 < found.shuffled.high
    # Site 2 now separates the held-out records perfectly, and nothing that was chosen may notice.
    features[2, held_out.records] += (1e4 * np.outer(held_out.positive, found.directions[2])).astype(np.float32)
    again = probes_of(features, training, held_out)
    assert auroc(again.scores[2], held_out).value == 1 and again.best == 1
    np.testing.assert_array_equal(again.directions, found.directions)
