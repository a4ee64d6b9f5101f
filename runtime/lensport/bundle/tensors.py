"""Read safetensors files as arrays over one memory map, and write them one tensor at a time.

A file is the length of its header, then that header as JSON, then the tensors' bytes with no gaps. The safetensors
library is not used, because it copies what it reads and hides the tensors' offsets, which ONNX external data needs.
"""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

# NumPy has no bfloat16, so its bits are held as uint16.
BFLOAT16 = np.dtype("<u2")
DTYPES = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "BF16": "<u2",
    "I64": "<i8",
    "I32": "<i4",
    "I8": "i1",
    "U8": "u1",
    "BOOL": "?",
}
_LENGTH_BYTES = 8
# Tensors start on a cache line, so that they can be used straight from a memory map.
_ALIGNMENT = 64
_DTYPE_NAMES = {np.dtype(code): name for name, code in DTYPES.items()}
STORED: dict[str, np.dtype[Any]] = {"float32": np.dtype("<f4"), "float16": np.dtype("<f2"), "bfloat16": BFLOAT16}


def widened(array: NDArray[Any]) -> NDArray[np.float32]:
    """Convert a stored array to float32. A bfloat16 is the upper half of a float32's bits."""
    return (array.astype(np.uint32) << 16).view(np.float32) if array.dtype == BFLOAT16 else array.astype(np.float32)


@dataclass(frozen=True, slots=True)
class Extent:
    """A tensor's type and shape, and the `offset` of its first byte from the start of its file."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int

    @property
    def size(self) -> int:
        """The tensor's size in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, slots=True)
class Deferred:
    """A tensor that is computed only when it is written, so that a model's weights are never all copied at once."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    compute: Callable[[], NDArray[Any]]

    @property
    def nbytes(self) -> int:
        return Extent(self.dtype, self.shape, 0).size


class TensorFile:
    """A safetensors file whose tensors are looked up by name, as arrays that copy nothing.

    If `opened` is given, that open file or those bytes are read in place of `path`.
    """

    def __init__(self, path: Path, opened: BinaryIO | bytearray | None = None) -> None:
        self.path = path
        self._bytes = (
            np.frombuffer(opened, np.uint8)
            if isinstance(opened, bytearray)
            else np.memmap(opened or path, np.uint8, "r")
        )
        start = _LENGTH_BYTES + int.from_bytes(self._bytes[:_LENGTH_BYTES].tobytes(), "little")
        header = json.loads(self._bytes[_LENGTH_BYTES:start].tobytes())
        self.metadata: dict[str, str] = header.pop("__metadata__", {})
        self.extents = {
            name: Extent(np.dtype(DTYPES[entry["dtype"]]), tuple(entry["shape"]), start + entry["data_offsets"][0])
            for name, entry in header.items()
        }

    def __getitem__(self, name: str) -> NDArray[Any]:
        extent = self.extents[name]
        return np.ndarray(extent.shape, extent.dtype, self._bytes, extent.offset)

    def stacked(self, names: list[str]) -> NDArray[Any]:
        """Stack tensors of one shape along a new first axis, with no copy if they follow each other in the file."""
        first = self.extents[names[0]]
        if all(self.extents[name].offset == first.offset + index * first.size for index, name in enumerate(names)):
            return np.ndarray((len(names), *first.shape), first.dtype, self._bytes, first.offset)
        return np.stack([self[name] for name in names])


def write_tensors(file: BinaryIO, tensors: Mapping[str, NDArray[Any] | Deferred], note: str | None = None) -> None:
    """Write a safetensors file, aligned for memory mapping. The same tensors always give the same bytes.

    `note` is stored as the metadata entry `lensport`.
    """
    sizes = {name: tensor.nbytes for name, tensor in tensors.items()}
    # The format allows no gaps, so tensors whose size would misalign the next one go last.
    order = sorted(tensors, key=lambda name: (sizes[name] % _ALIGNMENT > 0, -tensors[name].dtype.itemsize))
    header: dict[str, Any] = {} if note is None else {"__metadata__": {"lensport": note}}
    offset = 0
    for name in order:
        kind = _DTYPE_NAMES[tensors[name].dtype]
        span = [offset, offset + sizes[name]]
        header[name] = {"dtype": kind, "shape": tensors[name].shape, "data_offsets": span}
        offset += sizes[name]
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % _ALIGNMENT)
    file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    for name in order:
        tensor = tensors[name]
        array = tensor.compute() if isinstance(tensor, Deferred) else tensor
        file.write(np.ascontiguousarray(array, tensor.dtype).reshape(-1).view(np.uint8).data)
