"""`lensport verify` and `lensport check`: a verdict a line, and exit status 1 if any fails."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Annotated

import typer

from lensport.backend.backend import BackendOptions
from lensport.backend.providers.provider import Provider
from lensport.backend.providers.selection import open_provider
from lensport.bundle.folder import open_bundle
from lensport.cli.options import (
    BundleArgument,
    DecoderOption,
    DeviceIdOption,
    LowMemoryOption,
    ProviderOption,
    ThreadsOption,
)
from lensport.client.conformance import Verdict, check_server
from lensport.client.remote import Remote
from lensport.engine.runner import ModelRunner
from lensport.service.replay import ReplayResult, edit_fault, replay, replay_whole
from lensport.service.startup import why_portable
from lensport.terminal import note, printable

_SLOTS = 5


def verify(
    bundle: BundleArgument,
    provider: ProviderOption = "auto",
    device_id: DeviceIdOption = 0,
    threads: ThreadsOption = None,
    decoder: DecoderOption = "auto",
    low_memory: LowMemoryOption = None,
) -> None:
    """Check a bundle's hashes, and that this machine reproduces the PyTorch results stored in it."""
    options = BackendOptions(
        provider=provider, decoder=decoder, device_id=device_id, threads=threads, low_memory=low_memory
    )
    chosen, passed_over = open_provider(open_bundle(bundle), options)
    for reason in passed_over:
        note(f"Warning: {reason}")
    _report(_verdicts(chosen))


def _verdicts(provider: Provider) -> Iterator[Verdict]:
    """Of the fast path where the bundle has one. It is not replaced if it fails, as it would be in a server."""
    bundle, golden = provider.bundle, provider.bundle.golden
    yield Verdict("hashes", True, f"{len(bundle.manifest.lensport.files)} files, digest {bundle.digest}")
    context = max(len(case.token_ids) for case in golden.cases)
    backend = provider.portable(_SLOTS, context) if why_portable(provider) else provider.fused(_SLOTS, context)
    runner = ModelRunner(backend, bundle)
    where = f"{provider.execution_provider}, {'fused' if backend.fused else 'portable'}"

    def verdict(result: ReplayResult) -> Verdict:
        fault = result.fault(golden)
        found = fault or f"error {result.error:.2g}, tolerance {golden.tolerance:g}"
        return Verdict("replay", fault is None, f"{result.name} on {where}: {found}")

    for case in golden.cases:
        yield from map(verdict, replay(runner, bundle, case, backend.cache_size.slots))
    yield verdict(replay_whole(runner, bundle, golden.cases[-1]))
    if fault := edit_fault(runner):
        yield Verdict("edits", False, f"on {where}: {fault}")


def check(
    url: Annotated[str, typer.Argument(help="The server's address, before /v1/lens.")],
    token: Annotated[str | None, typer.Option(envvar="LENSPORT_TOKEN", help="The server's bearer token.")] = None,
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
