"""Quantize weights to 8 or 4 bits, with a scale for each block of inputs, as ONNX Runtime's operators read them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lensport_schemas.recipe import Precision, Quantization

# The first of these block sizes that divides a layer's inputs is used.
_BLOCKS = (32, 16)


@dataclass(frozen=True, slots=True)
class Blocks:
    """A scheme of quantization, in which each `size` consecutive inputs share a scale that is stored in `dtype`.

    A weight `[..., out, in]` is `(integer - 2 ** (bits - 1)) * scale`.
    """

    bits: int
    size: int
    dtype: Precision

    def scales(self, weight: Tensor) -> Tensor:
        """Return the scales `[..., out, blocks]`.

        The integers reach one further on the negative side, so each scale's sign puts its block's largest weight there.
        """
        low, high = torch.aminmax(weight.unflatten(-1, (-1, self.size)), dim=-1)
        return (torch.where(high > -low, high, low).float() / -self._zero).to(getattr(torch, self.dtype))

    def packed(self, weight: Tensor) -> Tensor:
        """Return the bytes `[..., out, in * bits / 8]`. The first of two 4-bit integers is in a byte's lower half."""
        integers = self._integers(weight, self.scales(weight)).add_(self._zero).flatten(-2).to(torch.uint8)
        return integers if self.bits == 8 else integers[..., 0::2] | integers[..., 1::2] << 4

    def rounded(self, weight: Tensor) -> Tensor:
        """Return the float32 weight that the integers and scales stand for."""
        scales = self.scales(weight)
        return self._integers(weight, scales).mul_(scales[..., None]).flatten(-2)

    @property
    def rounds_input(self) -> bool:
        """Whether the CPU's kernel also rounds its input.

        Its only quick one for 8-bit weights does, but not for 4 bits.
        """
        return self.bits == 8

    def rounded_input(self, x: Tensor) -> Tensor:
        """Round an input as the CPU's kernel does."""
        if not self.rounds_input:
            return x
        blocks = x.unflatten(-1, (-1, self.size))
        step = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
        return torch.flatten((blocks / step).round() * step, -2)

    @property
    def _zero(self) -> int:
        return 1 << (self.bits - 1)

    def _integers(self, weight: Tensor, scales: Tensor) -> Tensor:
        ratios: Tensor = weight.unflatten(-1, (-1, self.size)) / scales[..., None].float()
        return ratios.nan_to_num_(0, 0, 0).round_().clamp_(-self._zero, self._zero - 1)


@dataclass(frozen=True, slots=True)
class Storage:
    """How a bundle stores the weights of its blocks."""

    dtype: Precision
    quantize: Quantization | None = None

    def blocks(self, *input_widths: int) -> Blocks | None:
        """Return the scheme for weights with these input widths, or None if they stay floats.

        They stay floats if no block size divides the widths, since CUDA's kernels take only whole blocks.
        """
        size = next((size for size in _BLOCKS if not any(width % size for width in input_widths)), None)
        if self.quantize is None or size is None:
            return None
        return Blocks(8 if self.quantize == "int8" else 4, size, self.dtype)
