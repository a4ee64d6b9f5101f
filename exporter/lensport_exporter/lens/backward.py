"""Layers with cheap backward passes, for a batch whose rows all hold the same prompt.

Each computes its forward pass and its derivative once, from row 0, and uses them for every cotangent.
"""

import platform
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lensport_exporter.model.anatomy import Anatomy
from lensport_exporter.model.layers import ACTIVATIONS, Linear, Norm

Pullback = Callable[[Tensor], Tensor]


def shared_forwards(anatomy: Anatomy) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    rules: dict[nn.Module, Callable[[Tensor], tuple[Tensor, Pullback]]] = {}
    rules |= {module: partial(_linear, layer) for module, layer in anatomy.linears.items()}
    rules |= {module: partial(_activation, name) for module, name in anatomy.activations.items()}
    # PyTorch's own LayerNorm already has a one-pass backward kernel.
    rules |= {module: partial(_rms_norm, norm) for module, norm in anatomy.norms.items() if not norm.centered}
    return {module: partial(_Shared.apply, rule) for module, rule in rules.items()}


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rule: Callable[[Tensor], tuple[Tensor, Pullback]], x: Tensor) -> Tensor:
        # A few families flatten the batch into the tokens, and then no axis is known to repeat.
        output, ctx.pullback = rule(x[:1] if x.ndim > 2 else x)
        return output.expand(len(x), *output.shape[1:]).contiguous()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        return None, ctx.pullback(gradients[0])


def _linear(layer: Linear, x: Tensor) -> tuple[Tensor, Pullback]:
    def pullback(gradient: Tensor) -> Tensor:
        if gradient.ndim == 3 and gradient.stride(1) == 0:
            # The last block's last product gets the same cotangent at every position.
            return (gradient[:, :1] @ layer.weight).expand(-1, gradient.shape[1], -1)
        if gradient.is_cpu and gradient.dtype == torch.float32 and onednn_is_faster():
            product: Tensor = torch.ops.mkldnn._linear_pointwise(gradient, layer.weight.T, None, "none", [], "")
            return product
        return gradient @ layer.weight

    return functional.linear(x, layer.weight, layer.bias), pullback


def _activation(name: str, x: Tensor) -> tuple[Tensor, Pullback]:
    with torch.enable_grad():
        leaf = x.detach().requires_grad_()
        output = ACTIVATIONS[name](leaf)
        (slope,) = torch.autograd.grad(output.sum(), leaf)
    return output.detach(), lambda gradient: gradient * slope


def _rms_norm(norm: Norm, x: Tensor) -> tuple[Tensor, Pullback]:
    exact = x.float()
    inverse = torch.rsqrt(exact.square().mean(-1, keepdim=True) + norm.eps)
    diagonal = (norm.gain * inverse).to(x.dtype)
    radial = (exact * inverse).to(x.dtype)

    def pullback(gradient: Tensor) -> Tensor:
        scaled = gradient * diagonal
        return scaled.addcmul_(torch.linalg.vecdot(scaled, radial)[..., None], radial, value=-1 / x.shape[-1])

    return norm(exact).to(x.dtype), pullback


@cache
def onednn_is_faster() -> bool:
    """MKL holds back on AMD processors. Decided by vendor, not by timing, so that a fit repeats exactly."""
    listing = Path("/proc/cpuinfo")
    processor = listing.read_text() if listing.exists() else platform.processor()
    return "AuthenticAMD" in processor and torch.backends.mkldnn.is_available()
