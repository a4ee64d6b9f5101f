"""Load the quickest back end that proves itself on this machine, and say why if that is not the fast path."""

import gc
from dataclasses import dataclass

from lensport.backend.device import Device
from lensport.backend.loading import Backend, Loader
from lensport.bundle.folder import Bundle
from lensport.engine.runner import ModelRunner
from lensport.errors import LensportError, first_line
from lensport.service.replay import replay

_REPLAY_SLOTS = 3


@dataclass(frozen=True, slots=True)
class Proven:
    """`fallback` says why this is not the fast path. It is `unexpected` if that path was tried and failed."""

    runner: ModelRunner
    replay_error: float
    fallback: str | None = None
    unexpected: bool = False


def load_proven(bundle: Bundle, device: Device, *, screening: bool, slots: int, context: int) -> Proven:
    """Refuses to give a back end whose numbers are wrong."""
    loader = Loader(bundle, device, screening=screening)
    slots, context = max(slots, _REPLAY_SLOTS), max(context, len(bundle.golden.cases[-1].token_ids))
    reason = loader.why_not_fused()
    unexpected = reason is None
    if reason is None:
        try:
            return Proven(*_prove(bundle, loader.fused(slots, context)))
        except Exception as error:  # Whatever stops the fast path, the portable one may still be right.
            reason = first_line(error)
        gc.collect()
    return Proven(*_prove(bundle, loader.portable(slots, context)), reason, unexpected)


def _prove(bundle: Bundle, backend: Backend) -> tuple[ModelRunner, float]:
    """It doubles as the warm-up. A GPU has time for the long case, in every slot and so through every CUDA graph."""
    runner, golden, slots = ModelRunner(backend, bundle), bundle.golden, backend.cache_size.slots
    if backend.fused and backend.device.name == "cuda":
        results = replay(runner, bundle, golden.cases[-1], slots)
    else:
        results = replay(runner, bundle, golden.cases[0], min(slots, _REPLAY_SLOTS))
    for result in results:
        if fault := result.fault(golden):
            raise LensportError(f"the replay of PyTorch's golden values failed on {backend.device.provider}: {fault}")
    return runner, max(result.error for result in results)
