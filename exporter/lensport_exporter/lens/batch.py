"""How many rows of J one backward pass computes."""

import torch

from lensport_exporter.model.anatomy import Anatomy

# Past this many tokens a product runs at full rate, and more only costs memory.
_CPU_TOKENS, _CUDA_TOKENS = 1024, 32768
_CPU_BYTES = 2**29


def batch_that_fits(anatomy: Anatomy, first_block: int, length: int) -> int:
    """On a CPU it depends on the model alone, so that a fit repeats exactly; on CUDA, on the free memory too."""
    device, item = anatomy.model.device, anatomy.head.weight.element_size()
    block_outputs = sum(len(layer.weight) for layer in anatomy.linears.values()) / anatomy.depth
    scores = anatomy.width / anatomy.attention[0].key_width * length
    # A block keeps about its linear layers' outputs and its attention weights for the backward pass.
    row_bytes = item * length * (block_outputs + 2 * scores) * (anatomy.depth - first_block + 1)
    if device.type == "cuda":
        tokens, budget = _CUDA_TOKENS, torch.cuda.mem_get_info(device)[0] // 2
    else:
        tokens, budget = (
            _CPU_TOKENS,
            _CPU_BYTES + sum(weight.nbytes for weight in anatomy.model.parameters()) // 2,
        )
    batch = max(1, min(tokens // length, int(budget // row_bytes), anatomy.width))
    return 1 << (batch.bit_length() - 1)
