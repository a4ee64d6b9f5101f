"""Decide how many rows of J are computed together, given the memory."""

from dataclasses import dataclass

import torch

from lensport.backend.buffers import ceil_div
from lensport_exporter.model.structure import ModelStructure

# With this many tokens, counting each row's own, a product runs at full speed. More would only cost memory.
_CPU_TOKENS = 4096
_CUDA_TOKENS = 32768
# A CPU's budget is this many bytes, plus half the size of the model's weights.
_CPU_BYTES = 2**29
# A backward pass holds about this many of a block's widest tensors at a time.
_TENSORS_HELD = 4
# The estimates assume that each token of a mixture goes through this many experts.
_ACTIVE_EXPERTS = 8
# This is about 20 seconds' work, for two CPU cores and for a recent GPU. The GPU's keys are the bytes in a weight.
_CPU_FLOPS = 2e12
_CUDA_FLOPS = {4: 5e14, 2: 3e15}


@dataclass(frozen=True, slots=True)
class RowBatching:
    """The two sizes of a fit: `sweep` rows go through the blocks together, and each backward pass takes `batch`."""

    batch: int
    sweep: int


def batching_that_fits(
    structure: ModelStructure, positions: int, members: int, batch: int | None = None
) -> RowBatching:
    """Choose the sizes for prompts of `positions` positions and `members` processes. `batch` is the user's choice.

    On a CPU the sizes depend on the model alone, so that a fit repeats exactly. On CUDA they also depend on the free
    memory.
    """
    width = structure.width
    item_bytes = structure.head.weight.element_size()
    if structure.model.device.type == "cuda":
        devices = {weight.device for weight in structure.model.parameters()}
        tokens = _CUDA_TOKENS
        budget = min(torch.cuda.mem_get_info(each)[0] for each in devices) // 2
    else:
        tokens = _CPU_TOKENS
        budget = _CPU_BYTES + sum(weight.nbytes for weight in structure.model.parameters()) // 2
    if batch is None:
        bytes_a_row = _TENSORS_HELD * item_bytes * positions * _widest_tensor(structure, positions)
        # The passes get a third of the budget, and the batch is rounded down to a power of two.
        most = min(tokens // positions, int(budget / 3 // bytes_a_row))
        batch = 1 << (max(1, most).bit_length() - 1)
    share = ceil_div(width, members)
    unsaved = _rows_between_saves(structure, positions, members)
    batch = min(batch, width, unsaved)
    sweep = ceil_div(share, ceil_div(share, unsaved))
    # A long sweep holds its rows' gradients, and one layer's Jacobians. Only more than a third of the rows repays that.
    long = 3 * sweep > width and item_bytes * positions * width * (sweep + width) <= budget
    return RowBatching(batch=batch, sweep=sweep if long else batch)


def _widest_tensor(structure: ModelStructure, positions: int) -> float:
    """Estimate the most numbers that any tensor inside a block has for one position."""
    linear = max((len(layer.weight) for layer in structure.linears.values()), default=structure.width)
    experts = max((_ACTIVE_EXPERTS * max(layer.gate_up.shape[1:]) for layer in structure.experts.values()), default=0)
    heads = structure.width / structure.attention[0].key_width if structure.attention else 0
    # The delta rule's backward pass holds many more tensors than attention's.
    return max(max(linear, experts) * (4 if structure.recurrent else 1), heads * positions)


def _rows_between_saves(structure: ModelStructure, positions: int, members: int) -> int:
    """Return the most rows for which the work between two chances to save takes about 20 seconds.

    A single process can save after each block of a sweep, but a group only after the whole sweep.
    """
    weights = sum(layer.weight.numel() for layer in structure.linears.values())
    weights += sum(3 * layer.down[:_ACTIVE_EXPERTS].numel() for layer in structure.experts.values())
    flops_a_row = 2 * positions * weights / (structure.depth if members == 1 else 1)
    on_cpu = structure.model.device.type == "cpu"
    return max(1, int((_CPU_FLOPS if on_cpu else _CUDA_FLOPS[structure.head.weight.element_size()]) / flops_a_row))
