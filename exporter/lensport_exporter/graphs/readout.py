"""`readout.onnx`: any rows in; top tokens, pinned ranks and normalizers out. All in float32."""

from pathlib import Path

import numpy as np

from lensport import layout
from lensport_exporter.graphs.draft import BOOL, FLOAT, INT64, Draft
from lensport_exporter.graphs.head import StoredHead


def write_readout(folder: Path, head: StoredHead) -> None:
    draft = Draft("readout")
    normed, bias = head.normed_rows(draft), head.bias(draft)
    logits = head.finish(draft, draft.Gemm(normed, head.weight(draft), *([bias] if bias else []), transB=1))
    if not head.real.all():
        logits = draft.Where(head.real, logits, -np.inf)
    _top(draft, logits, head)
    _pins(draft, logits, len(head.real))
    _normalizers(draft, logits, int(head.real.argmax()))
    sampled = draft.Gather(logits, draft.input("sample_rows", INT64, ["samples"]))
    draft.output("sample_logits", sampled, FLOAT, ["samples", len(head.real)])
    draft.save(folder / layout.READOUT)


def _top(draft: Draft, logits: str, head: StoredHead) -> None:
    k = draft.input("top_k", INT64, [1])
    words_only, any_words_only = (
        draft.input("words_only", BOOL, ["rows"]),
        draft.input("any_words_only", BOOL, []),
    )
    filtered, plain = draft.subgraph("words"), draft.subgraph("all")
    hidden = filtered.And(filtered.Unsqueeze(words_only, [1]), ~head.words)
    # Each branch has its own TopK, since a branch that only passed the logits on would copy them.
    for branch, source in ((filtered, filtered.Where(hidden, -np.inf, logits)), (plain, logits)):
        values, ids = branch.node("TopK", source, k, outputs=2)
        branch.output(None, ids, INT64, ["rows", "k"])
        branch.output(None, values, FLOAT, ["rows", "k"])
    ids, values = draft.node("If", any_words_only, outputs=2, then_branch=filtered.graph, else_branch=plain.graph)
    draft.output("top_ids", ids, INT64, ["rows", "k"])
    draft.output("top_logits", values, FLOAT, ["rows", "k"])


def _pins(draft: Draft, logits: str, vocabulary: int) -> None:
    """One pin a round, so memory does not grow with their number."""
    pinned = draft.input("pinned_ids", INT64, ["pins", "rows"])
    body = draft.subgraph("pin")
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
    values, ranks = draft.node("Loop", draft.Squeeze(draft.Shape(pinned, end=1)), "", outputs=2, body=body.graph)
    draft.output("pinned_logits", values, FLOAT, ["pins", None])
    draft.output("pinned_ranks", ranks, INT64, ["pins", None])


def _normalizers(draft: Draft, logits: str, real_id: int) -> None:
    """`logsumexp` of each row, by way of LogSoftmax, which needs no cuDNN either."""
    wanted, unwanted = draft.subgraph("normalize"), draft.subgraph("skip")
    logit, logprob = (wanted.Gather(source, real_id, axis=1) for source in (logits, wanted.LogSoftmax(logits)))
    wanted.output(None, wanted.Sub(logit, logprob), FLOAT, [None])
    unwanted.output(None, unwanted.Reshape(unwanted.Slice(logits, [0, 0], [0, 1]), [-1]), FLOAT, [None])
    chosen = draft.If(draft.input("normalize", BOOL, []), then_branch=wanted.graph, else_branch=unwanted.graph)
    draft.output("log_normalizers", chosen, FLOAT, ["normalized_rows"])
