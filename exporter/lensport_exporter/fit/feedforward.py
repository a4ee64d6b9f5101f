"""A feed-forward layer `down(f(up_1 x, up_2 x, ...))`, for any elementwise `f`, as a linear map at each position."""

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
    """At position s its Jacobian is `down @ sum of diag(slopes[k][s]) @ ups[k]`."""

    down: Tensor  # [width, hidden]
    ups: list[Tensor]  # each [hidden, width]
    slopes: list[Tensor]  # each [positions, hidden]
    jacobians: Tensor | None = None  # [positions, width, width]

    def pullback(self, gradient: Tensor) -> Tensor:
        """`[rows, ..., positions, width]` to the same shape."""
        rows = gradient.reshape(len(gradient), -1, gradient.shape[-1])
        if self.jacobians is not None:
            return torch.bmm(rows.transpose(0, 1), self.jacobians).transpose(0, 1).reshape(gradient.shape)
        hidden = rows @ self.down
        first, *others = ((hidden * slope) @ up for up, slope in zip(self.ups, self.slopes, strict=True))
        return sum(others, first).reshape(gradient.shape)

    def pays_to_collapse(self, rows: int) -> bool:
        """Forming the Jacobians costs as much as one product of `width` rows, and then spares two or three a row."""
        width, hidden = self.down.shape
        return width * (hidden + rows) < 0.9 * rows * hidden * (1 + len(self.ups))

    @contextmanager
    def collapsed(self, room: Tensor) -> Iterator[None]:
        """Meanwhile, pull back through the Jacobians themselves, which are kept in `room`."""
        ups, down = [up.clone(memory_format=torch.contiguous_format) for up in self.ups], self.down.clone()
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
    """Modules of one input that hold several linear layers, and no experts. `linearize` has the last word."""
    return [
        module
        for block in structure.blocks
        for module in block.modules()
        if not any(child in structure.experts for child in module.children())
        and sum(child in structure.linears for child in module.children()) > 1
        and len(inspect.signature(module.forward).parameters) == 1
    ]


def linearize(x: Tensor, output: object, calls: list[tuple[Linear, Tensor, Tensor]]) -> FeedForward | None:
    """`calls` are its linear layers in order, each with its input and output. None unless autograd agrees."""
    if len(calls) < 2 or not isinstance(output, Tensor) or output.shape != x.shape:
        return None
    *ups, (down, mixed, _) = calls
    width, hidden = down.weight.shape
    if any(layer.weight.shape[1] != width or len(layer.weight) % hidden for layer, _, _ in ups):
        return None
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
