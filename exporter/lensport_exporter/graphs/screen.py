"""`screen.onnx`: find each row's likely top tokens in int8, score only those in float32, and say if that is safe.

The unembedding is centered, whitened and randomly rotated before rounding. Rounding errors are then
near-Gaussian with a size that the graph can compute for each row, and no calibration text is needed.
Tokens are ranked by an upper bound, the int8 score plus `_SIGMAS` of that error. A row is trusted only if
its k-th exact logit beats the bound of every token that was left out.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from onnx import TensorProto
from torch import Tensor

from lensport import layout
from lensport_exporter.graphs.draft import BOOL, FLOAT, INT64, Draft
from lensport_exporter.graphs.head import StoredHead
from lensport_exporter.tensorfile import write_tensors

_SMALLEST_VOCABULARY = 2048
_GROUP = 32
_SIGMAS = 6.0
# Processors without VNNI add pairs of byte products in 16 bits, which larger weights would overflow.
_WEIGHT_PEAK = 63
_ROWS_AT_ONCE = 8192


def write_screen(folder: Path, head: StoredHead) -> None:
    """Writes nothing for a vocabulary so small that the dense readout is as quick."""
    if head.real.sum() < _SMALLEST_VOCABULARY:
        return
    with (folder / layout.SCREEN_WEIGHTS).open("wb") as file:
        write_tensors(file, _quantize(head))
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
    scores = draft.Reshape(draft.MatMulInteger(rounded, _stored(draft, "weight"), zero), [0, -1, _GROUP])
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


@dataclass(frozen=True, slots=True)
class _Whitening:
    """`(w - mean) @ inward` for a token, dotted with `x @ outward` for a row, is `(w - mean) . x`.

    A head's bias counts as one more column of `w`, against a 1 in `x`.
    """

    mean: Tensor
    inward: Tensor
    outward: Tensor


def _token_rows(head: StoredHead, ids: Tensor) -> Tensor:
    """As the bundle stores them, with the bias appended if there is one."""
    rows = head.head.weight[ids].to(getattr(torch, head.dtype)).float()
    return rows if head.head.bias is None else torch.cat([rows, head.head.bias[ids, None]], 1)


def _whiten(head: StoredHead, ids: Tensor) -> _Whitening:
    parts = ids.split(_ROWS_AT_ONCE)
    mean = (torch.stack([_token_rows(head, part).double().sum(0) for part in parts]).sum(0) / len(ids)).float()
    covariance = torch.zeros(len(mean), len(mean), dtype=torch.float64)
    for part in parts:
        centered = _token_rows(head, part) - mean
        covariance += centered.T @ centered / len(ids)
    variances, axes = torch.linalg.eigh(covariance)
    spreads = variances.clamp(min=float(variances.mean()) * 1e-4 + 1e-30).sqrt()
    noise = torch.from_numpy(np.random.default_rng(0).standard_normal(covariance.shape))
    rotation = torch.linalg.qr(noise).Q
    return _Whitening(mean, (axes / spreads @ rotation).float(), (axes * spreads @ rotation).float())


def _quantize(head: StoredHead) -> dict[str, NDArray[Any]]:
    real = torch.from_numpy(np.flatnonzero(head.real))
    whitening = _whiten(head, real)

    def whitened(ids: Tensor) -> Tensor:
        return ((_token_rows(head, ids) - whitening.mean) @ whitening.inward) * (ids >= 0)[:, None]

    peaks = torch.cat([whitened(part).abs().amax(1) for part in real.split(_ROWS_AT_ONCE)])
    ordered, words = real[peaks.argsort(stable=True)], torch.from_numpy(head.words)
    # Words and other tokens never share a group. An id of -1 fills the last group of each.
    kinds = [ordered[words[ordered]], ordered[~words[ordered]]]
    ids = torch.cat([torch.cat([kind, torch.full((-len(kind) % _GROUP,), -1)]) for kind in kinds])
    weight, scales, norms = [], [], []
    for part in ids.split(_ROWS_AT_ONCE):
        groups = whitened(part).unflatten(0, (-1, _GROUP))
        scales.append(groups.abs().amax((1, 2)).clamp(min=1e-15) / _WEIGHT_PEAK)
        norms.append(groups.norm(dim=2).amax(1))
        weight.append((groups / scales[-1][:, None, None]).round().to(torch.int8).flatten(0, 1))
    width, groups = head.head.weight.shape[1], ids.reshape(-1, _GROUP)
    tensors = {
        "weight": torch.cat(weight).T,
        "ids": groups.int(),
        "non_words": ~words[groups[:, 0]],
        "scales": torch.cat(scales),
        # Rounding to a step s adds a variance of s^2 / 12 to each term, in the weights and in the row.
        "variances": torch.stack([torch.cat(scales), torch.cat(norms)]).square() * _SIGMAS**2 / 12,
        "mix": whitening.outward[:width],
        "mix.offset": whitening.outward[width:].sum(0),
        "mean": whitening.mean[:width, None],
        "mean.offset": whitening.mean[width:].sum(0, keepdim=True),
    }
    return {f"screen.{name}": tensor.numpy() for name, tensor in tensors.items()}
