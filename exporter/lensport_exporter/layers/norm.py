"""Layer norms and RMS norms, recognised by what they compute, whatever a family calls them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lensport_exporter.builder import GraphBuilder, Value


@dataclass(frozen=True, slots=True, eq=False)
class Norm:
    """The norm `gain * x / sqrt(mean(x^2) + eps) + bias` over the last axis. If `centered`, x first loses its mean."""

    gain: Tensor
    bias: Tensor | None
    eps: float
    centered: bool

    def __call__(self, x: Tensor) -> Tensor:
        x = x - x.mean(-1, keepdim=True) if self.centered else x
        scaled = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.gain.to(x)
        return scaled if self.bias is None else scaled + self.bias.to(x)


def as_norm(module: nn.Module, example: Tensor) -> Norm | None:
    """Return the norm that this module computes on inputs like `example`, or None if it is no norm.

    The bias and gain are measured from its outputs, since families store them in different ways, such as `1 + weight`.
    Then each candidate epsilon is tried, with and without centering, on inputs of very different sizes.
    """
    width = example.shape[-1]
    if width % 2 or any(weight.shape != (width,) for weight in module.parameters()):
        return None
    example = example.to(next(module.parameters(), example).device)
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


def norm_node(graph: GraphBuilder, x: Value, norm: Norm) -> Value:
    gain = norm.gain.numpy()
    bias = [] if norm.bias is None else [norm.bias.numpy()]
    if norm.centered:
        return graph.LayerNormalization(x, gain, *bias, epsilon=norm.eps)
    normed = graph.RMSNormalization(x, gain, epsilon=norm.eps)
    return graph.Add(normed, *bias) if bias else normed


def scale_nodes(graph: GraphBuilder, x: Value, norm: Norm) -> Value:
    """What an RMS norm multiplies each element of `x` by."""
    mean_square = graph.ReduceMean(graph.Mul(x, x), [-1])
    return graph.Div(norm.gain.numpy(), graph.Sqrt(graph.Add(mean_square, norm.eps)))


def norm_pullback(norm: Norm, x: Tensor, *, constant_scale: bool = False) -> Callable[[Tensor], Tensor]:
    """Return the function that maps a gradient of the norm's output at `x` to a gradient of its input.

    With `r = 1 / rms(x)` and `n = r x`, a gradient g becomes `s - n (s . n) / width`, where `s = r * gain * g`. With
    `constant_scale`, which is the R-lens's rule, r counts as a constant and the second term is left out.
    """
    exact = x.float() - x.float().mean(-1, keepdim=True) if norm.centered else x.float()
    inverse = torch.rsqrt(exact.square().mean(-1, keepdim=True) + norm.eps)
    diagonal = (norm.gain * inverse).to(x.dtype)
    radial = (exact * inverse).to(x.dtype)

    def pullback(gradient: Tensor) -> Tensor:
        scaled = gradient * diagonal
        if not constant_scale:
            scaled.addcmul_(torch.linalg.vecdot(scaled, radial)[..., None], radial, value=-1 / x.shape[-1])
        return scaled.sub_(scaled.mean(-1, keepdim=True)) if norm.centered else scaled

    return pullback


def _agree(ours: Tensor, theirs: Tensor, dtype: torch.dtype) -> bool:
    allowed = (1e-5 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps) * theirs.abs().max()
    return bool((ours - theirs).abs().max() <= allowed)
