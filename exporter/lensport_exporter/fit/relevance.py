"""The backward rules of the R-lens (Blank and Bhatia).

The R-lens is fitted like the Jacobian lens, but with some factors treated as constants in the backward pass. Forward
values never change. With `sg` for "stop the gradient", the rules are:

    a norm on the residual path     gain * x * sg(1 / rms(x))
    an activation z * phi(z)        z * sg(phi(z))
    a gated product p               p / 2 + sg(p) / 2

Routing weights and a shared expert's gate are constants, and a shared expert's gradient counts four times. Attention
and recurrent layers keep their true gradients. The rules cost no more than the true gradients do.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lensport.errors import LensportError
from lensport_exporter import overrides
from lensport_exporter.fit.feedforward import FeedForward
from lensport_exporter.layers.experts import Experts, SwiGlu, by_position
from lensport_exporter.layers.geglu import GeGlu
from lensport_exporter.model.structure import ModelStructure

_SHARED_EXPERT_WEIGHT = 4


class Relevance:
    """The R-lens's rules for one model. It knows which of the model's modules each rule applies to."""

    def __init__(self, structure: ModelStructure) -> None:
        self._structure = structure
        # Norms inside attention are not on the residual path, and are never a block's own children.
        self.on_residual_path = {child for block in structure.blocks for child in block.children()}
        routed = [block for block in structure.blocks if any(m in structure.experts for m in block.modules())]
        self._beside_experts = {module for block in routed for module in block.modules()}
        for module in self.on_residual_path - set(structure.norms):
            if "Norm" in type(module).__name__:
                raise no_rule(module)

    def feed_forward(self, module: nn.Module, layer: FeedForward, mixed: Tensor, inputs: list[Tensor]) -> FeedForward:
        """Return a feed-forward layer with the rules' slopes in place of the true ones.

        `mixed` is the product `z * phi(z)` or `g * phi(g) * u` of the n `inputs`. Under the rules, its slope for each
        input is `mixed / (n * input)`. Where the input is 0, the limit of that is the true slope over n.
        """
        weight = (_SHARED_EXPERT_WEIGHT if module in self._beside_experts else 1) / len(inputs)
        slopes = [weight * torch.where(z == 0, true, mixed / z) for z, true in zip(inputs, layer.slopes, strict=True)]
        return replace(layer, slopes=slopes)

    @contextmanager
    def other_layers(self) -> Iterator[None]:
        """Apply the rules to experts, to shared experts' gates, and to activations outside any feed-forward module."""
        structure = self._structure
        gates = [module for module, layer in structure.linears.items() if layer.routes and len(layer.weight) == 1]
        with (
            overrides.forwards({module: _routed(layer) for module, layer in structure.experts.items()}),
            overrides.hooks(gates, lambda _module, _args, output: output.detach()),
            overrides.hooks(self.on_residual_path & set(structure.activations), _constant_factor),
        ):
            yield


def no_rule(module: nn.Module) -> LensportError:
    """Build the error for a module that the R-lens can't handle."""
    return LensportError(f"the R-lens has no rule for this model's {type(module).__name__}; use --method jacobian")


def _routed(layer: Experts) -> Callable[..., Tensor]:
    """Return a forward function for experts that follows the rules, with the routing weights as constants."""
    assert isinstance(layer.activation, SwiGlu | GeGlu)
    experts = replace(layer, activation=layer.activation.with_relevance)
    return by_position(lambda x, chosen, weights: experts(x, chosen, weights.detach()))


def _constant_factor(_module: nn.Module, args: Any, output: Tensor) -> Tensor:
    """Rewrite an activation as its input times a constant. At 0, that factor is a half for both SiLU and GELU."""
    z: Tensor = args[0]
    return z * torch.where(z == 0, 0.5, output / z).detach()
