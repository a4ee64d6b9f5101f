"""Treat a feed-forward layer as a linear map at each position.

The layer is `down(f(up_1 x, up_2 x, ...))`, for any elementwise f. Its Jacobian at a position is therefore

    down @ sum over k of diag(slope_k) @ up_k

where `slope_k` is the derivative of f in its argument k. Pulling one row back through those factors costs
`width * hidden` multiplications for each matrix. *Collapsing* the layer multiplies the factors out, at a cost of
`width * width * hidden` for each position, after which a row costs only `width * width`.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lensport_exporter.layers.linear import Linear
from lensport_exporter.model.structure import ModelStructure


@dataclass(slots=True)
class FeedForward:
    """A feed-forward layer, linearized at each position of one prompt. `jacobians` are set while it is collapsed."""

    down: Tensor  # [width, hidden]
    ups: list[Tensor]  # each [hidden, width]
    slopes: list[Tensor]  # each [positions, hidden]
    jacobians: Tensor | None = None  # [positions, width, width]

    def pullback(self, gradient: Tensor) -> Tensor:
        """Map gradients of the output to gradients of the input. Both are `[rows, ..., positions, width]`."""
        rows = gradient.reshape(len(gradient), -1, gradient.shape[-1])
        if self.jacobians is not None:
            return torch.bmm(rows.transpose(0, 1), self.jacobians).transpose(0, 1).reshape(gradient.shape)
        hidden = rows @ self.down
        first, *others = ((hidden * slope) @ up for up, slope in zip(self.ups, self.slopes, strict=True))
        return sum(others, first).reshape(gradient.shape)

    def pays_to_collapse(self, rows: int) -> bool:
        """Say whether collapsing would save at least a tenth of the work of pulling back this many rows."""
        width, hidden = self.down.shape
        return width * (hidden + rows) < 0.9 * rows * hidden * (1 + len(self.ups))

    @contextmanager
    def collapsed(self, room: Tensor) -> Iterator[None]:
        """Compute the Jacobians into `room`, `[positions, width, width]`, and use them inside the `with` block."""
        ups = [up.clone(memory_format=torch.contiguous_format) for up in self.ups]
        down = self.down.clone()
        scaled = torch.empty_like(ups[0])
        for position, jacobian in enumerate(room):
            torch.mul(ups[0], self.slopes[0][position, :, None], out=scaled)
            for up, slope in zip(ups[1:], self.slopes[1:], strict=True):
                scaled.addcmul_(up, slope[position, :, None])
            torch.mm(down, scaled, out=jacobian)
        self.jacobians = room
        try:
            yield
        finally:
            self.jacobians = None


def find_feed_forwards(structure: ModelStructure) -> list[nn.Module]:
    """List the modules that may be feed-forward layers: those with one input, several linear layers and no experts.

    `linearize` later confirms or rejects each of them.
    """
    return [
        module
        for block in structure.blocks
        for module in block.modules()
        if not any(child in structure.experts for child in module.children())
        and sum(child in structure.linears for child in module.children()) > 1
        and len(inspect.signature(module.forward).parameters) == 1
    ]


def linearize(x: Tensor, output: object, calls: list[tuple[Linear, Tensor, Tensor]]) -> FeedForward | None:
    """Linearize a module that has just turned `x` into `output`, or return None if it is no feed-forward layer.

    `calls` are its linear layers in the order in which they ran, each with its input and output. The result is accepted
    only if it pulls a random gradient back as autograd does.
    """
    if len(calls) < 2 or not isinstance(output, Tensor) or output.shape != x.shape:
        return None
    *ups, (down, mixed, _) = calls
    width, hidden = down.weight.shape
    if any(layer.weight.shape[1] != width or len(layer.weight) % hidden for layer, _, _ in ups):
        return None
    # Since f is elementwise, the gradient of the sum of its outputs holds each element's own slope.
    slopes = torch.autograd.grad(mixed.sum(), [out for _, _, out in ups], retain_graph=True, materialize_grads=True)
    layer = FeedForward(
        down.weight,
        [part for up, _, _ in ups for part in up.weight.split(hidden)],
        [part for slope in slopes for part in slope.flatten(0, -2).split(hidden, 1)],
    )
    probe = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(output)
    (expected,) = torch.autograd.grad(output, x, probe, retain_graph=True)
    allowed = 1e-4 if x.dtype == torch.float32 else 3e-2
    return layer if (layer.pullback(probe[None])[0] - expected).norm() <= allowed * expected.norm() else None
