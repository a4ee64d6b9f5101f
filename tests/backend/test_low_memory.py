"""The low-memory mode, export's validation and WebGPU hold no float32 copy of a 16-bit model."""

import json
from pathlib import Path

import pytest

import lensport
from lensport.backend.backend import BackendOptions
from lensport.backend.host import available_memory
from lensport.backend.providers.cpu import CpuProvider
from lensport.bundle.folder import open_bundle
from lensport.engine.runner import ModelRunner
from lensport_exporter.validation.emulation import EmulatedCuda, EmulatedWebGpu
from lensport_exporter.validation.parity import activations
from tests.support.bundles import backend_of
from tests.support.commands import messages_of, serving
from tests.support.oracle import Oracle, assert_matches
from tests.support.paths import tolerance_of


@pytest.mark.parametrize(
    ("kind", "path"),
    [(CpuProvider, "portable"), (CpuProvider, "fused"), (EmulatedCuda, "fused"), (EmulatedWebGpu, "fused")],
)
def test_weights_are_widened_only_as_they_are_used(kind, path, bundle_of, tmp_path, monkeypatch):
    bundle = open_bundle(bundle_of("qwen3", "--dtype", "float16" if kind is EmulatedWebGpu else "bfloat16"))
    provider, made = kind(bundle, BackendOptions(low_memory=True)), []
    create = provider.ort.InferenceSession

    def profiled(graph, options, **others):
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / graph.name)
        made.append((graph.name, create(graph, options, **others)))
        return made[-1][1]

    monkeypatch.setattr(provider.ort, "InferenceSession", profiled)
    backend = getattr(provider, path)(3, 8)
    activations(ModelRunner(backend, bundle), len(bundle.sites), [1, 2, 3], [])

    waiting, most, products = 0, 0, 0
    for session in (session for name, session in made if "decoder" in name or "fused" in name or "plain" in name):
        events = json.loads(Path(session.end_profiling()).read_text())
        for node in (event["args"] for event in events if event["name"].endswith("kernel_time")):
            # WebGPU's weights are inputs, which a profile does not count as parameters.
            is_weight = kind is EmulatedWebGpu or int(node["parameter_size"]) > 512
            if node["op_name"] == "Cast" and is_weight and int(node["output_size"]) > 4000:
                waiting += 1
            elif node["op_name"] in ("MatMul", "Gemm"):
                waiting, products = max(0, waiting - 1), products + 1
            most = max(most, waiting)
    assert products >= 12
    assert most == 1


def test_the_mode_is_taken_when_memory_is_short_and_gives_the_same_numbers(model, bundle_of, monkeypatch):
    bundle = bundle_of("qwen3", "--dtype", "bfloat16")
    request = {"max_new_tokens": 3, "pinned_token_ids": [5], "logprobs": True}
    with lensport.open(bundle) as usual:
        assert "low-memory" not in backend_of(usual).path
        expected = usual.analyze("Short of memory", **request).collect()
    monkeypatch.setattr("lensport.backend.providers.cpu.available_memory", lambda: 400_000)
    with pytest.warns(RuntimeWarning, match="--no-low-memory"), lensport.open(bundle) as short:
        assert "low-memory" in backend_of(short).path
        found = short.analyze("Short of memory", **request).collect()
        assert_matches(Oracle(model, bundle), messages_of(short, "Still right"), tolerance_of(bundle))
    assert found.top_logits == pytest.approx(expected.top_logits, abs=1e-4)
    with lensport.open(bundle, low_memory=False) as overridden:
        assert "low-memory" not in backend_of(overridden).path


def test_a_server_takes_the_mode_when_it_is_asked_to(bundle_of):
    with serving(bundle_of("qwen3", "--dtype", "bfloat16"), "--low-memory") as server:
        assert "low-memory" in server.get("/v1/lens/manifest").json()["lensport"]["serving"]["path"]


def test_a_containers_limit_bounds_the_available_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("lensport.backend.host._SYSFS", tmp_path)
    (tmp_path / "fs/cgroup").mkdir(parents=True)
    (tmp_path / "fs/cgroup/memory.max").write_text("max\n")
    assert available_memory() > 10**6
    (tmp_path / "fs/cgroup/memory.max").write_text("123456\n")
    assert available_memory() == 123456
