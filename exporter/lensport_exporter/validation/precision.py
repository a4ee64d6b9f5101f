"""Run a float32 model as if in float64 or in a float16 bundle, without a second copy of its weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from lensport_exporter import overrides
from lensport_exporter.layers.linear import Linear
from lensport_exporter.model.structure import ModelStructure


class Float64(TorchFunctionMode):
    """Widens each operation's operands as it runs, and overrules the model's own casts to float32."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.__name__ == "__get__":
            return func(*args, **kwargs)
        if func is not functional.embedding:
            args, kwargs = tree_map(_widen, (args, kwargs))
        result = (Tensor.double if func is Tensor.float else func)(*args, **kwargs)
        return _widen(result) if isinstance(result, Tensor) else result


def _widen(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype == torch.float32:
        return value.double()
    return torch.float64 if value is torch.float32 else value


@contextmanager
def float16(structure: ModelStructure) -> Iterator[list[float]]:
    """Half precision exactly where `decoder.onnx` has it. Collects the largest size of each half tensor."""
    peaks: list[float] = []

    def watched(x: Tensor) -> Tensor:
        peaks.append(float(x.abs().max().nan_to_num(torch.inf, torch.inf)))
        return x

    def linear(layer: Linear, x: Tensor) -> Tensor:
        product = watched(functional.linear(watched(x).half(), watched(layer.weight).half())).float()
        return product if layer.bias is None else product + layer.bias

    def attend(index: int, *operands: Tensor) -> Tensor:
        return watched(structure.attention[index](*(watched(x).half() for x in operands))).float()

    tables = [module for module in structure.model.modules() if isinstance(module, nn.Embedding)]
    with (
        overrides.forwards({module: partial(linear, layer) for module, layer in structure.linears.items()}),
        overrides.hooks(tables, lambda _module, _args, output: output.half().float()),
        structure.attending(attend),
    ):
        yield peaks
