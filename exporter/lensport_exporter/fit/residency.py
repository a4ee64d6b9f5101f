"""Widen weights to float32 once when they will be used many times, instead of in every operation."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from lensport_exporter.layers.widening import as_held


@contextmanager
def resident(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Replace a module's tensors with plain ones on the device, inside the `with` block. Tied weights stay tied."""
    copies: dict[Tensor, Tensor] = {}
    with ExitStack() as stack:
        for part in module.modules():
            for name, tensor in (*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)):
                if tensor not in copies:
                    copy = as_held(tensor).to(device).to(tensor.dtype)
                    copies[tensor] = nn.Parameter(copy, False) if isinstance(tensor, nn.Parameter) else copy
                stack.callback(setattr, part, name, tensor)
                setattr(part, name, copies[tensor])
        yield
