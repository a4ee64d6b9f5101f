"""Find a model's *head*, the way from its last block's output to its logits, by measuring what the model computes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from lensport_exporter import overrides
from lensport_exporter.errors import UnsupportedModel
from lensport_exporter.layers.linear import as_linear
from lensport_exporter.layers.norm import Norm
from lensport_exporter.layers.widening import as_held

_ROWS_AT_ONCE = 8192


@dataclass(frozen=True, slots=True, eq=False)
class Head:
    """The final norm and the unembedding.

    The logits are `z = scale * (weight @ norm(h) + bias)`, or `softcap * tanh(z / softcap)` if there is a soft cap.
    """

    norm: Norm
    weight: Tensor  # [vocabulary, width]
    bias: Tensor | None
    scale: float
    softcap: float | None

    def __call__(self, residual: Tensor, stored_as: torch.dtype = torch.float32) -> Tensor:
        """Compute the logits in the residual's precision, with the weight first rounded to `stored_as`."""
        normed = self.norm(residual)
        parts = as_held(self.weight).split(_ROWS_AT_ONCE)
        logits = torch.cat([normed @ rows.to(stored_as).to(normed).T for rows in parts], -1)
        return _finish(logits if self.bias is None else logits + self.bias.to(logits), self.scale, self.softcap)


def read_head(model: Any, last_block: nn.Module, norms: Iterable[Norm], run: Callable[[], Tensor], rows: int) -> Head:
    """Find the head, and check that it reproduces the model's logits, which `run` returns.

    `norms` are the candidates for the final norm. The head keeps only the first `rows` tokens.
    """
    module = model.get_output_embeddings()
    linear = as_linear(module) if module is not None else None
    if linear is None:
        raise UnsupportedModel("its head is not one linear map")
    seen: dict[nn.Module, Tensor] = {}

    def record(source: nn.Module, args: Any, output: Any) -> None:
        seen[source] = args[0] if source is module else overrides.residual_of(output)

    with overrides.hooks([last_block, module], record):
        logits = run().float()[..., :rows]
    residual = seen[last_block].to(logits)
    head_input = seen[module].to(logits)
    scale, softcap = _read_finish(module, run)
    bias = None if linear.bias is None else linear.bias[:rows]
    allowed = 1e-4 if linear.weight.dtype == torch.float32 else 5e-2
    for norm in norms:
        if norm.gain.shape == residual.shape[-1:] == head_input.shape[-1:]:
            head = Head(_rescaled(norm, residual, head_input), linear.weight[:rows], bias, scale, softcap)
            if (head(residual) - logits).abs().max() <= allowed * logits.abs().max():
                return head
    raise UnsupportedModel("its logits are not a norm and one linear map of its last block's output")


def _rescaled(norm: Norm, residual: Tensor, head_input: Tensor) -> Norm:
    """Fold into the norm the constant that some families multiply by between the norm and the unembedding."""
    normed = norm(residual).double()
    factor = float((normed * head_input).sum() / normed.square().sum())
    if abs(factor - 1) < 1e-5:
        return norm
    return replace(norm, gain=norm.gain * factor, bias=None if norm.bias is None else norm.bias * factor)


def _read_finish(module: nn.Module, run: Callable[[], Tensor]) -> tuple[float, float | None]:
    """Feed known values in place of the head's output, and see what scale and cap the model applies."""
    # The tiny value shows the scale, the huge one shows the cap, and the others check both.
    probe = torch.tensor([2.0**-20, 2.0**40, -300.0, -20.0, -1.0, 3.0, 40.0, 500.0])

    def substitute(_module: nn.Module, _args: Any, output: Tensor) -> Tensor:
        output[..., : len(probe)] = probe.to(output)
        return output

    with overrides.hooks([module], substitute):
        result = run()[0, 0, : len(probe)].cpu()
    scale = float(result[0] / probe[0])
    softcap = float(result[1]) if result[1] < scale * probe[1] / 2 else None
    allowed = 1e-5 if result.dtype == torch.float32 else 5e-2
    if scale <= 0 or not torch.allclose(_finish(probe, scale, softcap), result.float(), rtol=allowed):
        raise UnsupportedModel("it changes its logits by more than a scale and a soft cap")
    return scale, softcap


def _finish(logits: Tensor, scale: float, softcap: float | None) -> Tensor:
    scaled = logits if scale == 1 else logits * scale
    return scaled if softcap is None else torch.tanh(scaled / softcap) * softcap
