"""Run a float32 model as if in float64 or in a 16-bit bundle, without a second copy of its weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from lensport_exporter import overrides
from lensport_exporter.layers.experts import Experts, by_position
from lensport_exporter.layers.linear import Linear
from lensport_exporter.layers.quantization import Blocks, Storage
from lensport_exporter.layers.widening import as_held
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
def as_stored(
    structure: ModelStructure, storage: Storage, *, activations: bool = False, floats: bool = True
) -> Iterator[list[float]]:
    """Round the weights as a bundle stores them, and with `activations` also all that is rounded as it is computed.

    Without `floats`, only quantized weights are rounded. Collects the largest size of each 16-bit tensor.
    """
    peaks: list[float] = []
    dtype = storage.dtype if floats else "float32"

    def narrowed(x: Tensor, wanted: bool = activations) -> Tensor:
        if not wanted or dtype == "float32":
            return x
        held = as_held(x)
        peaks.append(float(torch.stack(torch.aminmax(held)).abs().max().nan_to_num(torch.inf, torch.inf)))
        return x if held.dtype == getattr(torch, dtype) else rounded_to(dtype, x)

    def product(blocks: Blocks | None, x: Tensor, weight: Tensor) -> Tensor:
        if blocks is None:
            return narrowed(functional.linear(narrowed(x), narrowed(weight, True)))
        # The integers must be the same ones in a float64 run.
        with torch._C.DisableTorchFunction():
            weight = blocks.rounded(as_held(weight))
        return narrowed(functional.linear(blocks.rounded_input(narrowed(x)) if activations else x, weight))

    def linear(layer: Linear, x: Tensor) -> Tensor:
        result = product(layer.blocks(storage), x, layer.weight)
        return result if layer.bias is None else result + layer.bias

    def experts(layer: Experts, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        biases = layer.biases and (narrowed(layer.biases[0], True), narrowed(layer.biases[1], True))
        total = weights.sum(-1, keepdim=True)
        shares = narrowed((weights / total).clamp(min=1e-30).log()).softmax(-1)
        return (
            narrowed(replace(layer, biases=biases)(x, chosen, shares, partial(product, layer.blocks(storage)))) * total
        )

    def attend(index: int, *operands: Tensor) -> Tensor:
        layer = structure.attention[index]
        sinks = layer.sinks and tuple(narrowed(torch.tensor(layer.sinks)).tolist())
        return narrowed(replace(layer, sinks=sinks)(*map(narrowed, operands)))

    with (
        overrides.forwards({module: partial(linear, layer) for module, layer in structure.linears.items()}),
        overrides.forwards(
            {module: by_position(partial(experts, layer)) for module, layer in structure.experts.items()}
        ),
        structure.attending(attend),
        nullcontext() if dtype == "float32" else _RoundedLookups(dtype),
    ):
        yield peaks
