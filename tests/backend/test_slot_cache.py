"""The cache's size on a GPU, and its memory on a CPU."""

import mmap
import sys
from pathlib import Path

import numpy as np
import pytest

from lensport.backend.decoders.slot_cache import CacheSize, SlotCache, size_that_fits
from lensport.backend.memory import HostMemory, host_view
from lensport_schemas.manifest import State

# Qwen3-4B's: 147,456 bytes a token.
QWEN = [State(f"s{i}", f"s{i}.next", ["batch", 8, "length", 128], "bfloat16") for i in range(72)]


@pytest.mark.parametrize(
    ("gigabytes", "slots", "context"), [(60, 10, 8192), (6, 4, 8192), (3, 4, 4480), (1.3, 3, 2304), (1, 2, 2816)]
)
def test_a_small_card_gives_up_slots_down_to_four_and_then_context(gigabytes, slots, context):
    assert size_that_fits(CacheSize(10, 8192, 512), QWEN, gigabytes * 10**9) == CacheSize(slots, context, 512)


def test_no_tensor_passes_what_cuda_can_index_and_too_little_memory_gives_no_cache():
    assert size_that_fits(CacheSize(66, 40960, 512), QWEN[:1], 10**12).slots == 2**31 // (8 * 41472 * 128)
    assert size_that_fits(CacheSize(10, 8192, 512), QWEN, 10**8) is None


def resident_pages(buffer):
    with Path("/proc/self/pagemap").open("rb") as file:
        file.seek(8 * (buffer.address // mmap.PAGESIZE))
        return int((np.frombuffer(file.read(8 * (buffer.nbytes // mmap.PAGESIZE)), np.uint64) >> np.uint64(63)).sum())


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's page map")
def test_only_written_tokens_are_resident_and_a_cleared_slot_is_zeros_again():
    recurrent = State("r", "r.next", ["batch", 3, 5], "float32")
    cache = SlotCache(HostMemory(), [QWEN[0], recurrent], CacheSize(4, 8192, 128))
    keys, state = cache.bindings(range(4))[0].values()
    host_view(keys)[1:3, :, :512] = host_view(state)[1:3] = 7
    cache.lengths[1:3] = 512
    one_slot = 8 * 512 * 128 * 2 // mmap.PAGESIZE
    assert resident_pages(keys) == 2 * one_slot
    cache.clear(1)
    assert resident_pages(keys) == one_slot
    assert not host_view(keys)[1].any() and not host_view(state)[1].any()
    assert (host_view(keys)[2, :, :512] == 7).all() and (host_view(state)[2] == 7).all()
