"""Keep weights in their checkpoint's 16 bits, while everything that computes with them sees float32."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_aten = torch.ops.aten
_LOOKUPS = (_aten.embedding.default, _aten.index.Tensor, _aten.index_select.default)


class Widened(Tensor):
    """A 16-bit tensor that poses as float32. Each operation gets a float32 copy, which lasts only as long as it does.

    That happens below autograd, so a backward pass keeps no copy either. It is also below the model's own code, which
    would otherwise cast its activations to the weights' dtype.
    """

    held: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, held: Tensor) -> "Widened":
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "device": held.device}
        wide: Widened = Tensor._make_wrapper_subclass(cls, held.shape, dtype=torch.float32, **layout)  # type: ignore[arg-type]
        wide.held = held
        return wide

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if isinstance(args[0], Widened):
            held = args[0].held
            others = args[1:]
            if func._schema.is_mutable:
                raise TypeError("the model changes its weights as it runs")
            if func.is_view:
                return tree_map_only(Tensor, Widened, func(held, *others, **kwargs))
            if func in _LOOKUPS:
                return func(held, *others, **kwargs).float()
            if func is _aten._to_copy.default:
                return func(held, **kwargs | {"dtype": kwargs.get("dtype") or torch.float32})
        args, kwargs = tree_map_only(Widened, lambda wide: wide.held.float(), (args, kwargs))
        return func(*args, **kwargs)


def as_held(weight: Tensor) -> Tensor:
    """Return the plain tensor behind a weight. It has the same values, but may be in 16 bits."""
    return weight.held if isinstance(weight, Widened) else weight.detach()
