"""Tensors that are known by their address on a device, and the arithmetic of their sizes."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]
FLOAT = np.dtype(np.float32)
INT = np.dtype(np.int64)


@dataclass(frozen=True, slots=True)
class Buffer:
    """A contiguous tensor in a device's memory.

    `owner` is the object that keeps the memory alive. A `dtype` of uint16 stands for bfloat16, which NumPy lacks.
    """

    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    owner: Any = field(compare=False)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def rows(self, first: int, count: int) -> "Buffer":
        """Return a view of `count` entries of the first axis, starting at `first`."""
        stride = math.prod(self.shape[1:]) * self.dtype.itemsize
        return Buffer(self.address + first * stride, self.dtype, (count, *self.shape[1:]), self.owner)

    def reshaped(self, *shape: int) -> "Buffer":
        """Return a view of the start of this memory in another shape, which may have fewer elements."""
        return Buffer(self.address, self.dtype, shape, self.owner)

    def part(self, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> "Buffer":
        """Return a view of the tensor that starts `offset` bytes into this one."""
        return replace(self, address=self.address + offset, dtype=dtype, shape=shape)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return multiple * ceil_div(count, multiple)


def power_of_two(count: int) -> int:
    """Return the smallest power of two that is at least `count`."""
    return 1 << max(0, count - 1).bit_length()


def equal_parts(count: int, largest: int) -> list[slice]:
    """Cut `count` items into as few slices as possible, of similar sizes and at most `largest` each.

    For example, 100 items with at most 96 in a slice become 50 and 50. A matrix product over a remainder of 4 rows
    would run far below full speed.
    """
    size = ceil_div(count, ceil_div(count, largest))
    return [slice(first, min(count, first + size)) for first in range(0, count, size)]
