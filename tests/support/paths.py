"""Open a bundle on each of the paths that can serve it. The GPUs' graphs run on the CPU, CUDA's with its roundings."""

import json
from contextlib import ExitStack
from unittest import mock

import lensport
from lensport_exporter.validation.emulation import EmulatedCuda, EmulatedWebGpu
from tests.support.bundles import backend_of

EMULATED = {"gpu": EmulatedCuda, "webgpu": EmulatedWebGpu}


def open_on(path, bundle, **options):
    """`path` is fused, portable, gpu or webgpu."""
    with ExitStack() as stack:
        if path in EMULATED:
            emulate = lambda bundle, options: (EMULATED[path](bundle, options), [])  # noqa: E731
            stack.enter_context(mock.patch("lensport.service.startup.open_provider", emulate))
        lens = lensport.open(bundle, decoder="portable" if path == "portable" else "auto", **options)
    assert backend_of(lens).fused == (path != "portable")
    return lens


def tolerance_of(bundle):
    return json.loads((bundle / "fixtures/golden.json").read_text())["tolerance"]
