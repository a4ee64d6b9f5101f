"""`readout.onnx`: any rows in; top tokens, pinned ranks and normalizers out. All in float32."""

from pathlib import Path

import numpy as np

from lensport.bundle import layout
from lensport_exporter.builder import BOOL, FLOAT, INT64, GraphBuilder
from lensport_exporter.graphs.head import StoredHead


def write_readout(folder: Path, head: StoredHead) -> None:
    graph = GraphBuilder("readout")
    normed, bias = head.normed_rows(graph), head.bias(graph)
    logits = head.finish(graph, graph.Gemm(normed, head.weight(graph), *([bias] if bias else []), transB=1))
    if not head.real.all():
        logits = graph.Where(head.real, logits, -np.inf)
    _top(graph, logits, head)
    _pins(graph, logits, len(head.real))
    _normalizers(graph, logits, int(head.real.argmax()))
    sampled = graph.Gather(logits, graph.input("sample_rows", INT64, ["samples"]))
    graph.output("sample_logits", sampled, FLOAT, ["samples", len(head.real)])
    graph.save(folder / layout.READOUT)


def _top(graph: GraphBuilder, logits: str, head: StoredHead) -> None:
    k = graph.input("top_k", INT64, [1])
    words_only, any_words_only = (
        graph.input("words_only", BOOL, ["rows"]),
        graph.input("any_words_only", BOOL, []),
    )
    filtered, plain = graph.subgraph("words"), graph.subgraph("all")
    hidden = filtered.And(filtered.Unsqueeze(words_only, [1]), ~head.words)
    # Each branch has its own TopK, since a branch that only passed the logits on would copy them.
    for branch, source in ((filtered, filtered.Where(hidden, -np.inf, logits)), (plain, logits)):
        values, ids = branch.node("TopK", source, k, outputs=2)
        branch.output(None, ids, INT64, ["rows", "k"])
        branch.output(None, values, FLOAT, ["rows", "k"])
    ids, values = graph.node("If", any_words_only, outputs=2, then_branch=filtered.proto, else_branch=plain.proto)
    graph.output("top_ids", ids, INT64, ["rows", "k"])
    graph.output("top_logits", values, FLOAT, ["rows", "k"])


def _pins(graph: GraphBuilder, logits: str, vocabulary: int) -> None:
    """One pin a round, so memory does not grow with their number."""
    pinned = graph.input("pinned_ids", INT64, ["pins", "rows"])
    body = graph.subgraph("pin")
    number, going = body.input(None, INT64, []), body.input(None, BOOL, [])
    ids = body.Unsqueeze(body.Gather(pinned, number), [1])
    own = body.GatherElements(logits, ids, axis=1)
    lower_id = body.Less(body.Range(0.0, float(vocabulary), 1.0), body.Cast(ids, to=FLOAT))
    ahead = body.Or(body.Greater(logits, own), body.And(body.Equal(logits, own), lower_id))
    # Counted in float32, which is exact below 2**24, and by a product, which needs no cuDNN.
    count = body.MatMul(body.Cast(ahead, to=FLOAT), body.Expand(1.0, [vocabulary]))
    body.output(None, going, BOOL, [])
    body.output(None, body.Squeeze(own, [1]), FLOAT, ["rows"])
    body.output(None, body.Add(body.Cast(count, to=INT64), 1), INT64, ["rows"])
    values, ranks = graph.node("Loop", graph.Squeeze(graph.Shape(pinned, end=1)), "", outputs=2, body=body.proto)
    graph.output("pinned_logits", values, FLOAT, ["pins", None])
    graph.output("pinned_ranks", ranks, INT64, ["pins", None])


def _normalizers(graph: GraphBuilder, logits: str, real_id: int) -> None:
    """`logsumexp` of each row, by way of LogSoftmax, which needs no cuDNN either."""
    wanted, unwanted = graph.subgraph("normalize"), graph.subgraph("skip")
    logit, logprob = (wanted.Gather(source, real_id, axis=1) for source in (logits, wanted.LogSoftmax(logits)))
    wanted.output(None, wanted.Sub(logit, logprob), FLOAT, [None])
    unwanted.output(None, unwanted.Reshape(unwanted.Slice(logits, [0, 0], [0, 1]), [-1]), FLOAT, [None])
    chosen = graph.If(graph.input("normalize", BOOL, []), then_branch=wanted.proto, else_branch=unwanted.proto)
    graph.output("log_normalizers", chosen, FLOAT, ["normalized_rows"])
