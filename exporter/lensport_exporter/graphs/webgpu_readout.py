"""Write WebGPU's readout, and the graph that resizes its caches. Both use only operators that run on the device."""

from pathlib import Path

import numpy as np

from lensport.bundle import layout
from lensport_exporter.builder import BOOL, FLOAT, INT64, GraphBuilder, Value
from lensport_exporter.graphs.head import StoredHead
from lensport_exporter.layers.norm import norm_node


def write_webgpu_readout(folder: Path, head: StoredHead) -> None:
    if head.dtype == "float16":
        _readout(head).save(folder / layout.WEBGPU_READOUT)
        _resize().save(folder / layout.WEBGPU_RESIZE)


def _readout(head: StoredHead) -> GraphBuilder:
    """Build `readout.onnx` without its branches and its loop, which the CPU would have to drive."""
    graph = GraphBuilder("webgpu_readout")
    normed = norm_node(graph, graph.input("states", FLOAT, ["rows", head.head.weight.shape[1]]), head.head.norm)
    bias = head.bias(graph)
    scores = head.masked(graph, graph.Gemm(normed, head.weight(graph), *([bias] if bias else []), transB=1))
    allowed = head.filtered(graph, scores, graph.input("words_only", BOOL, ["rows"]))
    values, ids = graph.node("TopK", allowed, graph.input("top_k", INT64, [1]), outputs=2)
    graph.output("top_ids", ids, INT64, ["rows", "k"])
    graph.output("top_logits", head.finish(graph, values), FLOAT, ["rows", "k"])
    pinned = graph.input("pinned_ids", INT64, ["rows", "pins"])
    own = graph.GatherElements(scores, pinned, axis=1)
    graph.output("pinned_logits", head.finish(graph, own), FLOAT, ["rows", "pins"])
    graph.output("pinned_ranks", _ranks(graph, head, scores, own, pinned), INT64, ["rows", "pins"])
    logits = head.finish(graph, scores)
    best = graph.ReduceMax(logits, [1])
    normalizers = graph.Add(best, graph.Log(graph.ReduceSum(graph.Exp(graph.Sub(logits, best)), [1])))
    graph.output("log_normalizers", graph.Squeeze(normalizers, [1]), FLOAT, ["rows"])
    sampled = graph.Gather(logits, graph.input("sample_rows", INT64, ["samples"]))
    graph.output("sample_logits", sampled, FLOAT, ["samples", len(head.real)])
    return graph


def _ranks(graph: GraphBuilder, head: StoredHead, scores: Value, own: Value, pinned: Value) -> Value:
    """Rank the pins, with ties going to the lower id. WebGPU has no `Or`, and float32 counts exactly up to 2**24."""
    scores, own = graph.Unsqueeze(scores, [1]), graph.Unsqueeze(own, [2])
    token_ids = np.arange(len(head.real), dtype=np.float32)
    lower_id = graph.Less(token_ids, graph.Unsqueeze(graph.Cast(pinned, to=FLOAT), [2]))
    ahead = graph.Where(
        graph.And(graph.Equal(scores, own), lower_id), 1.0, graph.Cast(graph.Greater(scores, own), to=FLOAT)
    )
    return graph.Cast(graph.Add(graph.ReduceSum(ahead, [2], keepdims=0), 1.0), to=INT64)


def _resize() -> GraphBuilder:
    """Build the graph that keeps `length` tokens of keys or values and adds zeros. WebGPU leaves `Pad` to the CPU."""
    graph = GraphBuilder("webgpu_resize")
    state = graph.input("state", FLOAT, [1, "heads", "capacity", "width"])
    kept = graph.Slice(state, [0], graph.input("length", INT64, [1]), [2])
    zeros = graph.Expand(0.0, graph.input("zeros_shape", INT64, [4]))
    graph.output("resized", graph.Concat(kept, zeros, axis=2), FLOAT, [1, "heads", "new_capacity", "width"])
    return graph
