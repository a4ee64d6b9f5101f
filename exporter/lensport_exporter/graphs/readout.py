"""Write `readout.onnx`, which turns any rows into top tokens, pinned ranks and normalizers, all in float32.

`scores.onnx` is the same graph for the CPU, where NumPy counts ranks faster. It outputs all the scores in place of the
ranks.
"""

from pathlib import Path

import numpy as np

from lensport.bundle import layout
from lensport_exporter.builder import BOOL, FLOAT, INT64, GraphBuilder, Value
from lensport_exporter.graphs.head import StoredHead


def write_readouts(folder: Path, head: StoredHead) -> None:
    for name, pins in ((layout.READOUT, _ranked_pins), (layout.SCORES, _unranked_pins)):
        graph = GraphBuilder("readout")
        normed = head.normed(graph, *head.row_inputs(graph))
        bias = head.bias(graph)
        scores = head.masked(graph, graph.Gemm(normed, head.weight(graph), *([bias] if bias else []), transB=1))
        _top(graph, scores, head)
        pins(graph, scores, graph.input("pinned_ids", INT64, ["pins", "rows"]), head)
        _normalizers(graph, scores, head)
        sampled = graph.Gather(scores, graph.input("sample_rows", INT64, ["samples"]))
        graph.output("sample_logits", head.finish(graph, sampled), FLOAT, ["samples", len(head.real)])
        graph.save(folder / name)


def _top(graph: GraphBuilder, scores: Value, head: StoredHead) -> None:
    k = graph.input("top_k", INT64, [1])
    words_only = graph.input("words_only", BOOL, ["rows"])
    any_words_only = graph.input("any_words_only", BOOL, [])
    filtered, plain = graph.subgraph("words"), graph.subgraph("all")
    # Each branch has its own TopK, since a branch that only passed the scores on would copy them.
    for branch, source in ((filtered, head.filtered(filtered, scores, words_only)), (plain, scores)):
        values, ids = branch.node("TopK", source, k, outputs=2)
        branch.output(None, ids, INT64, ["rows", "k"])
        branch.output(None, values, FLOAT, ["rows", "k"])
    ids, values = graph.node("If", any_words_only, outputs=2, then_branch=filtered.body, else_branch=plain.body)
    graph.output("top_ids", ids, INT64, ["rows", "k"])
    graph.output("top_logits", head.finish(graph, values), FLOAT, ["rows", "k"])


def _ranked_pins(graph: GraphBuilder, scores: Value, pinned: Value, head: StoredHead) -> None:
    """Output the pins' logits and ranks. A loop takes one pin at a time, so memory does not grow with their number."""
    body = graph.subgraph("pin")
    number, going = body.input(None, INT64, []), body.input(None, BOOL, [])
    ids = body.Unsqueeze(body.Gather(pinned, number), [1])
    own = body.GatherElements(scores, ids, axis=1)
    body.output(None, going, BOOL, [])
    body.output(None, body.Squeeze(head.finish(body, own), [1]), FLOAT, ["rows"])
    body.output(None, head.ranks(body, scores, own, ids), INT64, ["rows"])
    values, ranks = graph.node(
        "Loop", graph.Squeeze(graph.Shape(pinned, end=1)), np.array(True), outputs=2, body=body.body
    )
    graph.output("pinned_logits", values, FLOAT, ["pins", None])
    graph.output("pinned_ranks", ranks, INT64, ["pins", None])


def _unranked_pins(graph: GraphBuilder, scores: Value, pinned: Value, head: StoredHead) -> None:
    """Output the pins' logits, and all the scores for the runtime to rank them."""
    own = graph.Transpose(graph.GatherElements(scores, graph.Transpose(pinned), axis=1))
    graph.output("pinned_logits", head.finish(graph, own), FLOAT, ["pins", "rows"])
    graph.output("scores", scores, FLOAT, ["rows", len(head.real)])


def _normalizers(graph: GraphBuilder, scores: Value, head: StoredHead) -> None:
    """Output each row's log-sum-exp if `normalize` is set, and otherwise an empty tensor."""
    wanted, unwanted = graph.subgraph("normalize"), graph.subgraph("skip")
    wanted.output(None, head.log_normalizers(wanted, scores), FLOAT, [None])
    unwanted.output(None, unwanted.Reshape(unwanted.Slice(scores, [0, 0], [0, 1]), np.array([-1])), FLOAT, [None])
    chosen = graph.If(graph.input("normalize", BOOL, []), then_branch=wanted.body, else_branch=unwanted.body)
    graph.output("log_normalizers", chosen, FLOAT, ["normalized_rows"])
