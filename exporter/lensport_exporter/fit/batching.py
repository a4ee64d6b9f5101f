"""How many rows of J are computed together, given the memory."""

from dataclasses import dataclass

import torch

from lensport.backend.buffers import ceil_div
from lensport_exporter.model.structure import ModelStructure

# Past this many tokens a product runs at full rate, and more only costs memory.
_CPU_TOKENS, _CUDA_TOKENS = 4096, 32768
_CPU_BYTES = 2**29
_ACTIVE_EXPERTS = 8
# About 20 seconds' work for two CPU cores, and for a recent GPU in float32 and in bfloat16.
_CPU_FLOPS, _CUDA_FLOPS = 2e12, {4: 5e14, 2: 3e15}


@dataclass(frozen=True, slots=True)
class RowBatching:
    """A `sweep` of rows goes through the blocks together, one backward pass taking `batch` of them."""

    batch: int
    sweep: int


def batching_that_fits(
    structure: ModelStructure, positions: int, members: int, batch: int | None = None
) -> RowBatching:
    """On a CPU it depends on the model alone, so that a fit repeats exactly; on CUDA, on the free memory too."""
    device, width, item = structure.model.device, structure.width, structure.head.weight.element_size()
    if device.type == "cuda":
        devices = {weight.device for weight in structure.model.parameters()}
        tokens, budget = _CUDA_TOKENS, min(torch.cuda.mem_get_info(each)[0] for each in devices) // 2
    else:
        tokens, budget = _CPU_TOKENS, _CPU_BYTES + sum(weight.nbytes for weight in structure.model.parameters()) // 2
    if batch is None:
        widest = max((len(layer.weight) for layer in structure.linears.values()), default=width)
        widest = max(
            [widest, *(_ACTIVE_EXPERTS * max(layer.gate_up.shape[1:]) for layer in structure.experts.values())]
        )
        scores = max((width / layer.key_width for layer in structure.attention[:1]), default=0) * positions
        # The delta rule's backward pass holds many more tensors than attention's.
        widest *= 4 if structure.recurrent else 1
        # A backward pass holds a few of the block's widest tensors at a time.
        most = min(tokens // positions, int(budget / 3 // (4 * item * positions * max(widest, scores))))
        batch = 1 << (max(1, most).bit_length() - 1)
    share, unsaved = ceil_div(width, members), _rows_between_saves(structure, positions, members)
    batch, sweep = min(batch, width, unsaved), ceil_div(share, ceil_div(share, unsaved))
    # A long sweep holds its rows' gradients, and one layer's Jacobians. Only more than a third of the rows repays that.
    long = 3 * sweep > width and item * positions * width * (sweep + width) <= budget
    return RowBatching(batch, sweep if long else batch)


def _rows_between_saves(structure: ModelStructure, positions: int, members: int) -> int:
    """A lone process can save after each block of a sweep, and a group only after the whole sweep."""
    weights = sum(layer.weight.numel() for layer in structure.linears.values())
    weights += sum(3 * layer.down[:_ACTIVE_EXPERTS].numel() for layer in structure.experts.values())
    flops_a_row = 2 * positions * weights / (structure.depth if members == 1 else 1)
    on_cpu = structure.model.device.type == "cpu"
    return max(1, int((_CPU_FLOPS if on_cpu else _CUDA_FLOPS[structure.head.weight.element_size()]) / flops_a_row))
