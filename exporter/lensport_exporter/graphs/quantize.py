"""Make the int8 copy of the unembedding that `screen.onnx` reads, and measure the size of its rounding errors.

Rounding the raw weights would be too coarse, since a few dimensions of both weights and residuals are far larger than
the rest. So both are first moved to another basis, which leaves their product unchanged. It scales each direction so
that tokens and rows are equally large in it, and then rotates at random, which spreads every outlier over all the
dimensions. Tokens of similar size are then grouped, and each group shares one scale.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lensport.bundle.layout import SCREEN_GROUP
from lensport_exporter.graphs.head import StoredHead
from lensport_exporter.layers.widening import as_held

# The screen allows for this many standard deviations of error, which is exceeded about once in a billion.
SIGMAS = 6.0
# Processors without VNNI add pairs of byte products in 16 bits, which larger weights would overflow.
_WEIGHT_PEAK = 63
_ROWS_AT_ONCE = 8192
# The sample of rows is trusted to show this many of their strongest directions.
_STRONG_DIRECTIONS = 16


@dataclass(frozen=True, slots=True)
class _Basis:
    """A change of basis for tokens and for rows that keeps their product.

    For a token's weights w and a row x, `((w - mean) @ inward) . (x @ outward)` equals `(w - mean) . x`. A head's bias
    counts as one more column of w, against a 1 in x.
    """

    mean: Tensor
    inward: Tensor
    outward: Tensor
    covariance: Tensor  # of the tokens, in this basis


def _token_rows(head: StoredHead, ids: Tensor) -> Tensor:
    """Return these tokens' weights as the bundle stores them, with the bias as a last column if there is one."""
    rows = as_held(head.head.weight)[ids].to(getattr(torch, head.dtype)).float()
    return rows if head.head.bias is None else torch.cat([rows, head.head.bias[ids, None]], 1)


def _balance(head: StoredHead, ids: Tensor, residuals: Tensor) -> _Basis:
    """Find the basis in which tokens and rows have the same second moments, which makes the rounding errors least.

    The tokens are whitened first. If the rows then have the energy e in some direction, tokens are stretched there by
    `e ** 0.25` and rows are shrunk by the same, so both end with `sqrt(e)`.
    """
    parts = ids.split(_ROWS_AT_ONCE)
    sums = [_token_rows(head, part).sum(0, dtype=torch.float64) for part in parts]
    mean = (torch.stack(sums).sum(0) / len(ids)).float()
    covariance = torch.zeros(len(mean), len(mean), dtype=torch.float64)
    for part in parts:
        centered = _token_rows(head, part) - mean
        covariance += centered.T @ centered / len(ids)
    variances, axes = torch.linalg.eigh(covariance)
    spreads = variances.clamp(min=float(variances.mean()) * 1e-4 + 1e-30).sqrt()
    rows = head.head.norm(residuals).double()
    rows = torch.nn.functional.pad(rows, (0, len(mean) - rows.shape[1]), value=1) @ axes * spreads
    energies, turn = torch.linalg.eigh(rows.T @ rows / len(rows))
    # A small sample misses most directions, so each gets at least the average of the weaker ones.
    floor = max(float(energies[:-_STRONG_DIRECTIONS].sum()) / len(mean), 1e-6 * float(energies[-1]), 1e-30)
    weights = (energies.clamp(min=0) + floor) ** 0.25
    noise = torch.from_numpy(np.random.default_rng(0).standard_normal(covariance.shape))
    rotation = torch.linalg.qr(noise).Q
    inward = (axes / spreads @ turn) * weights
    outward = (axes * spreads @ turn) / weights
    inward = inward @ rotation
    outward = outward @ rotation
    return _Basis(mean, inward.float(), outward.float(), (inward.T @ covariance @ inward).float())


def quantize(head: StoredHead, residuals: Tensor) -> dict[str, NDArray[Any]]:
    """Return the tensors of `screen.safetensors`. `residuals` `[rows, width]` are a sample that tunes the basis."""
    real = torch.from_numpy(np.flatnonzero(head.real))
    basis = _balance(head, real, residuals)

    def transformed(ids: Tensor) -> Tensor:
        return ((_token_rows(head, ids) - basis.mean) @ basis.inward) * (ids >= 0)[:, None]

    peaks = torch.cat([transformed(part).abs().amax(1) for part in real.split(_ROWS_AT_ONCE)])
    ordered = real[peaks.argsort(stable=True)]
    words = torch.from_numpy(head.words)
    # Words and other tokens never share a group. An id of -1 fills the last group of each.
    kinds = [ordered[words[ordered]], ordered[~words[ordered]]]
    ids = torch.cat([torch.cat([kind, torch.full((-len(kind) % SCREEN_GROUP,), -1)]) for kind in kinds])
    weight = []
    scales = []
    norms = []
    for part in ids.split(_ROWS_AT_ONCE):
        groups = transformed(part).unflatten(0, (-1, SCREEN_GROUP))
        scales.append(groups.abs().amax((1, 2)).clamp(min=1e-15) / _WEIGHT_PEAK)
        norms.append(groups.norm(dim=2).amax(1))
        weight.append((groups / scales[-1][:, None, None]).round().to(torch.int8).flatten(0, 1))
    width = head.head.weight.shape[1]
    groups = ids.reshape(-1, SCREEN_GROUP)
    tensors = {
        "weight": torch.cat(weight).T,
        "ids": groups.int(),
        "non_words": ~words[groups[:, 0]],
        "token_scales": torch.cat(scales).repeat_interleave(SCREEN_GROUP),
        "fillers": torch.where(ids < 0, -torch.inf, 0.0),
        "covariance": basis.covariance,
        # Rounding to a step s adds a variance of s^2 / 12 to each term, in the weights and in the row.
        "variances": torch.stack([torch.cat(scales), torch.cat(norms)]).square() * SIGMAS**2 / 12,
        "inward": basis.inward[:width],
        "inward.offset": -basis.mean[:width] @ basis.inward[:width],
        "mix": basis.outward[:width],
        "mix.offset": basis.outward[width:].sum(0),
        "mean": basis.mean[:width, None],
        "mean.offset": basis.mean[width:].sum(0, keepdim=True),
    }
    return {f"screen.{name}": tensor.numpy() for name, tensor in tensors.items()}
