"""Train on one sample and score another: a probe at each site, the same on shuffled labels, and a classifier of words.

All are ridge regressions on the label, so that they differ only in what they see. The penalty is the mean squared
length of a record's features, and is never tuned. Ridge regression also fits a hundred shuffled labellings for about
the price of one.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

from lensport.audit.auroc import Estimate
from lensport.audit.samples import Doubles, Sample, folds, shuffled_labels
from lensport.audit.words import Presence
from lensport.backend.buffers import Floats, Ints

FOLDS, SHUFFLED_PROBES = 5, 100
# Streams a sample in batches: their places in it, and their mean residuals `[batch, width]` at one site.
Residuals = Callable[[Sample, int], Iterable[tuple[Ints, Floats]]]


@dataclass(frozen=True, slots=True)
class Probes:
    """`best` is the site with the least cross-validated error within the training sample.

    `shuffled` is the whole procedure's AUROC on shuffled labels: its mean, and the range of 95% of the shuffles.
    """

    directions: Doubles  # [sites, width]
    scores: Doubles  # [sites, held-out records]
    best: int
    shuffled: Estimate


def train_probes(
    residuals: Residuals, sites: int, training: Sample, held_out: Sample, random: np.random.Generator
) -> Probes:
    """One site's residuals are in memory at a time. Column 0 of every array here has the true labels."""
    labels = np.column_stack([training.positive, shuffled_labels(training, SHUFFLED_PROBES, random)]).astype(np.float64)
    fold_of = folds(training, min(FOLDS, training.groups_with(True), training.groups_with(False)), random)
    least_errors, best_scores = np.full(labels.shape[1], np.inf), np.zeros((len(held_out), labels.shape[1]))
    directions, scores, best = [], [], 0
    for site in range(sites):
        features = _in_order(residuals(training, site))
        errors, weights = _cross_validated_errors(features, labels, fold_of), _fit(features, labels)[0]
        site_scores = _in_order((places, batch @ weights) for places, batch in residuals(held_out, site))
        directions.append(weights[:, 0].copy())
        scores.append(site_scores[:, 0].copy())
        better = errors < least_errors
        least_errors[better], best_scores[:, better] = errors[better], site_scores[:, better]
        best = site if better[0] else best
    shuffles = zip(shuffled_labels(held_out, SHUFFLED_PROBES, random).T, best_scores.T[1:], strict=True)
    chance = [roc_auc_score(shuffled, own) for shuffled, own in shuffles]
    low, high = np.quantile(chance, [0.025, 0.975]).tolist()
    return Probes(np.array(directions), np.array(scores), best, Estimate(float(np.mean(chance)), low, high))


def word_scores(presence: Presence, training: Sample, held_out: Sample) -> Doubles:
    """The held-out records' scores, from which words each one holds, weighted by TF-IDF."""
    batches = list(presence(training))
    labels = np.concatenate([training.positive[places] for places, _ in batches], dtype=np.float64)
    words = sparse.vstack([matrix for _, matrix in batches], format="csr", dtype=np.float64)
    weighting = TfidfTransformer()
    ridge = Ridge(alpha=1, tol=1e-8).fit(weighting.fit_transform(words), labels)
    scores = _in_order((places, ridge.predict(weighting.transform(matrix))) for places, matrix in presence(held_out))
    # Records that the words can't tell apart must tie, whatever order the sums were taken in.
    return scores.round(6)


def _in_order(batches: Iterable[tuple[Ints, np.ndarray]]) -> Doubles:
    """All the batches' rows, in the order of their places."""
    places, rows = zip(*batches, strict=True)
    return np.concatenate(rows, dtype=np.float64)[np.argsort(np.concatenate(places))]


def _fit(features: Doubles, labels: Doubles) -> tuple[Doubles, Doubles]:
    """Weights `[width, labellings]` and intercepts, which apply to the residuals as they are."""
    scaler = StandardScaler()
    ridge = Ridge(alpha=features.shape[1], copy_X=False).fit(scaler.fit_transform(features), labels)
    weights = (ridge.coef_ / scaler.scale_).T
    return weights, ridge.intercept_ - scaler.mean_ @ weights


def _cross_validated_errors(features: Doubles, labels: Doubles, fold_of: Ints) -> Doubles:
    """Each labelling's squared error. Unlike AUROC, it still tells sites apart when several separate the labels."""
    errors = np.zeros(labels.shape[1])
    for fold in np.unique(fold_of):
        inside = fold_of == fold
        weights, intercepts = _fit(features[~inside], labels[~inside])
        errors += ((features[inside] @ weights + intercepts - labels[inside]) ** 2).sum(0)
    return errors
