"""Tensors on a device, by address."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]
FLOAT, INT = np.dtype(np.float32), np.dtype(np.int64)


@dataclass(frozen=True, slots=True)
class Buffer:
    """A contiguous tensor. `owner` keeps its memory alive, and uint16 stands for bfloat16."""

    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    owner: Any = field(compare=False)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def rows(self, first: int, count: int) -> "Buffer":
        """A run of the first axis."""
        stride = math.prod(self.shape[1:]) * self.dtype.itemsize
        return Buffer(self.address + first * stride, self.dtype, (count, *self.shape[1:]), self.owner)

    def reshaped(self, *shape: int) -> "Buffer":
        """The start of this memory, in another shape."""
        return Buffer(self.address, self.dtype, shape, self.owner)

    def part(self, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> "Buffer":
        """The tensor that starts `offset` bytes into this one."""
        return replace(self, address=self.address + offset, dtype=dtype, shape=shape)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return multiple * ceil_div(count, multiple)


def power_of_two(count: int) -> int:
    """The least one that is at least `count`."""
    return 1 << max(0, count - 1).bit_length()


def equal_parts(count: int, largest: int) -> list[slice]:
    """As few slices as hold `count` items, and alike in size, so that none is too short for the matrix rate."""
    size = ceil_div(count, ceil_div(count, largest))
    return [slice(first, min(count, first + size)) for first in range(0, count, size)]
