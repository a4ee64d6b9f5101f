"""A branch of a sublayer: a norm, linear layers, a core, and one linear layer back to the residual.

Tensors here have one row for each position of each prompt. Positions that do not count have a weight of zero.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lensport_exporter.fit.meanfield.tape import AttentionCall, LinearCall, NormCall, RecurrentCall


@dataclass(frozen=True, slots=True)
class CoreSum:
    """A core's Jacobian `K[t, s]`, summed over the target positions t with their weights.

    It is kept in the two forms that `Intake` needs. `product` is the sum over the sources s of `K W_in`. `stretch[s]`
    is K times the `Intake.stretch` at s. Both include the sources' weights.
    """

    product: Tensor  # [core's outputs, width]
    stretch: Tensor  # [positions, core's outputs]


@dataclass(frozen=True, slots=True)
class Intake:
    """The way from the residual into a branch's first linear layers, through a norm if there is one.

    A norm moves by `scale * gain * (dx - unit * (unit . dx) / width)`, after centring `dx` if it centres. The scale is
    one number for each position, so it joins the `weights`. The second term says that stretching the residual changes
    nothing, and costs one product over the positions.
    """

    norm: NormCall | None
    weights: Tensor  # [positions]

    def stretch(self, output: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Return `weight @ (gain * unit)` at each position, which is a linear layer's output without any biases."""
        if self.norm is not None and self.norm.layer.bias is not None:
            shift = weight @ self.norm.layer.bias
            bias = shift if bias is None else bias + shift
        rows = output.detach().flatten(0, -2)
        return rows if bias is None else rows - bias

    def stretch_of(self, call: LinearCall) -> Tensor:
        return self.stretch(call.output, call.layer.weight, call.layer.bias)

    def to_residual(self, core: CoreSum, positions: Tensor | slice = slice(None)) -> Tensor:
        """Return the Jacobian of the core's outputs with respect to the residual. It overwrites `core.product`."""
        rows = core.product
        if self.norm is None:
            return rows
        rows *= self.norm.layer.gain
        if self.norm.layer.centered:
            rows -= rows.mean(-1, keepdim=True)
        if self.norm.scale.requires_grad:
            rows.addmm_(core.stretch.T, self.norm.unit.flatten(0, -2)[positions], alpha=-1 / rows.shape[1])
        return rows


@dataclass(frozen=True, slots=True)
class Branch:
    """One branch of a sublayer. Its core leads from the outputs of the `entries` to the input of the `exit`."""

    intake: Intake
    entries: list[LinearCall]
    norms: list[NormCall]  # inside the core
    mixers: list[AttentionCall | RecurrentCall]
    exit: LinearCall
    target_weights: Tensor  # [positions]

    @property
    def core_inputs(self) -> list[Tensor]:
        return [entry.output for entry in self.entries]

    @property
    def core_width(self) -> int:
        return self.exit.input.shape[-1]

    def empty_sum(self, outputs: int) -> CoreSum:
        width = self.entries[0].layer.weight.shape[1]
        positions = len(self.target_weights)
        return CoreSum(self.target_weights.new_zeros(outputs, width), self.target_weights.new_zeros(positions, outputs))


class JacobianSum:
    """A sum of a sublayer's Jacobians. A branch's part is kept as two factors, so that they are multiplied once."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.dense = torch.zeros(width, width, device=device)
        self._factors: dict[object, tuple[Tensor, Tensor, Tensor]] = {}

    def add(self, key: object, gain: Tensor, left: Tensor, right: Tensor) -> None:
        """Add `diag(gain) @ left @ right`. Terms with one `key` differ only in `right`."""
        if key in self._factors:
            self._factors[key][2].add_(right)
        else:
            self._factors[key] = gain, left, right

    def pull_back(self, row: Tensor) -> Tensor:
        """Multiply a row by the sum, without forming the matrix."""
        return sum(((row * gain) @ left @ right for gain, left, right in self._factors.values()), row @ self.dense)

    def matrix(self) -> Tensor:
        return sum((gain[:, None] * (left @ right) for gain, left, right in self._factors.values()), self.dense)
