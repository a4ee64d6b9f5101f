"""`screen.onnx`: find each row's likely top tokens in int8, score only those in float32, and say if that is safe.

The unembedding is centered, rescaled and randomly rotated before rounding. Rounding errors are then
near-Gaussian, with a size that the graph computes for each row. Tokens are ranked by an upper bound, the int8
score plus six standard deviations of that error, and a row is trusted only if its k-th exact logit beats the
bound of every token that was left out. Sample rows only tune the rescaling: unlike ones cost time, never exactness.
"""

from pathlib import Path

import numpy as np
from torch import Tensor

from lensport.bundle import layout
from lensport.bundle.tensors import write_tensors
from lensport_exporter.builder import BOOL, FLOAT, INT64, GraphBuilder, Value
from lensport_exporter.graphs.head import StoredHead
from lensport_exporter.graphs.quantize import quantize

_SMALLEST_VOCABULARY = 2048


def write_screen(folder: Path, head: StoredHead, residuals: Tensor) -> None:
    """`residuals` `[rows, width]` are a sample. A vocabulary so small that dense is as quick gets no screen."""
    if head.real.sum() < _SMALLEST_VOCABULARY:
        return
    with (folder / layout.SCREEN_WEIGHTS).open("wb") as file:
        write_tensors(file, quantize(head, residuals))
    graph = GraphBuilder("screen")
    normed = head.normed(graph, *head.row_inputs(graph))
    k, count = graph.input("top_k", INT64, [1]), graph.input("candidates", INT64, [1])
    ids, cutoff = _candidates(graph, normed, count, graph.input("words_only", BOOL, ["rows"]))
    # In order of id, so that ties go to the lower one as they do in the dense readout.
    ids, _ = graph.node("TopK", ids, count, outputs=2, largest=0)
    values, places = graph.node("TopK", head.rescored(graph, normed, ids), k, outputs=2)
    mean_logit = graph.Gemm(normed, _stored(graph, "mean"), _stored(graph, "mean.offset"))
    clear = graph.Greater(_last(graph, values), graph.Add(cutoff, mean_logit))
    trusted = graph.Squeeze(graph.And(clear, graph.Greater(cutoff, -np.inf)), [1])
    graph.output("top_ids", graph.GatherElements(ids, places, axis=1), INT64, ["rows", "k"])
    graph.output("top_logits", head.finish(graph, values), FLOAT, ["rows", "k"])
    graph.output("trusted", trusted, BOOL, ["rows"])
    graph.save(folder / layout.SCREEN)


def _candidates(graph: GraphBuilder, normed: Value, count: Value, words_only: Value) -> tuple[Value, Value]:
    """Ids `[rows, count]`, and `[rows, 1]` a bound on how far any other token's logit is above the mean.

    A group of tokens shares one scale, so the best groups can be found before anything leaves int32.
    """
    mixed = graph.Gemm(normed, _stored(graph, "mix"), _stored(graph, "mix.offset"))
    step = graph.Div(graph.Max(graph.ReduceMax(graph.Abs(mixed), [1]), 1e-30), 127.0)
    zero = np.array(128, np.uint8)
    rounded = graph.QuantizeLinear(graph.Div(mixed, step), 1.0, zero)
    scores = graph.Reshape(graph.MatMulInteger(rounded, _stored(graph, "weight"), zero), [0, -1, layout.SCREEN_GROUP])
    sizes = graph.Concat(graph.ReduceSumSquare(mixed, [1]), graph.Mul(step, step), axis=1)
    slack = graph.Sqrt(graph.MatMul(sizes, _stored(graph, "variances")))
    slack = graph.Where(graph.And(graph.Unsqueeze(words_only, [1]), _stored(graph, "non_words")), -np.inf, slack)
    unit = graph.Mul(step, _stored(graph, "scales"))

    def bound(integers: Value, unit: Value, slack: Value) -> Value:
        return graph.Add(graph.Mul(graph.Cast(integers, to=FLOAT), unit), slack)

    group_bounds, groups = graph.node(
        "TopK", bound(graph.ReduceMax(scores, [2], keepdims=0), unit, slack), count, outputs=2
    )
    chosen = graph.GatherND(scores, graph.Unsqueeze(groups, [2]), batch_dims=1)
    per_group = (graph.Unsqueeze(graph.GatherElements(x, groups, axis=1), [2]) for x in (unit, slack))
    ids = graph.Flatten(graph.Gather(_stored(graph, "ids"), groups))
    bounds = graph.Where(graph.Less(ids, np.array(0, np.int32)), -np.inf, graph.Flatten(bound(chosen, *per_group)))
    token_bounds, places = graph.node("TopK", bounds, count, outputs=2)
    weakest = _last(graph, token_bounds)
    cutoff = graph.Where(graph.Greater(weakest, -np.inf), graph.Max(weakest, _last(graph, group_bounds)), weakest)
    return graph.Cast(graph.GatherElements(ids, places, axis=1), to=INT64), cutoff


def _stored(graph: GraphBuilder, name: str) -> Value:
    return graph.external(f"screen.{name}")


def _last(graph: GraphBuilder, values: Value) -> Value:
    return graph.Gather(values, [-1], axis=1)
