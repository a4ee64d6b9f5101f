"""The screen's int8 product, and the choice of candidates from it."""

from dataclasses import dataclass

import numpy as np

from lensport.bundle.layout import SCREEN_GROUP
from lensport_exporter.builder import CONTRIB, INT64, GraphBuilder, Value


@dataclass(frozen=True, slots=True)
class Candidates:
    """The tokens that may be among each row's best, in descending order of their upper bounds.

    Their `ids`, their `places` in the flattened scores and their `slack` are each `[rows, count]`. `cutoff` is
    `[rows, 1]`, and bounds how far above the mean any other token's score can be.
    """

    ids: Value
    places: Value
    slack: Value
    cutoff: Value


class RoughScores:
    """The nodes of the int8 product. A token's true score is about `mean + step * scores`, and at most `slack` more.

    `scores` is `[rows, groups * 32]`, in the screen's own order of tokens. The tokens of a group share a scale, and so
    they share a `slack`, which is `[rows, groups]`. `mixed` is each row in the screen's basis, and `rounded` is the
    same in 8 bits, in units of the row's `step`.
    """

    def __init__(self, graph: GraphBuilder, normed: Value, groups: int) -> None:
        self.normed = normed
        self.groups = groups
        self.rows = graph.Range(0, graph.Squeeze(graph.Shape(normed, end=1)), 1)
        self.mean = graph.Gemm(normed, stored(graph, "mean"), stored(graph, "mean.offset"))
        self.mixed = graph.Gemm(normed, stored(graph, "mix"), stored(graph, "mix.offset"))
        self.step = graph.Div(graph.Max(graph.ReduceMax(graph.Abs(self.mixed), [1]), 1e-30), 127.0)
        self.zero = np.array(128, np.uint8)
        self.rounded = graph.QuantizeLinear(graph.Div(self.mixed, self.step), 1.0, self.zero)
        weight, scales, fillers = (stored(graph, name) for name in ("weight", "token_scales", "fillers"))
        self.scores = graph.MatMulIntegerToFloat(
            self.rounded, weight, 1.0, scales, self.zero, None, fillers, domain=CONTRIB
        )
        sizes = graph.Concat(graph.ReduceSumSquare(self.mixed, [1]), graph.Mul(self.step, self.step), axis=1)
        self.slack = graph.Sqrt(graph.MatMul(sizes, stored(graph, "variances")))
        self._by_group = graph.Reshape(self.scores, [-1, SCREEN_GROUP])
        self._best = graph.Mul(graph.Reshape(graph.ReduceMax(self._by_group, [1]), [-1, groups]), self.step)

    def candidates(self, graph: GraphBuilder, rows: Value, slack: Value, count: Value) -> Candidates:
        """Find the best `count` tokens of these rows, searching only their best `count` groups.

        `slack` has a row for each of `rows`. A group whose slack is minus infinity is never chosen.
        """
        group_bounds, groups = graph.node("TopK", graph.Add(graph.Gather(self._best, rows), slack), count, outputs=2)
        # Row 2's group 5 is number `2 * groups + 5` of all the rows' groups.
        numbers = graph.Add(graph.Unsqueeze(graph.Mul(rows, self.groups), [1]), groups)
        own_slack = graph.GatherElements(slack, groups, axis=1)
        scores = graph.Mul(graph.Gather(self._by_group, numbers), graph.Unsqueeze(graph.Gather(self.step, rows), [2]))
        bounds = graph.Flatten(graph.Add(scores, graph.Unsqueeze(own_slack, [2])))
        token_bounds, chosen = graph.node("TopK", bounds, count, outputs=2)
        group = graph.Div(chosen, SCREEN_GROUP)
        within = graph.Mod(chosen, SCREEN_GROUP)

        def place_among(group_numbers: Value) -> Value:
            return graph.Add(graph.Mul(graph.GatherElements(group_numbers, group, axis=1), SCREEN_GROUP), within)

        weakest = last(graph, token_bounds)
        cutoff = graph.Where(graph.Greater(weakest, -np.inf), graph.Max(weakest, last(graph, group_bounds)), weakest)
        ids = graph.GatherElements(graph.Reshape(stored(graph, "ids"), [-1]), graph.Reshape(place_among(groups), [-1]))
        return Candidates(
            ids=graph.Reshape(graph.Cast(ids, to=INT64), graph.Shape(chosen), allowzero=1),
            places=place_among(numbers),
            slack=graph.GatherElements(own_slack, group, axis=1),
            cutoff=cutoff,
        )


def stored(graph: GraphBuilder, name: str) -> Value:
    """Return one of the tensors that `quantize` made."""
    return graph.external(f"screen.{name}")


def last(graph: GraphBuilder, values: Value) -> Value:
    """Return the last column, as `[rows, 1]`."""
    return graph.Gather(values, [-1], axis=1)
