"""Train classifiers on one sample, and score another: a probe at each site, and a classifier of words.

All are ridge regressions on the label, so that they differ only in what they see. For features X and labels y, the
weights are (X^T X + a I)^-1 X^T y. The penalty a is the mean squared length of a record's features, and is never tuned.
That is the width for standardised residuals, and 1 for TF-IDF rows.

The costly part, factorising X^T X, does not involve y. So a hundred shuffled labellings are fitted for about the price
of one. They go through the whole procedure, with its choice of a site, and show what it finds by chance. Each site
takes one factorisation for each fold, and one more for all the training records.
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

FOLDS = 5
SHUFFLED_PROBES = 100
# This reads a sample at one site, in batches. Each has its records' places in the sample, and their mean residuals
# `[batch, width]`.
Residuals = Callable[[Sample, int], Iterable[tuple[Ints, Floats]]]


@dataclass(frozen=True, slots=True)
class Probes:
    """A trained probe for each site.

    Attributes:
        directions: Their weights, `[sites, width]`.
        scores: Their scores of the held-out records, `[sites, records]`.
        best: The index of the site with the least cross-validated error within the training sample.
        shuffled: The whole procedure's AUROC on shuffled labels: its mean, and the range of 95% of the shuffles.
    """

    directions: Doubles
    scores: Doubles
    best: int
    shuffled: Estimate


def train_probes(
    residuals: Residuals, sites: int, training: Sample, held_out: Sample, random: np.random.Generator
) -> Probes:
    """Train a probe at each of the `sites`, and choose the best. One site's residuals are in memory at a time."""
    # Every array here has a column for each labelling. Column 0 has the true labels, and the others have shuffled ones.
    labels = np.column_stack([training.positive, shuffled_labels(training, SHUFFLED_PROBES, random)]).astype(np.float64)
    fold_of = folds(training, min(FOLDS, training.groups_with(True), training.groups_with(False)), random)
    # Each labelling chooses its own best site, and keeps that site's scores.
    least_errors = np.full(labels.shape[1], np.inf)
    best_scores = np.zeros((len(held_out), labels.shape[1]))
    directions, scores = [], []
    best = 0
    for site in range(sites):
        features = _in_order(residuals(training, site))
        errors = _cross_validated_errors(features, labels, fold_of)
        weights, _ = _fit(features, labels)
        site_scores = _in_order((places, batch @ weights) for places, batch in residuals(held_out, site))
        directions.append(weights[:, 0].copy())
        scores.append(site_scores[:, 0].copy())
        better = errors < least_errors
        least_errors[better] = errors[better]
        best_scores[:, better] = site_scores[:, better]
        if better[0]:
            best = site
    shuffles = zip(shuffled_labels(held_out, SHUFFLED_PROBES, random).T, best_scores.T[1:], strict=True)
    chance = [roc_auc_score(shuffled, own) for shuffled, own in shuffles]
    low, high = np.quantile(chance, [0.025, 0.975]).tolist()
    return Probes(np.array(directions), np.array(scores), best, Estimate(float(np.mean(chance)), low, high))


def word_scores(presence: Presence, training: Sample, held_out: Sample) -> Doubles:
    """Train a classifier on which words each record holds, weighted by TF-IDF, and score the held-out records."""
    batches = list(presence(training))
    labels = np.concatenate([training.positive[places] for places, _ in batches], dtype=np.float64)
    words = sparse.vstack([matrix for _, matrix in batches], format="csr", dtype=np.float64)
    weighting = TfidfTransformer()
    # The solver for sparse features is iterative. Its tolerance is well below the rounding of the scores.
    ridge = Ridge(alpha=1, tol=1e-8).fit(weighting.fit_transform(words), labels)
    scores = _in_order((places, ridge.predict(weighting.transform(matrix))) for places, matrix in presence(held_out))
    # Records that the words can't tell apart must tie, whatever order the sums were taken in.
    return scores.round(6)


def _in_order(batches: Iterable[tuple[Ints, np.ndarray]]) -> Doubles:
    """Join all the batches' rows, in the order of their places in the sample."""
    places, rows = zip(*batches, strict=True)
    return np.concatenate(rows, dtype=np.float64)[np.argsort(np.concatenate(places))]


def _fit(features: Doubles, labels: Doubles) -> tuple[Doubles, Doubles]:
    """Fit a ridge regression to each column of `labels`, on standardised features.

    It gives weights `[width, labellings]` and intercepts, with the standardisation folded in, so that they apply to the
    residuals as they are.
    """
    scaler = StandardScaler()
    ridge = Ridge(alpha=features.shape[1], copy_X=False).fit(scaler.fit_transform(features), labels)
    weights = (ridge.coef_ / scaler.scale_).T
    return weights, ridge.intercept_ - scaler.mean_ @ weights


def _cross_validated_errors(features: Doubles, labels: Doubles, fold_of: Ints) -> Doubles:
    """Give each labelling's squared error, when each fold is predicted from the others.

    Unlike AUROC, that still tells sites apart when several of them separate the labels perfectly.
    """
    errors = np.zeros(labels.shape[1])
    for fold in np.unique(fold_of):
        inside = fold_of == fold
        weights, intercepts = _fit(features[~inside], labels[~inside])
        errors += ((features[inside] @ weights + intercepts - labels[inside]) ** 2).sum(0)
    return errors
