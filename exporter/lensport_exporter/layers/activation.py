"""Elementwise activations, recognised by their values so that each is traced as one operator."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


def as_activation(module: nn.Module, example: Tensor) -> str | None:
    """Return the key in `ACTIVATIONS` of the function that this module computes, or None."""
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
