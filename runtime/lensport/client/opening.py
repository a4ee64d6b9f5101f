"""`lensport.open`, which loads a bundle or connects to a server."""

import os
import warnings
from dataclasses import replace
from os import PathLike

from lensport.backend.backend import DecoderName, ProviderName
from lensport.bundle.folder import open_bundle
from lensport.client.lens import Lens
from lensport.client.local import Local
from lensport.client.remote import Remote
from lensport.errors import BadBundle, LensportError, brief
from lensport.service.limits import NO_LIMITS
from lensport.service.service import EngineOptions, start_service


def open(
    source: str | PathLike[str],
    *,
    revision: str | None = None,
    digest: str | None = None,
    token: str | None = None,
    provider: ProviderName = "auto",
    threads: int | None = None,
    screening: bool = True,
    device_id: int = 0,
    max_context: int | None = None,
    max_running: int = 64,
    decoder: DecoderName = "auto",
    low_memory: bool | None = None,
    prefix_cache: bool = True,
) -> Lens:
    """Load a bundle into this process, or connect to a server. Either gives a `Lens` with the same methods.

    `provider` and the arguments after it apply only to a bundle, since a server has its own settings.

    Args:
        source: A bundle's folder, `owner/repo@revision` on the Hub, or a server's URL.
        revision: Refuse a bundle that was exported from any other commit of the model.
        digest: Refuse any bundle but the one with this digest, which `export` prints.
        token: A server's access token. By default, the variable `LENSPORT_TOKEN`.
        provider: What to compute on. `"auto"` takes the first that works of CUDA, WebGPU and the CPU.
        threads: How many CPU threads to use. By default, one for each core that the process may use.
        screening: Whether a CPU first finds the likely top tokens in int8, which is quicker than scoring them all.
        device_id: Which GPU to use, numbered from 0.
        max_context: The most tokens in a sequence. By default, the model's own limit. On a GPU, a lower one leaves
            room for more requests at once.
        max_running: The most requests that share a step of the model.
        decoder: `"auto"` takes the fused decoder if it passes its check at start-up, and else the portable one.
        low_memory: Whether a CPU keeps 16-bit weights as they are, which is slower. By default, if memory is short.
        prefix_cache: Whether to keep finished requests' tokens, so that a request that starts alike goes on from them.

    Raises:
        LensportError: The bundle is damaged or is not the one that was asked for, or the server does not answer.

    Examples:
        >>> with lensport.open("my-bundle") as mine:
        ...     mine.sites[:2]
        ['block.000.post', 'block.001.post']
    """
    if str(source).startswith(("http://", "https://")):
        return _connect(str(source), token or os.environ.get("LENSPORT_TOKEN"), revision, digest)
    if max_running < 1:
        raise LensportError(f"max_running can't be {max_running}")
    bundle = open_bundle(source, revision=revision, digest=digest)
    limits = NO_LIMITS if max_context is None else replace(NO_LIMITS, max_context=max_context)
    options = EngineOptions(
        provider=provider,
        device_id=device_id,
        threads=threads,
        screening=screening,
        max_running=max_running,
        decoder=decoder,
        low_memory=low_memory,
        prefix_cache=prefix_cache,
    )
    service = start_service(bundle, limits, options)
    for warning in service.warnings:
        warnings.warn(warning, RuntimeWarning, stacklevel=2)
    return Lens(Local(service))


def _connect(url: str, token: str | None, revision: str | None, digest: str | None) -> Lens:
    lens = Lens(Remote(url, token))
    serving = lens.manifest.get("lensport", {}).get("serving") or {}
    for pinned, found in (
        (revision, lens.manifest.get("model", {}).get("revision")),
        (digest, serving.get("digest")),
    ):
        if pinned is not None and pinned.removeprefix("sha256:") != str(found).removeprefix("sha256:"):
            raise BadBundle(f"{url} serves {found}, not the pinned {brief(pinned)}")
    return lens
