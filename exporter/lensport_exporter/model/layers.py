"""Recognise linear maps, norms and activations by what they compute, whatever a family calls them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


@dataclass(frozen=True, slots=True, eq=False)
class Linear:
    weight: Tensor  # [out, in]
    bias: Tensor | None


@dataclass(frozen=True, slots=True, eq=False)
class Norm:
    """`gain * x / sqrt(mean(x^2) + eps) + bias` over the last axis, after removing the mean if `centered`."""

    gain: Tensor
    bias: Tensor | None
    eps: float
    centered: bool

    def __call__(self, x: Tensor) -> Tensor:
        x = x - x.mean(-1, keepdim=True) if self.centered else x
        scaled = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.gain.to(x)
        return scaled if self.bias is None else scaled + self.bias.to(x)


def as_linear(module: nn.Module) -> Linear | None:
    """A subclass with a forward of its own may compute anything, so it doesn't count."""
    forward = type(module).forward
    if isinstance(module, nn.Linear) and forward is nn.Linear.forward:
        return Linear(module.weight, module.bias)
    if forward is Conv1D.forward:
        return Linear(module.get_parameter("weight").T, module.get_parameter("bias"))
    return None


def as_norm(module: nn.Module, example: Tensor) -> Norm | None:
    """The norm that this module computes on inputs like `example`, if it is one."""
    width = example.shape[-1]
    if width % 2 or any(weight.shape != (width,) for weight in module.parameters()):
        return None
    if module(example).shape != example.shape:
        return None

    def at(row: Tensor) -> Tensor:
        output: Tensor = module(row.to(example).expand_as(example).contiguous())
        return output.reshape(-1, width)[0].float()

    # With zero mean and a size that dwarfs any epsilon, these come out as plus or minus the gain.
    signs = torch.tensor([1.0, -1.0], device=example.device).repeat(width // 2)
    bias = at(0 * signs)
    gain = (at(2.0**20 * signs) - bias) * signs
    # A stored weight is exact, where the measured one was rounded against the bias.
    gain = next((w.float() for w in module.parameters() if _agree(w.float(), gain, example.dtype)), gain)
    noise = torch.randn(example.shape, generator=torch.Generator().manual_seed(0)).add(0.5).to(example)
    probes = [noise * size for size in (1e-6, 1e-3, 1.0, 100.0)]
    for eps in [value for value in vars(module).values() if isinstance(value, float)] + [1e-5, 1e-6]:
        for centered in (False, True):
            norm = Norm(gain, bias if bias.any() else None, eps, centered)
            if all(_agree(norm(x.float()), module(x).float(), example.dtype) for x in probes):
                return norm
    return None


def as_activation(module: nn.Module, example: Tensor) -> str | None:
    """The key in `ACTIVATIONS` of the function that this module computes, if any."""
    if any(True for _ in module.parameters()):
        return None
    ramp = torch.cat([torch.linspace(-6, 6, 121), torch.tensor([-1e3, -30.0, 30.0, 1e3])]).to(example.device)
    try:
        output = module(ramp.clone())
    except Exception:  # It wants some other shape, so it is not elementwise.
        return None
    for name, function in ACTIVATIONS.items():
        if output.shape == ramp.shape and torch.allclose(output, function(ramp), rtol=1e-6, atol=2e-6):
            return name
    return None


def _agree(ours: Tensor, theirs: Tensor, dtype: torch.dtype) -> bool:
    allowed = (1e-5 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps) * theirs.abs().max()
    return bool((ours - theirs).abs().max() <= allowed)
