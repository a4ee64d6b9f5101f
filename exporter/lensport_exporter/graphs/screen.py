"""`screen.onnx`: find each row's likely top tokens in int8, score only those in float32, and say if that is safe.

The unembedding is centered, rescaled and randomly rotated before rounding. Rounding errors are then
near-Gaussian, with a size that the graph computes for each row. Tokens are ranked by an upper bound, the int8
score plus six standard deviations of that error, and a row is trusted only if its k-th exact logit beats the
bound of every token that was left out. Sample rows only tune the rescaling: unlike ones cost time, never exactness.
"""

from pathlib import Path

import numpy as np
from onnx import TensorProto
from torch import Tensor

from lensport import layout
from lensport_exporter.graphs.draft import BOOL, FLOAT, INT64, Draft
from lensport_exporter.graphs.head import StoredHead
from lensport_exporter.graphs.quantize import quantize
from lensport_exporter.tensorfile import write_tensors

_SMALLEST_VOCABULARY = 2048


def write_screen(folder: Path, head: StoredHead, residuals: Tensor) -> None:
    """`residuals` `[rows, width]` are a sample. A vocabulary so small that dense is as quick gets no screen."""
    if head.real.sum() < _SMALLEST_VOCABULARY:
        return
    with (folder / layout.SCREEN_WEIGHTS).open("wb") as file:
        write_tensors(file, quantize(head, residuals))
    draft = Draft("screen")
    normed = head.normed_rows(draft)
    k, count = draft.input("top_k", INT64, [1]), draft.input("candidates", INT64, [1])
    ids, cutoff = _candidates(draft, normed, count, draft.input("words_only", BOOL, ["rows"]))
    # In order of id, so that ties go to the lower one as they do in the dense readout.
    ids, _ = draft.node("TopK", ids, count, outputs=2, largest=0)
    exact = draft.Squeeze(draft.MatMul(head.weight(draft, ids), draft.Unsqueeze(normed, [2])), [2])
    if bias := head.bias(draft):
        exact = draft.Add(exact, draft.Gather(bias, ids))
    values, places = draft.node("TopK", head.finish(draft, exact), k, outputs=2)
    mean_logit = draft.Gemm(normed, _stored(draft, "mean"), _stored(draft, "mean.offset"))
    clear = draft.Greater(_last(draft, values), head.finish(draft, draft.Add(cutoff, mean_logit)))
    trusted = draft.Squeeze(draft.And(clear, draft.Greater(cutoff, -np.inf)), [1])
    draft.output("top_ids", draft.GatherElements(ids, places, axis=1), INT64, ["rows", "k"])
    draft.output("top_logits", values, FLOAT, ["rows", "k"])
    draft.output("trusted", trusted, BOOL, ["rows"])
    draft.save(folder / layout.SCREEN)


def _candidates(draft: Draft, normed: str, count: str, words_only: str) -> tuple[str, str]:
    """Ids `[rows, count]`, and `[rows, 1]` a bound on how far any other token's logit is above the mean.

    A group of tokens shares one scale, so the best groups can be found before anything leaves int32.
    """
    mixed = draft.Gemm(normed, _stored(draft, "mix"), _stored(draft, "mix.offset"))
    step = draft.Div(draft.Max(draft.ReduceMax(draft.Abs(mixed), [1]), 1e-30), 127.0)
    zero = np.array(128, np.uint8)
    rounded = draft.QuantizeLinear(draft.Div(mixed, step), 1.0, zero)
    scores = draft.Reshape(draft.MatMulInteger(rounded, _stored(draft, "weight"), zero), [0, -1, layout.SCREEN_GROUP])
    sizes = draft.Concat(draft.ReduceSumSquare(mixed, [1]), draft.Mul(step, step), axis=1)
    slack = draft.Sqrt(draft.MatMul(sizes, _stored(draft, "variances")))
    slack = draft.Where(draft.And(draft.Unsqueeze(words_only, [1]), _stored(draft, "non_words")), -np.inf, slack)
    unit = draft.Mul(step, _stored(draft, "scales"))

    def bound(integers: str, unit: str, slack: str) -> str:
        return draft.Add(draft.Mul(draft.Cast(integers, to=FLOAT), unit), slack)

    group_bounds, groups = draft.node(
        "TopK", bound(draft.ReduceMax(scores, [2], keepdims=0), unit, slack), count, outputs=2
    )
    chosen = draft.GatherND(scores, draft.Unsqueeze(groups, [2]), batch_dims=1)
    per_group = (draft.Unsqueeze(draft.GatherElements(x, groups, axis=1), [2]) for x in (unit, slack))
    ids = draft.Flatten(draft.Gather(_stored(draft, "ids"), groups))
    bounds = draft.Where(draft.Less(ids, np.array(0, np.int32)), -np.inf, draft.Flatten(bound(chosen, *per_group)))
    token_bounds, places = draft.node("TopK", bounds, count, outputs=2)
    weakest = _last(draft, token_bounds)
    cutoff = draft.Where(draft.Greater(weakest, -np.inf), draft.Max(weakest, _last(draft, group_bounds)), weakest)
    return draft.Cast(draft.GatherElements(ids, places, axis=1), to=TensorProto.INT64), cutoff


def _stored(draft: Draft, name: str) -> str:
    return draft.external(layout.SCREEN_WEIGHTS, f"screen.{name}")


def _last(draft: Draft, values: str) -> str:
    return draft.Gather(values, [-1], axis=1)
