"""Write CUDA's readout graphs for a 16-bit bundle. They have no control flow, so each can be a CUDA graph.

A 16-bit product only chooses candidates, whose logits are then computed again in float32. The weights are stored in 16
bits, so the product has only two errors:

- Its result z is rounded, by at most half a unit in its last place.
- The row x is rounded, by a known d. The error `d . w` is a sum of independent terms, so its variance is at most
  `sum((d * peak)^2)`, where `peak` is each column's largest weight.

A row is *doubtful* unless its k-th logit beats the weakest candidate's z by a whole unit plus six of those standard
deviations. The runtime reads doubtful rows again with the precise graph, which costs three products in place of one.
"""

from pathlib import Path

import numpy as np
import torch

from lensport.bundle import layout
from lensport_exporter.builder import BOOL, DOUBLE, FLOAT, INT64, GraphBuilder, Value
from lensport_exporter.graphs.head import StoredHead
from lensport_exporter.layers.widening import as_held

_ROWS_AT_ONCE = 1024
# An error of six standard deviations has a chance of about one in a billion.
_SIGMAS = 6.0
# The sampler scores this many tokens again in float32.
_SAMPLE_CANDIDATES = 16


def write_half_readout(folder: Path, head: StoredHead) -> None:
    if head.dtype != "float32":
        head = head.padded()
        _screen(head).save(folder / layout.HALF_SCREEN)
        _precise(head).save(folder / layout.HALF_PRECISE)
        _sampler(head).save(folder / layout.SAMPLER)


def _screen(head: StoredHead) -> GraphBuilder:
    """Build the graph of one product, which also says which rows are doubtful."""
    graph = GraphBuilder("half_screen")
    normed = head.normed(graph, *head.row_inputs(graph))
    product = graph.Gemm(graph.converted(normed, head.dtype), head.stored(graph), transB=1)
    scores = _scores(graph, head, graph.converted(product, "float32"))
    weakest, kth = _top(graph, head, normed, scores)
    clear = graph.Greater(kth, _upper_bound(graph, head, normed, weakest))
    graph.output("doubtful", graph.Not(graph.Squeeze(clear, [1])), BOOL, ["rows"])
    return graph


def _precise(head: StoredHead) -> GraphBuilder:
    """Build the graph of three products, whose relative error is about the square of one product's.

    Write the row as `x = r + e`, where r is x rounded to 16 bits. The three products are:

        z = round(W r)
        a = round(W r - z)    what z lost to rounding, since Gemm subtracts in float32 before it rounds
        b = round(W e + a)    that, and what the row lost

    Then `z + b`, added in float32, is very nearly `W x`.
    """
    graph = GraphBuilder("half_precise")
    normed = head.normed(graph, *head.row_inputs(graph))
    weight = head.stored(graph)
    rounded = graph.converted(normed, head.dtype)
    rest = graph.converted(graph.Sub(normed, graph.converted(rounded, "float32")), head.dtype)
    product = graph.Gemm(rounded, weight, transB=1)
    lost = graph.Gemm(rest, weight, graph.Gemm(rounded, weight, product, transB=1, beta=-1.0), transB=1)
    scores = _scores(graph, head, graph.Add(graph.converted(product, "float32"), graph.converted(lost, "float32")))
    _top(graph, head, normed, scores)
    pinned = graph.input("pinned_ids", INT64, ["rows", "pins"])
    graph.output("pinned_logits", head.finish(graph, head.rescored(graph, normed, pinned)), FLOAT, ["rows", "pins"])
    own = graph.Unsqueeze(graph.GatherElements(scores, pinned, axis=1), [2])
    ranks = head.ranks(graph, graph.Unsqueeze(scores, [1]), own, graph.Unsqueeze(pinned, [2]))
    graph.output("pinned_ranks", ranks, INT64, ["rows", "pins"])
    graph.output("log_normalizers", head.log_normalizers(graph, scores), FLOAT, ["rows"])
    return graph


