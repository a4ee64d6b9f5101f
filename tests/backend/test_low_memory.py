"""Export's validation, and CUDA's portable path, can't hold a float32 copy of a 16-bit model."""

import json
from pathlib import Path

import pytest

from lensport.backend.loading import Loader, open_device
from lensport.bundle.folder import open_bundle
from lensport.engine.runner import ModelRunner
from lensport_exporter.validation.emulation import EmulatingLoader
from lensport_exporter.validation.parity import activations


@pytest.mark.parametrize("path", ["portable", "for_cpu", "emulated"])
def test_weights_are_widened_only_as_they_are_used(path, bundle_of, tmp_path, monkeypatch):
    bundle = open_bundle(bundle_of("qwen3", "--dtype", "bfloat16"))
    device, made = open_device(bundle, "cpu"), []
    create = device.ort.InferenceSession

    def profiled(graph, options, **others):
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / graph.name)
        made.append((graph.name, create(graph, options, **others)))
        return made[-1][1]

    monkeypatch.setattr(device.ort, "InferenceSession", profiled)
    if path == "emulated":
        backend = EmulatingLoader(bundle, device).fused(3, 8)
    else:
        backend = getattr(Loader(bundle, device, low_memory=True), path)(3, 8)
    activations(ModelRunner(backend, bundle), len(bundle.sites), [1, 2, 3], [])

    waiting, most, products = 0, 0, 0
    for session in (session for name, session in made if "decoder" in name or "fused" in name):
        events = json.loads(Path(session.end_profiling()).read_text())
        for node in (event["args"] for event in events if event["name"].endswith("kernel_time")):
            if node["op_name"] == "Cast" and int(node["parameter_size"]) > 512:
                waiting += 1
            elif node["op_name"] in ("MatMul", "Gemm"):
                waiting, products = max(0, waiting - 1), products + 1
            most = max(most, waiting)
    assert products >= 12
    assert most == 1
