"""The real onnxruntime-gpu wheel over stub CUDA libraries. This proves placement, and no arithmetic."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.commands import serving
from tests.support.environments import ROOT, environment

HERE = Path(__file__).parent
pytestmark = [
    pytest.mark.slow,
    pytest.mark.cuda,
    pytest.mark.skipif(sys.platform != "linux", reason="the stubs are ELF libraries"),
]


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return environment(tmp_path_factory.mktemp("gpu"), ROOT, "onnx", "onnxruntime-gpu==1.32.*") / "python"


@pytest.fixture(scope="module")
def over_stubs(python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stubs")
    subprocess.run([python, HERE / "stubs.py", folder], check=True)
    options = {"env": os.environ | {"LD_LIBRARY_PATH": str(folder)}, "capture_output": True, "text": True}
    return lambda *args: subprocess.run([python, *args], timeout=120, **options)


@pytest.mark.parametrize(
    "export", [*((family,) for family in tiny.NAMED), ("qwen3", "--dtype", "float16")], ids=" ".join
)
def test_only_integer_arithmetic_is_left_on_the_cpu(export, over_stubs, bundle_of):
    ran = over_stubs(HERE / "placement.py", bundle_of(*export))
    assert ran.returncode == 0, ran.stderr
    found = json.loads(ran.stdout)
    assert found["provider"] == "CUDAExecutionProvider"
    for name, graph in found["graphs"].items():
        assert graph["on_cuda"] > 0, name
        assert not [node for node in graph["on_cpu"] + graph["copies"] if node["floats"]], name
    assert found["prompt"] == {"devices": ["cuda"], "top": [2 * tiny.DEPTH * 9, 8]}
    assert found["step"] == {"devices": ["cuda"], "top": [2 * tiny.DEPTH, 8]}
    assert 0 < found["calls"]["cudaStreamSynchronize"] <= 4


def test_serve_refuses_a_provider_whose_arithmetic_is_garbage(over_stubs, bundle):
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
