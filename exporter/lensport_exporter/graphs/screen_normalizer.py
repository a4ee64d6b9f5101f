"""Estimate the logarithm of a row's softmax denominator from the screen's int8 scores, to within 0.005.

The candidates enter the sum with their exact logits, and all other tokens, the *tail*, with their rough ones. If each
rough logit is off by an independent error of standard deviation s, the result is off by `s * sqrt(sum of p^2)` over the
tail's probabilities p. No p is larger than the weakest candidate's, so that is at most `s * sqrt(tail * weakest)`.

One part of the error is not independent. The row x is rounded by a known d, which moves the tail's mean logit by
`d . w`, where w is the mean of its tokens' weights. Tokens with a logit near m have weights near `m C x / (x . C x)`,
for the covariance C of all the weights. That estimate of w takes away about half of this error.

Most rows are peaked, and the screen's few candidates are enough. The others get a second round with many more. There
the weaker half of the candidates stands in for the tail, to show how far off the estimate of w is. A row that is still
in doubt is left to the dense readout. The limits are statistical, and `benchmarks.screening` measures them.
"""

from dataclasses import dataclass

import numpy as np

from lensport_exporter.builder import GraphBuilder, Value
from lensport_exporter.graphs.head import StoredHead
from lensport_exporter.graphs.quantize import SIGMAS
from lensport_exporter.graphs.rough_scores import Candidates, RoughScores, stored

# These are each round's limits on the independent error and on the shared error. On gpt2 and SmolLM2 they kept the
# largest error near 0.003, and left one row in forty to the dense readout.
_FIRST_INDEPENDENT = 0.0008
_FIRST_SHARED = 0.004
_SECOND_INDEPENDENT = 0.0012
_SECOND_SHARED = 0.0018
_SECOND_ROUND_CANDIDATES = 192
# The tail's mean logit is taken to be this share of the weakest candidate's, both above the vocabulary's mean.
_TAIL_LOGIT = 0.8


@dataclass(frozen=True, slots=True)
class _Estimate:
    """One round's result. Each field is `[rows, 1]`.

    `tail` is the tail's share of the probability, `deviation` is s, and `independent_error` is the bound that follows.
    """

    normalizer: Value
    tail: Value
    deviation: Value
    independent_error: Value


