"""The real onnxruntime-gpu wheel over stub CUDA libraries. This proves placement and capture, and no arithmetic."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.bundles import manifest_of
from tests.support.commands import QUICK_FIT, lensport, serving
from tests.support.environments import ROOT, environment

HERE = Path(__file__).parent
ILLEGAL_IN_CAPTURE = r"Malloc|Alloc|Free|Synchronize|Query|HostFunc|Create|Mem(cpy|set)$"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.cuda,
    pytest.mark.skipif(sys.platform != "linux", reason="the stubs are ELF libraries"),
]


@pytest.fixture(scope="module")
def python(once):
    make = lambda folder: environment(folder, ROOT, "onnx", "onnxruntime-gpu==1.32.*")  # noqa: E731
    return once(make, "gpu") / "venv/bin/python"


@pytest.fixture(scope="module")
def over_stubs(python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stubs")
    subprocess.run([python, HERE / "stubs.py", folder], check=True)

    def run(*args, **variables):
        env = os.environ | {"LD_LIBRARY_PATH": str(folder)} | variables
        return subprocess.run([python, *args], timeout=120, env=env, capture_output=True, text=True)

    return run


def probe(over_stubs, *args, **variables):
    ran = over_stubs(HERE / "placement.py", *args, **variables)
    assert ran.returncode == 0, ran.stderr
    found = json.loads(ran.stdout)
    for name, graph in found["graphs"].items():
        assert graph["on_cuda"] > 0, name
        # Quantized experts have no float32 kernel on CUDA, so the portable decoder leaves them to the CPU.
        if name == "decoder.onnx" and any(node["op"] == "QMoE" for node in graph["on_cpu"]):
            continue
        assert not [node for node in graph["on_cpu"] + graph["copies"] if node["floats"]], name
    assert not found["seen"].get("empty_launches")
    return found


def assert_captured(found):
    assert found["captured"]["__cudaLaunchKernel"] > 0
    assert not [name for name in found["captured"] if re.search(ILLEGAL_IN_CAPTURE, name)]
    assert not found["seen"].get("host_copies_in_capture")
    for name in ("greedy", "sampled", "everything", "batch"):
        calls = found["steps"][name]["calls"]
        assert set(calls) == {"cudaGraphLaunch", "cudaMemcpyAsync", "cudaSetDevice", "cudaStreamSynchronize"}, name
        assert calls["cudaGraphLaunch"] <= 4 and calls["cudaStreamSynchronize"] == 1 and calls["cudaMemcpyAsync"] <= 3


@pytest.mark.parametrize("family", tiny.NAMED)
def test_a_bfloat16_step_is_four_graph_launches_and_nothing_else(family, over_stubs, bundle_of):
    assert_captured(probe(over_stubs, bundle_of(family, "--dtype", "bfloat16")))


@pytest.mark.parametrize(("family", "kind"), [("qwen3_5_moe", "int4"), ("gpt_oss", "int8"), ("glm4_moe", "int4")])
def test_quantized_weights_are_captured_too(family, kind, over_stubs, tmp_path):
    hidden = "intermediate_size" if family == "gpt_oss" else "moe_intermediate_size"
    model = tiny.save_model(tmp_path / "model", family, hidden_size=64, **{hidden: 64})
    lensport("export", model, "--out", tmp_path / "out", "--dtype", "bfloat16", "--quantize", kind, *QUICK_FIT)
    assert b"QMoE" in (tmp_path / "out/decoder.onnx").read_bytes()
    assert_captured(probe(over_stubs, tmp_path / "out"))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_nothing_the_size_of_the_vocabulary_comes_to_the_host(dtype, over_stubs, bundle_of):
    bundle = bundle_of("qwen3", "--dtype", dtype)
    found = probe(over_stubs, bundle)
    assert_captured(found)
    for name in ("greedy", "sampled", "everything", "edited"):
        assert 0 < found["steps"][name]["bytes_to_host"] < manifest_of(bundle)["tokenizer"]["vocabulary_size"]


def test_a_deep_model_with_wide_heads_is_captured_on_the_device_that_was_named(over_stubs, tmp_path):
    """Past 32 sites, and with the head width that takes CUDA's own attention kernels."""
    model = tiny.save_model(tmp_path / "model", "qwen3", num_hidden_layers=33, head_dim=128)
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        for block in range(33):
            tiny.scale_weight(model, f"model.layers.{block}.{name}.weight", 0.01)
    lensport("export", model, "--out", tmp_path / "out", "--dtype", "bfloat16", *QUICK_FIT)
    found = probe(over_stubs, tmp_path / "out", "1")
    assert_captured(found)
    assert not found["seen"].get("allocations_on_device_0")
    # A tenth is kept back and a step's tensors take 73 MB, which leaves 80 MB for slots of 26 MB.
    assert "3 cache slots" in probe(over_stubs, tmp_path / "out", STUB_FREE_BYTES="170000000")["path"]


def test_float32_takes_the_portable_path_on_the_device(over_stubs, bundle):
    found = probe(over_stubs, bundle)
    assert found["path"] == "portable decoder" and not found["captured"]


def test_a_device_that_is_not_there_is_named(over_stubs, bundle):
    assert "no device 2; CUDA finds 2" in over_stubs("-m", "lensport", "verify", bundle, "--device-id", "2").stderr


def test_serve_refuses_a_provider_whose_arithmetic_is_garbage(over_stubs, bundle_of):
    bundle = bundle_of("qwen3", "--dtype", "bfloat16")
    ran = over_stubs("-m", "lensport", "serve", bundle, "--port", "0", "--provider", "cuda")
    assert ran.returncode == 1
    assert "golden values failed on CUDAExecutionProvider" in ran.stderr.splitlines()[-1]


def test_without_cuda_libraries_cuda_is_refused_and_auto_says_what_it_got(python, bundle):
    command = [python, "-m", "lensport", "serve", bundle, "--port", "0", "--provider", "cuda"]
    with serving(bundle, python=python) as server:
        if "Provider CUDA" in server.log:
            pytest.skip("this machine has a working GPU")
        assert "not using CUDA" in server.log and "Provider CPUExecutionProvider" in server.log
    assert (
        "CUDA provider is not available" in subprocess.run(command, capture_output=True, text=True, timeout=120).stderr
    )
