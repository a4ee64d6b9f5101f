"""Write safetensors one tensor at a time, aligned for memory mapping, and always to the same bytes."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from lensport.bundle.tensors import DTYPES, Extent

_ALIGNMENT = 64
_DTYPE_NAMES = {np.dtype(code): name for name, code in DTYPES.items()}


@dataclass(frozen=True, slots=True)
class Deferred:
    """A tensor that is computed only when its turn comes, so a model's weights are never all copied."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    compute: Callable[[], NDArray[Any]]


def write_tensors(file: BinaryIO, tensors: Mapping[str, NDArray[Any] | Deferred], note: str | None = None) -> None:
    """`note` is stored as the metadata entry `lensport`."""
    sizes = {name: Extent(tensor.dtype, tensor.shape, 0).size for name, tensor in tensors.items()}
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