class Normalizer:
    """Adds the nodes that estimate the normalizers to a screen's graph."""

    def __init__(self, graph: GraphBuilder, head: StoredHead, rough: RoughScores) -> None:
        self._graph = graph
        self._head = head
        self._rough = rough
        if head.head.softcap is None:
            # The mean is the same for a whole row, so it can be added afterwards, which saves a pass over the scores.
            self._offset = graph.Mul(rough.mean, head.head.scale)
            logits = graph.Mul(rough.scores, graph.Mul(rough.step, head.head.scale))
        else:
            self._offset = graph.Mul(rough.mean, 0.0)
            logits = head.finish(graph, graph.Add(graph.Mul(rough.scores, rough.step), rough.mean))
        self._logits = graph.Reshape(logits, [-1])
        self._probabilities = graph.Reshape(graph.Softmax(logits), [-1])
        rounding = graph.Sub(graph.Mul(graph.DequantizeLinear(rough.rounded, 1.0, rough.zero), rough.step), rough.mixed)
        along = graph.MatMul(rough.mixed, stored(graph, "covariance"))
        self._weights_per_score = graph.Div(
            along, graph.Max(graph.ReduceSum(graph.Mul(along, rough.mixed), [1]), 1e-30)
        )
        self._shift_per_score = graph.ReduceSum(graph.Mul(self._weights_per_score, rounding), [1])

    def of_all_rows(self, candidates: Candidates, exact: Value, words_only: Value) -> tuple[Value, Value]:
        """Return the normalizers and whether each is accurate, both `[rows, 1]`. `exact` are the candidates' scores."""
        graph = self._graph
        rough = self._rough
        first = self._estimate(rough.rows, candidates, exact)
        # At the worst, the whole tail is off together.
        shared_error = graph.Mul(first.tail, first.deviation)
        done = graph.And(
            graph.Less(first.independent_error, _FIRST_INDEPENDENT), graph.Less(shared_error, _FIRST_SHARED)
        )
        # Under the word filter, the likeliest tokens need not be among the candidates.
        done = graph.And(done, graph.Not(graph.Unsqueeze(words_only, [1])))
        rows = graph.Compress(rough.rows, graph.Not(graph.Squeeze(done, [1])))
        second, accurate = self._second_round(rows)
        places = graph.Unsqueeze(rows, [1])
        return graph.ScatterND(first.normalizer, places, second), graph.ScatterND(done, places, accurate)

    def _second_round(self, rows: Value) -> tuple[Value, Value]:
        """Estimate these rows again with more candidates. Returns their normalizers, and whether each is accurate."""
        graph = self._graph
        rough = self._rough
        count = min(_SECOND_ROUND_CANDIDATES, rough.groups)
        candidates = rough.candidates(graph, rows, graph.Gather(rough.slack, rows), graph.constant([count]))
        weights = self._head.weights_of(graph, candidates.ids)
        exact = self._head.rescored(graph, graph.Gather(rough.normed, rows), candidates.ids, weights)
        found = self._estimate(rows, candidates, exact)
        weaker_half = (np.arange(count) >= count // 2).astype(np.float32)
        weaker_half /= weaker_half.sum()
        mean_weights = graph.Squeeze(graph.MatMul(weaker_half[None], weights), [1])
        mean_score = graph.Sub(graph.MatMul(exact, weaker_half[:, None]), graph.Gather(rough.mean, rows))
        missed = graph.Sub(
            graph.Gemm(mean_weights, stored(graph, "inward"), stored(graph, "inward.offset")),
            graph.Mul(graph.Gather(self._weights_per_score, rows), mean_score),
        )
        # Rounding to a step adds a variance of its square over 12.
        rounding = graph.Mul(graph.Gather(rough.step, rows), abs(self._head.head.scale) / 12**0.5)
        shared_error = graph.Mul(graph.Mul(graph.ReduceL2(missed, [1]), rounding), found.tail)
        independent = graph.Less(found.independent_error, _SECOND_INDEPENDENT)
        return found.normalizer, graph.And(independent, graph.Less(shared_error, _SECOND_SHARED))

    def _estimate(self, rows: Value, candidates: Candidates, exact: Value) -> _Estimate:
        """Correct the rough normalizer: replace the candidates' shares by exact ones, and shift the tail's."""
        graph = self._graph
        rough = self._rough
        scale = self._head.head.scale
        # This uses GatherElements, since Gather copies each number by a call of its own.
        places = graph.Reshape(candidates.places, [-1])
        shape = graph.Shape(candidates.places)
        shares, logits = (
            graph.Reshape(graph.GatherElements(source, places), shape, allowzero=1)
            for source in (self._probabilities, self._logits)
        )
        # A token's log-probability is its logit less the normalizer, and the best candidate's is the most exact.
        rough_normalizer = graph.Sub(graph.Gather(logits, [0], axis=1), graph.Log(graph.Gather(shares, [0], axis=1)))
        rough_normalizer = graph.Add(rough_normalizer, graph.Gather(self._offset, rows))
        tail = graph.Relu(graph.Sub(1.0, graph.ReduceSum(shares, [1])))
        weakest_score = graph.Sub(graph.ReduceMin(exact, [1]), graph.Gather(rough.mean, rows))
        shift = graph.Mul(graph.Mul(weakest_score, graph.Gather(self._shift_per_score, rows)), _TAIL_LOGIT * scale)
        exact_shares = graph.Exp(graph.Sub(self._head.finish(graph, exact), rough_normalizer))
        total = graph.Add(graph.Mul(tail, graph.Exp(graph.Neg(shift))), graph.ReduceSum(exact_shares, [1]))
        deviation = graph.Mul(graph.ReduceMean(candidates.slack, [1]), abs(scale) / SIGMAS)
        error = graph.Mul(deviation, graph.Sqrt(graph.Mul(tail, graph.ReduceMin(shares, [1]))))
        normalizer = graph.Add(rough_normalizer, graph.Log(total))
        return _Estimate(normalizer, graph.Div(tail, total), deviation, graph.Div(error, total))
