"""Divide a card's memory between the weights, a step's working memory and the cache.

The weights' size is known beforehand. The working memory is measured, by running the largest step, and the cache gets
what is left. Steps are made larger only with memory that the whole cache does not need.
"""

import gc
from dataclasses import replace

import numpy as np

from lensport.backend.decoders.slot_cache import FEWEST_SLOTS, SHORTEST_CONTEXT, CacheSize, size_that_fits
from lensport.backend.providers.cuda_runtime import CudaRuntime
from lensport.backend.providers.half_graphs import HalfGraphs, HalfPath, StepBudget
from lensport.backend.providers.provider import DoesNotFit
from lensport.bundle.folder import Bundle

# This share of the card is left for the captured graphs, for kernels that CUDA loads late, and for gaps in the pools.
_RESERVE = 0.04
# Steps of these multiples of the smallest are tried, the largest first.
_LARGER_SCALES = (8, 4, 2)
# After a rehearsal runs out of memory, the next cache is at most this share of its size.
_SHRINK = 0.8
# Each block of 32 quantized weights also has a scale of 2 bytes.
_BYTES_A_WEIGHT = {"int8": 1 + 2 / 32, "int4": 0.5 + 2 / 32}
# The smallest step and cache were seen to take at least this share of a large model's weights.
_SHARE_FOR_SMALLEST_STEP = 0.03
_OUT_OF_MEMORY = ("out of memory", "Failed to allocate", "ALLOC_FAILED")


def require_room_for_weights(bundle: Bundle, runtime: CudaRuntime) -> None:
    """Refuse, before anything is loaded, a model that can't fit."""
    free, total = runtime.free_and_total_bytes()
    needed = _bytes_needed(bundle, total)
    if needed > free:
        raise does_not_fit(bundle, needed, free)


def fit_to_card(graphs: HalfGraphs, runtime: CudaRuntime, slots: int, context: int) -> HalfPath:
    """Find the largest cache that fits, up to the size asked for, and then the largest steps.

    The path that is returned has already run its largest step, so its memory will not grow.
    """
    at_start, total = runtime.free_and_total_bytes()
    reserve = int(_RESERVE * total)

    def room() -> int:
        return runtime.free_and_total_bytes()[0] - reserve

    def rehearsed(size: CacheSize, budget: StepBudget) -> HalfPath | None:
        """Build a path and run its largest step, or return None if the card runs out of memory."""
        try:
            path = HalfPath(graphs, size, budget)
            path.rehearse()
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            if not is_out_of_memory(error):
                raise
            runtime.forget_error()
            return None
        return path

    def room_for_cache(path: HalfPath | None) -> int:
        """Return the bytes that a cache could have in place of this path's own."""
        return -1 if path is None else room() + path.size.nbytes(graphs.states)

    small = StepBudget.of_scale(1)
    wanted = CacheSize(max(FEWEST_SLOTS, slots), context, small.sizes.chunk)
    smallest = CacheSize(FEWEST_SLOTS, min(context, SHORTEST_CONTEXT), wanted.chunk)
    available = room_for_cache(rehearsed(smallest, small))
    # More slots and a longer context need a little more working memory, so the first size may prove too large.
    while size := size_that_fits(wanted, graphs.states, available):
        gc.collect()
        path = rehearsed(size, small)
        if path is not None and room() >= 0:
            break
        available = room_for_cache(path) if path else int(_SHRINK * size.nbytes(graphs.states))
        del path
    else:
        weights = _weight_bytes(graphs.bundle)
        needed = weights + max(at_start - available, at_start) + smallest.nbytes(graphs.states)
        raise does_not_fit(graphs.bundle, needed, weights + at_start)
    assert path is not None
    working = at_start - reserve - room_for_cache(path)
    for scale in _LARGER_SCALES if size == wanted else ():
        budget = StepBudget.of_scale(scale)
        larger = replace(size, chunk=budget.sizes.chunk)
        # Working memory grows no faster than the step, and the pools keep what the small step took.
        if larger.fits(graphs.states, room_for_cache(path) - scale * working):
            del path
            gc.collect()
            if found := rehearsed(larger, budget) or rehearsed(size, small):
                return found
            raise DoesNotFit("the GPU's memory was taken by another program while the model was loading")
    return path


def is_out_of_memory(error: Exception) -> bool:
    return any(words in str(error) for words in _OUT_OF_MEMORY)


def does_not_fit(bundle: Bundle, needed: int, free: int) -> DoesNotFit:
    """Build the error for a model that does not fit, naming the first export option that would save enough."""
    shortfall = needed - free
    quantize = bundle.manifest.lensport.recipe.quantize
    savings = _savings(bundle)
    amounts = f"this model needs at least {needed / 1e9:.1f} GB on the GPU, which has {free / 1e9:.1f} GB free"
    for option, saved in savings.items():
        if saved >= shortfall:
            advice = f"export it again with {option}, which saves {saved / 1e9:.1f} GB"
            return DoesNotFit(f"{amounts}; {advice}, or serve it with --provider cpu")
    nothing = "fewer --sites would not be enough" if quantize == "int4" else "--quantize int4 would not be enough"
    return DoesNotFit(f"{amounts}; {nothing}, so use a larger card or --provider cpu")


def _savings(bundle: Bundle) -> dict[str, float]:
    """Estimate the bytes that each choice of export options would save, in order of increasing loss of accuracy."""
    build = bundle.manifest.lensport
    matrices = [e for file in bundle.decoder_weights for e in file.extents.values() if len(e.shape) > 1]
    stored = sum(extent.size for extent in matrices)
    bytes_a_weight = _BYTES_A_WEIGHT[build.recipe.quantize] if build.recipe.quantize else bundle.unembedding.itemsize
    halved = (stored + _embedding_bytes(bundle)) / 2 if build.dtype == "float32" else 0
    savings = {"--dtype bfloat16": halved} if halved and not build.recipe.quantize else {}
    narrow, narrowed = ("--dtype bfloat16 ", _embedding_bytes(bundle) / 2) if halved else ("", 0)
    option = narrow
    saved = narrowed
    for kind, size in _BYTES_A_WEIGHT.items():
        if size < bytes_a_weight:
            option = f"{narrow}--quantize {kind} "
            saved = narrowed + stored * (1 - size / bytes_a_weight)
            savings[option.strip()] = saved
    savings[f"{option}--sites for every fourth block"] = saved + 0.75 * _lens_bytes(bundle)
    return savings


def _bytes_needed(bundle: Bundle, total: int) -> int:
    return int(_weight_bytes(bundle) * (1 + _SHARE_FOR_SMALLEST_STEP) + _RESERVE * total)


def _weight_bytes(bundle: Bundle) -> int:
    blocks = sum(extent.size for file in bundle.decoder_weights for extent in file.extents.values())
    return blocks + _embedding_bytes(bundle) + _lens_bytes(bundle)


def _embedding_bytes(bundle: Bundle) -> int:
    return sum(extent.size for extent in bundle.embeddings.extents.values())


def _lens_bytes(bundle: Bundle) -> int:
    return sum(len(lens.sites) - 1 for lens in bundle.lenses) * bundle.width**2 * np.dtype(np.float32).itemsize
