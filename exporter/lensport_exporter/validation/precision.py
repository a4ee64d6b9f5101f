"""Run a float32 model as if in float64 or in a 16-bit bundle, without a second copy of its weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from lensport_exporter import overrides
from lensport_exporter.layers.linear import Linear
from lensport_exporter.model.structure import ModelStructure
from lensport_schemas.recipe import Precision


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


def rounded_to(dtype: Precision, x: Tensor) -> Tensor:
    return x.to(getattr(torch, dtype)).float()


class _RoundedLookups(TorchFunctionMode):
    def __init__(self, dtype: Precision) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return rounded_to(self._dtype, result) if func is functional.embedding else result


@contextmanager
def as_stored(structure: ModelStructure, dtype: Precision, *, activations: bool) -> Iterator[list[float]]:
    """Round the weights to `dtype`, as a CPU sees them, and with `activations` also all that a GPU holds in 16 bits.

    Collects the largest size of each rounded tensor.
    """
    peaks: list[float] = []

    def narrowed(x: Tensor, wanted: bool = activations) -> Tensor:
        if not wanted:
            return x
        peaks.append(float(x.abs().max().nan_to_num(torch.inf, torch.inf)))
        return rounded_to(dtype, x)

    def linear(layer: Linear, x: Tensor) -> Tensor:
        product = narrowed(functional.linear(narrowed(x), narrowed(layer.weight, True)))
        return product if layer.bias is None else product + layer.bias

    def attend(index: int, *operands: Tensor) -> Tensor:
        return narrowed(structure.attention[index](*map(narrowed, operands)))

    with (
        overrides.forwards({module: partial(linear, layer) for module, layer in structure.linears.items()}),
        structure.attending(attend),
        _RoundedLookups(dtype),
    ):
        yield peaks
