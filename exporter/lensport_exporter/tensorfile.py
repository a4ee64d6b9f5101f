"""Write safetensors one tensor at a time, aligned for memory mapping, and always to the same bytes."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lensport.bundle.tensors import DTYPES, STORED, Extent
from lensport_schemas.recipe import Precision

_ALIGNMENT = 64
_DTYPE_NAMES = {np.dtype(code): name for name, code in DTYPES.items()}


@dataclass(frozen=True, slots=True)
class Deferred:
    """A tensor that is computed only when its turn comes, so a model's weights are never all copied."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    compute: Callable[[], NDArray[Any]]

    @property
    def nbytes(self) -> int:
        return Extent(self.dtype, self.shape, 0).size


def deferred(dtype: Precision, shape: tuple[int, ...], compute: Callable[[], Tensor]) -> Deferred:
    def rounded() -> NDArray[Any]:
        tensor = compute().to(getattr(torch, dtype), memory_format=torch.contiguous_format)
        return (tensor.view(torch.uint16) if dtype == "bfloat16" else tensor).numpy()

    return Deferred(STORED[dtype], shape, rounded)


def write_tensors(file: BinaryIO, tensors: Mapping[str, NDArray[Any] | Deferred], note: str | None = None) -> None:
    """`note` is stored as the metadata entry `lensport`."""
    sizes = {name: tensor.nbytes for name, tensor in tensors.items()}
    # The format allows no gaps, so tensors whose size would misalign the next one go last.
    order = sorted(tensors, key=lambda name: (sizes[name] % _ALIGNMENT > 0, -tensors[name].dtype.itemsize))
    header: dict[str, Any] = {} if note is None else {"__metadata__": {"lensport": note}}
    offset = 0
    for name in order:
        kind, span = _DTYPE_NAMES[tensors[name].dtype], [offset, offset + sizes[name]]
        header[name] = {"dtype": kind, "shape": tensors[name].shape, "data_offsets": span}
        offset += sizes[name]
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in order:
        tensor = tensors[name]
        array = tensor.compute() if isinstance(tensor, Deferred) else tensor
        file.write(np.ascontiguousarray(array, tensor.dtype).reshape(-1).view(np.uint8).data)
