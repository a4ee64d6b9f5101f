"""`lensport verify` and `lensport check`: a verdict a line, and exit status 1 if any fails."""

from collections.abc import Iterable
from contextlib import closing
from typing import Annotated

import typer

from lensport.backend.loading import load_graphs
from lensport.bundle.folder import open_bundle
from lensport.cli.options import BundleArgument, ProviderOption
from lensport.client.conformance import Verdict, check_server
from lensport.client.remote import Remote
from lensport.engine.engine import Engine
from lensport.service.replay import replay
from lensport.terminal import printable


def verify(bundle: BundleArgument, provider: ProviderOption = "auto") -> None:
    """Check a bundle's hashes, and replay PyTorch's golden values on this machine."""
    opened = open_bundle(bundle)
    verdicts = [Verdict("hashes", True, f"{len(opened.manifest.lensport.files)} files, digest {opened.digest}")]
    tolerance = opened.golden.tolerance
    with closing(Engine(opened, load_graphs(opened, provider))) as engine:
        for result in replay(engine, opened.golden.cases):
            found = result.failure or f"error {result.error:.2g}, tolerance {tolerance:g}"
            verdicts.append(
                Verdict(
                    "replay",
                    result.error <= tolerance,
                    f"{result.name} on {engine.graphs.device.provider}: {found}",
                )
            )
    _report(verdicts)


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
