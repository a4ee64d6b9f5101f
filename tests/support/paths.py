"""Open a bundle on each of the paths that can serve it. The GPU's graphs run on the CPU, with its roundings."""

import json
from contextlib import ExitStack
from unittest import mock

import lensport
from lensport.backend.loading import Loader
from lensport_exporter.validation.emulation import EmulatingLoader


def open_on(path, bundle, **options):
    """`path` is fused, portable or gpu."""
    with ExitStack() as stack:
        if path == "portable":
            stack.enter_context(mock.patch.object(Loader, "why_not_fused", lambda _: "the test says so"))
        if path == "gpu":
            emulating = lambda bundle, device, **_: EmulatingLoader(bundle, device)  # noqa: E731
            stack.enter_context(mock.patch("lensport.service.startup.Loader", emulating))
        lens = lensport.open(bundle, **options)
    assert lens._backend.service.backend.fused == (path != "portable")
    return lens


def tolerance_of(bundle):
    return json.loads((bundle / "fixtures/golden.json").read_text())["tolerance"]
