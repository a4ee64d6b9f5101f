"""Prepare PyTorch's tensors for a safetensors file."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from lensport.bundle.tensors import STORED, Deferred
from lensport_schemas.recipe import Precision


def deferred(dtype: Precision, shape: tuple[int, ...], compute: Callable[[], Tensor]) -> Deferred:
    """Describe a tensor that is computed, and rounded to `dtype`, only when it is written."""

    def rounded() -> NDArray[Any]:
        tensor = compute().to(getattr(torch, dtype), memory_format=torch.contiguous_format)
        return (tensor.view(torch.uint16) if dtype == "bfloat16" else tensor).numpy()

    return Deferred(STORED[dtype], shape, rounded)
