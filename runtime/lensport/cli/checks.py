"""`lensport verify` and `lensport check`: a verdict a line, and exit status 1 if any fails."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Annotated

import typer

from lensport.backend.device import Device
from lensport.backend.loading import Loader, open_device
from lensport.bundle.folder import Bundle, open_bundle
from lensport.cli.options import BundleArgument, DeviceIdOption, ProviderOption, ThreadsOption
from lensport.client.conformance import Verdict, check_server
from lensport.client.remote import Remote
from lensport.engine.runner import ModelRunner
from lensport.service.replay import replay
from lensport.terminal import printable

_SLOTS = 5


def verify(
    bundle: BundleArgument,
    provider: ProviderOption = "auto",
    device_id: DeviceIdOption = 0,
    threads: ThreadsOption = None,
) -> None:
    """Check a bundle's hashes, and replay PyTorch's golden values on this machine."""
    opened = open_bundle(bundle)
    _report(_verdicts(opened, open_device(opened, provider, device_id=device_id, threads=threads)))


def _verdicts(bundle: Bundle, device: Device) -> Iterator[Verdict]:
    """Of the fast path where the bundle has one. It is not replaced if it fails, as it would be in a server."""
    yield Verdict("hashes", True, f"{len(bundle.manifest.lensport.files)} files, digest {bundle.digest}")
    loader, golden = Loader(bundle, device), bundle.golden
    context = max(len(case.token_ids) for case in golden.cases)
    backend = loader.portable(_SLOTS, context) if loader.why_not_fused() else loader.fused(_SLOTS, context)
    runner, where = ModelRunner(backend, bundle), f"{device.provider}, {'fused' if backend.fused else 'portable'}"
    for case in golden.cases:
        for result in replay(runner, bundle, case, backend.cache_size.slots):
            fault = result.fault(golden)
            found = fault or f"error {result.error:.2g}, tolerance {golden.tolerance:g}"
            yield Verdict("replay", fault is None, f"{result.name} on {where}: {found}")


def check(
    url: Annotated[str, typer.Argument(help="The server's address, before /v1/lens.")],
    token: Annotated[str | None, typer.Option(envvar="LENSPORT_TOKEN", help="Its bearer token.")] = None,
) -> None:
    """Test any server of the blah-lens-http/1 protocol."""
    with closing(Remote(url if "://" in url else f"http://{url}", token)) as remote:
        _report(check_server(remote))


def _report(verdicts: Iterable[Verdict]) -> None:
    failed = False
    for verdict in verdicts:
        print(
            f"{'PASS' if verdict.passed else 'FAIL'}  {verdict.name:<11}  {printable(verdict.detail)}",
            flush=True,
        )
        failed |= not verdict.passed
    raise typer.Exit(int(failed))