def _sampler(head: StoredHead) -> GraphBuilder:
    """Build the graph that finds the best of `a * logits + b * Gumbel noise`, for each sample's `weights` a and b."""
    graph = GraphBuilder("sampler")
    vocabulary = len(head.real)
    vectors, rows = head.row_inputs(graph)
    chosen = graph.input("sample_rows", INT64, ["samples"])
    normed = head.normed(graph, vectors, graph.Gather(rows, chosen))
    scores = graph.Gather(graph.input("scores", FLOAT, ["rows", vocabulary]), chosen)
    weights = graph.input("weights", FLOAT, ["samples", 2])
    scale = graph.Gather(weights, [0], axis=1)
    noise = graph.Mul(graph.Gather(weights, [1], axis=1), _gumbel(graph, head))

    def perturbed(scores: Value, noise: Value) -> Value:
        return graph.Add(graph.Mul(head.finish(graph, scores), scale), noise)

    count = min(_SAMPLE_CANDIDATES, int(head.real.sum()))
    values, ids = graph.node("TopK", perturbed(scores, noise), [count], outputs=2)
    exact = perturbed(head.rescored(graph, normed, ids), graph.GatherElements(noise, ids, axis=1))
    best, place = graph.node("TopK", exact, [1], outputs=2)
    # Noise can lift any token, so the bound takes the candidates' largest error. A soft cap only shrinks one.
    rough = graph.GatherElements(scores, ids, axis=1)
    slack, _ = graph.node("TopK", graph.Sub(_upper_bound(graph, head, normed, rough), rough), [1], outputs=2)
    bound = graph.Add(graph.Gather(values, [-1], axis=1), graph.Mul(slack, graph.Mul(scale, head.head.scale)))
    graph.output("sampled_ids", graph.Squeeze(graph.GatherElements(ids, place, axis=1), [1]), INT64, ["samples"])
    graph.output("sampled_doubtful", graph.Not(graph.Squeeze(graph.Greater(best, bound), [1])), BOOL, ["samples"])
    return graph


def _gumbel(graph: GraphBuilder, head: StoredHead) -> Value:
    """Make Gumbel noise `[samples, vocabulary]`. It uses float64, since the winning noise comes from numbers near 1."""
    table = graph.input("uniform", DOUBLE, ["table"])
    offsets = graph.input("offsets", INT64, ["samples", 2])
    ids = graph.Cast(head.token_ids(graph), to=INT64)
    total = graph.Add(*(graph.Gather(table, graph.Add(graph.Gather(offsets, [i], axis=1), ids)) for i in (0, 1)))
    uniform = graph.Sub(total, graph.Floor(total))
    return graph.Cast(graph.Neg(graph.Log(graph.Neg(graph.Log(uniform)))), to=FLOAT)


def _scores(graph: GraphBuilder, head: StoredHead, product: Value) -> Value:
    bias = head.bias(graph)
    scores = head.masked(graph, graph.Add(product, bias) if bias else product)
    graph.output("scores", scores, FLOAT, ["rows", len(head.real)])
    return scores


def _top(graph: GraphBuilder, head: StoredHead, normed: Value, scores: Value) -> tuple[Value, Value]:
    """Output the top tokens. Returns the weakest candidate's rough score and the k-th exact one, each `[rows, 1]`."""
    k, count = graph.input("top_k", INT64, [1]), graph.input("candidates", INT64, [1])
    allowed = head.filtered(graph, scores, graph.input("words_only", BOOL, ["rows"]))
    rough, ids = graph.node("TopK", allowed, count, outputs=2)
    # The candidates are sorted by id, so that ties go to the lower one.
    ids, order = graph.node("TopK", ids, count, outputs=2, largest=0)
    hidden = graph.Equal(graph.GatherElements(rough, order, axis=1), -np.inf)
    values, places = graph.node("TopK", graph.Where(hidden, -np.inf, head.rescored(graph, normed, ids)), k, outputs=2)
    graph.output("top_ids", graph.GatherElements(ids, places, axis=1), INT64, ["rows", "k"])
    graph.output("top_logits", head.finish(graph, values), FLOAT, ["rows", "k"])
    return graph.Gather(rough, [-1], axis=1), graph.Gather(values, [-1], axis=1)


def _upper_bound(graph: GraphBuilder, head: StoredHead, normed: Value, rough: Value) -> Value:
    """Bound the exact score of any token whose rough score is at most `rough`."""
    peaks = torch.stack([rows.abs().amax(0) for rows in as_held(head.head.weight).split(_ROWS_AT_ONCE)]).amax(0)
    variances = (peaks.float() * _SIGMAS).square()[:, None].numpy()
    rounding = graph.Sub(normed, graph.converted(graph.converted(normed, head.dtype), "float32"))
    from_row = graph.Sqrt(graph.MatMul(graph.Mul(rounding, rounding), variances))
    # The bias is added after the product is rounded.
    largest_bias = 0.0 if head.head.bias is None else float(head.head.bias.abs().max())
    from_result = graph.Mul(graph.Add(graph.Abs(rough), largest_bias), torch.finfo(getattr(torch, head.dtype)).eps)
    return graph.Add(rough, graph.Add(from_row, from_result))
