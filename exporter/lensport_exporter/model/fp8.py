"""Read FP8 checkpoints. In every layout a weight is its stored value times a scale, and each scale covers one block.

    Writer                           The scales of `X.weight`      One scale for each
    transformers, DeepSeek, Qwen     `X.weight_scale_inv`          block, or matrix
    AutoFP8                          `X.weight_scale`              matrix
    FBGEMM                           `X.weight_scale`              row
    Quark                            `X.weight_scale`              matrix, or row
    compressed-tensors               `X.weight_scale`              matrix, row, group of a row, or block
    ModelOpt                         `X.weight_scale`              matrix, row, or block (as `[rows, 1, columns, 1]`)

Blocks start at the first row and column, so only the last ones are short: 300 rows in blocks of 128 have three scales,
for 128, 128 and 44 rows. The scales' shape alone would suggest 100 each, which is why the config's block size counts.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lensport.errors import brief
from lensport_exporter.errors import UnsupportedModel

Block = tuple[int, int]
_MXFP8_BLOCK = (1, 32)
_EXPONENT_BIAS = 127


@dataclass(frozen=True, slots=True)
class ScaledWeight:
    """An FP8 matrix, or a stack of experts' matrices. `scales` has one entry for each block of each matrix."""

    stored: Tensor
    scales: Tensor
    block: Block

    def __getitem__(self, index: Any) -> Tensor:
        """Return the weight in float32.

        transformers indexes each tensor only when it needs it, so few are held at once.
        """
        rows = self.stored.shape[-2]
        by_row = self.scales[..., torch.arange(rows) // self.block[0], :]
        weight = self.stored.float()
        for column, part in enumerate(weight.split(self.block[1], dim=-1)):
            part *= by_row[..., column, None]
        return weight[index]


def declared_blocks(settings: Mapping[str, Any]) -> set[Block]:
    """Return the block sizes in a `quantization_config`, and refuse it unless it describes FP8 weights."""
    method = settings.get("quant_method", "bitsandbytes" if "load_in_4bit" in settings else None)
    if method in ("fp8", "mxfp8", "fbgemm_fp8"):
        block = settings.get("weight_block_size")
        return {(block[0], block[1]), _MXFP8_BLOCK} if block else set()
    if method == "modelopt":
        algorithm = str(settings.get("quant_algo") or "FP8")
        if not algorithm.upper().startswith(("FP8", "MXFP8")):
            raise _not_fp8(f"ModelOpt's {brief(algorithm)}")
        return set()
    if method == "quark":
        weights = (settings.get("global_quant_config") or {}).get("weight")
        # A list describes several stages of quantization, as for NVFP4.
        if not isinstance(weights, dict) or not str(weights.get("dtype")).startswith("fp8"):
            raise _not_fp8("Quark to another type")
        block = weights.get("block_size")
        return {(block[0], block[1])} if block else set()
    if method == "compressed-tensors":
        return _compressed_tensors_blocks(settings)
    raise _not_fp8(brief(method) if method else "an unnamed method")


def _compressed_tensors_blocks(settings: Mapping[str, Any]) -> set[Block]:
    if settings.get("transform_config"):
        raise UnsupportedModel("its quantization also rotates its layers' inputs; export the original checkpoint")
    blocks: set[Block] = set()
    for group in (settings.get("config_groups") or {}).values():
        if weights := group.get("weights"):
            kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
            if kind != "float8":
                raise _not_fp8(f"compressed-tensors to {brief(kind)}")
            if block := weights.get("block_structure"):
                rows, columns = map(int, block.split("x") if isinstance(block, str) else block)
                blocks.add((rows, columns))
            elif (weights.get("group_size") or 0) > 0:
                blocks.add((1, weights["group_size"]))
    return blocks


def _is_fp8(tensor: Tensor) -> bool:
    return str(tensor.dtype).startswith(("torch.float8_e4m3", "torch.float8_e5m2"))


def with_scales_applied(
    tensors: Mapping[str, Tensor], settings: Mapping[str, Any] | None
) -> Mapping[str, Tensor | ScaledWeight]:
    """Return the checkpoint with each FP8 weight joined to its scales. Scales that belong to no weight stay in it.

    If there is no `quantization_config` and no scale at all, the weights were only cast to FP8, and are taken as they
    are.
    """
    scale_names = {
        name: next((each for each in _scale_names(name) if each in tensors), None)
        for name, tensor in tensors.items()
        if _is_fp8(tensor) and tensor.ndim > 1
    }
    if not settings and not any(scale_names.values()):
        return tensors
    result: dict[str, Tensor | ScaledWeight] = dict(tensors)
    blocks = declared_blocks(settings) if settings else set()
    for name, scales_name in scale_names.items():
        if scales_name is None:
            raise UnsupportedModel(f"its FP8 tensor {name} has no scales")
        result[name] = _scaled(name, tensors[name], tensors[scales_name], blocks)
        del result[scales_name]
        zero_points = tensors.get(f"{name}_zero_point")
        if zero_points is not None and not zero_points.float().any():
            del result[f"{name}_zero_point"]
    return result


def _scale_names(name: str) -> list[str]:
    """List the names that a weight's scales may have.

    Stacked experts are named like `experts.down_proj`, with no suffix.
    """
    layer = name.removesuffix(".weight")
    return [f"{name}_scale_inv", f"{name}_scale", f"{name}_weight_scale", f"{layer}.scale", f"{layer}.qscale_weight"]


def _scaled(name: str, stored: Tensor, scales: Tensor, declared: set[Block]) -> ScaledWeight:
    """Join a weight to its scales, and refuse it unless exactly one block size explains their shape."""
    grid = _as_grid(scales, stored.shape)
    blocks = set() if grid is None else _fitting_blocks(stored.shape[-2:], grid.shape[-2:], declared)
    if grid is None or len(blocks) != 1:
        raise UnsupportedModel(
            f"its config does not say how scales of shape {list(scales.shape)} apply to its FP8 tensor {name}, "
            f"of shape {list(stored.shape)}"
        )
    # MXFP8 stores each scale as the exponent of a power of two.
    values = (grid.float() - _EXPONENT_BIAS).exp2() if grid.dtype == torch.uint8 else grid.float()
    return ScaledWeight(stored, values, blocks.pop())


def _as_grid(scales: Tensor, shape: torch.Size) -> Tensor | None:
    """Reshape the scales to `[..., row blocks, column blocks]`, or return None if their shape is ambiguous."""
    *experts, rows, columns = shape
    if scales.numel() == 1:
        return scales.reshape(1, 1)
    if list(scales.shape[: len(experts)]) != experts:
        return None
    match list(scales.shape[len(experts) :]):
        case [] | [1]:
            return scales.reshape(*experts, 1, 1)
        # Families stack their experts in either orientation, so the outputs of a square one could be on either axis.
        case [count] if count == rows and not (experts and rows == columns):
            return scales.unsqueeze(-1)
        case [count] if count == columns and experts and rows != columns:
            return scales.unsqueeze(-2)
        case [down, across] | [down, 1, across, 1]:
            return scales.reshape(*experts, down, across)
    return None


def _fitting_blocks(shape: torch.Size, grid: torch.Size, declared: set[Block]) -> set[Block]:
    """Return the block sizes that cut a matrix into this grid, each clipped to the size of the matrix.

    If the config declares no size, the sides are taken to be powers of two, of which at most one gives a certain count.
    """
    rows, columns = shape
    powers = [2**exponent for exponent in range(max(shape).bit_length() + 1)]
    candidates = declared or {(height, width) for height in powers for width in powers}
    return {
        (min(height, rows), min(width, columns))
        for height, width in {*candidates, (rows, columns), (1, columns), (rows, 1)}
        if (math.ceil(rows / height), math.ceil(columns / width)) == tuple(grid)
    }


def _not_fp8(how: str) -> UnsupportedModel:
    return UnsupportedModel(f"its weights are quantized by {how}, not FP8 or MXFP4; export the original checkpoint")
