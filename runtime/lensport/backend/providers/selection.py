"""Choose a provider: the one that was named, or for `auto` the first that works of CUDA, WebGPU and the CPU."""

from collections.abc import Iterator

from lensport.backend.backend import BackendOptions
from lensport.backend.providers import webgpu
from lensport.backend.providers.cpu import CpuProvider
from lensport.backend.providers.cuda import CudaProvider
from lensport.backend.providers.provider import Provider, ProviderUnavailable, onnx_runtime
from lensport.backend.providers.webgpu import WebGpuProvider
from lensport.bundle.folder import Bundle
from lensport.errors import LensportError

_BY_NAME: dict[str, type[Provider]] = {"cuda": CudaProvider, "webgpu": WebGpuProvider, "cpu": CpuProvider}


def open_provider(bundle: Bundle, options: BackendOptions) -> tuple[Provider, list[str]]:
    """Return the provider to use, and the reason why each installed GPU provider before it was passed over."""
    passed_over: list[str] = []
    *preferred, last = _candidates(options)
    for kind in preferred:
        try:
            return kind(bundle, options), passed_over
        except ProviderUnavailable as error:
            passed_over.append(f"not using {kind.title}: {error}")
    try:
        return last(bundle, options), passed_over
    except ProviderUnavailable as error:
        raise LensportError(f"the {last.title} provider is not available: {error}") from error


def _candidates(options: BackendOptions) -> Iterator[type[Provider]]:
    """Yield the providers to try, in order of preference."""
    if options.provider != "auto":
        yield _BY_NAME[options.provider]
    elif options.device_id:
        # A user who names a card wants no other device.
        yield CudaProvider
    else:
        if CudaProvider.execution_provider in onnx_runtime().get_available_providers():
            yield CudaProvider
        if options.decoder != "portable" and webgpu.is_installed():
            yield WebGpuProvider
        yield CpuProvider
