"""Load the quickest backend that proves correct on this machine, and say why if that is not the fast path."""

import gc
from dataclasses import dataclass, field, replace

from lensport.backend.backend import Backend, BackendOptions
from lensport.backend.providers.provider import DoesNotFit, Provider
from lensport.backend.providers.selection import open_provider
from lensport.backend.providers.webgpu import WebGpuProvider
from lensport.bundle.folder import Bundle
from lensport.engine.runner import ModelRunner
from lensport.errors import LensportError, first_line
from lensport.service.replay import edit_fault, replay, replay_whole

# The replay needs a plain sequence, one with pins and one with an edit.
_REPLAY_SLOTS = 3


@dataclass(frozen=True, slots=True, kw_only=True)
class VerifiedBackend:
    """A backend that has replayed the golden values, with largest error `replay_error`.

    `fallback` says why it is not the fast path. `passed_over` has the reasons why `auto` did not take a GPU, and
    `warnings` say what was tried and failed.
    """

    provider: Provider
    runner: ModelRunner
    replay_error: float
    fallback: str | None = None
    passed_over: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def load_verified(bundle: Bundle, options: BackendOptions, *, slots: int, context: int) -> VerifiedBackend:
    """Load the fast path, or a slower one if that fails. Raises an error if none of them gives the right numbers."""
    provider, passed_over = open_provider(bundle, options)
    slots = max(slots, _REPLAY_SLOTS)
    context = max(context, len(bundle.golden.cases[-1].token_ids))
    reason = why_portable(provider)
    warnings = []
    if reason is None:
        try:
            return replace(_verify(provider, provider.fused(slots, context)), passed_over=passed_over)
        except DoesNotFit:
            raise
        except Exception as error:  # Whatever stops the fast path, a slower one may still be right.
            reason = first_line(error)
        gc.collect()
        if isinstance(provider, WebGpuProvider) and options.provider == "auto":
            del provider
            on_cpu = load_verified(bundle, replace(options, provider="cpu"), slots=slots, context=context)
            return replace(on_cpu, warnings=[f"WebGPU failed, so the CPU is used: {reason}", *on_cpu.warnings])
        if options.decoder == "fused" or isinstance(provider, WebGpuProvider):
            raise LensportError(f"the fused decoder failed: {reason}")
        provider.require_working()
        warnings.append(f"the fast path failed, so the slower portable decoder is used: {reason}")
    verified = _verify(provider, provider.portable(slots, context))
    return replace(verified, fallback=reason, passed_over=passed_over, warnings=warnings)


def why_portable(provider: Provider) -> str | None:
    """Return the reason why the portable decoder must serve, or None if the fused one can."""
    if provider.options.decoder == "portable":
        return "it was asked for"
    reason = provider.why_not_fused()
    if reason and provider.options.decoder == "fused":
        raise LensportError(f"the fused decoder can't serve this bundle: {reason}")
    return reason


def _verify(provider: Provider, backend: Backend) -> VerifiedBackend:
    """Replay the golden values, and raise an error if they are off.

    Where steps are captured, the long case runs in every slot, so that it passes through every size of step.
    """
    bundle = provider.bundle
    slots = backend.cache_size.slots
    runner = ModelRunner(backend, bundle)
    golden = bundle.golden
    if backend.captured:
        results = replay(runner, bundle, golden.cases[-1], slots)
    else:
        results = replay(runner, bundle, golden.cases[0], min(slots, _REPLAY_SLOTS))
    if not provider.validated_at_export:
        results.append(replay_whole(runner, bundle, golden.cases[-1]))
    fault = next(filter(None, (result.fault(golden) for result in results)), None) or edit_fault(runner)
    if fault:
        raise LensportError(f"the replay of PyTorch's golden values failed on {provider.execution_provider}: {fault}")
    return VerifiedBackend(provider=provider, runner=runner, replay_error=max(result.error for result in results))
