"""Cards that can't serve a bundle, and one that fails while it does."""

import subprocess

import pytest

from tests.cuda.simulation import MARKS
from tests.support.commands import serving

pytestmark = MARKS


@pytest.mark.parametrize(
    ("family", "dtype", "architecture", "words"),
    [
        ("qwen3", "bfloat16", 100, "no kernels for this GPU's architecture, sm100"),
        ("qwen3", "float16", 70, "no kernels for this GPU's architecture, sm70"),
        ("qwen3", "bfloat16", 75, "bfloat16 needs sm80 or later, and this GPU is sm75; export with --dtype float16"),
        ("mixtral", "bfloat16", 75, "a mixture of experts needs sm80 or later"),
    ],
)
def test_an_architecture_without_kernels_is_refused_by_name(family, dtype, architecture, words, card, bundle_of):
    assert words in card.drive(bundle_of(family, "--dtype", dtype), architecture=architecture)["refusal"]


@pytest.mark.parametrize("architecture", [75, 80, 86, 120])
def test_each_listed_architecture_has_every_kernel_that_is_launched(architecture, card, bundle_of):
    found = card.drive(bundle_of("qwen3", "--dtype", "float16"), architecture=architecture)
    assert found["path"].startswith("fused") and not found["start_up"]["faults"] + found["serving"]["faults"]


def test_after_a_fatal_error_the_stream_ends_with_it_and_health_fails(card, bundle_of):
    found = card.drive(bundle_of("qwen3", "--dtype", "bfloat16"), "--then", "break")
    last = found["lines"][-1]
    assert (last["kind"], last["fault"]) == ("error", "fatal") and "illegal memory access" in last["message"]
    status, body = found["health"]
    assert status == 503 and "must be restarted" in body


def test_a_device_that_is_not_there_is_named(card, bundle):
    assert "no device 2; CUDA finds 2" in card.run("-m", "lensport", "verify", bundle, "--device-id", 2).stderr


def test_serve_refuses_a_provider_whose_arithmetic_is_garbage(card, bundle_of):
    bundle = bundle_of("qwen3", "--dtype", "bfloat16")
    ran = card.run("-m", "lensport", "serve", bundle, "--port", 0, "--provider", "cuda")
    assert ran.returncode == 1
    assert "golden values failed on CUDAExecutionProvider" in ran.stderr.splitlines()[-1]


def test_without_cuda_libraries_cuda_is_refused_and_auto_says_what_it_got(card, bundle):
    with serving(bundle, python=card.python) as server:
        if "Provider CUDA" in server.log:
            pytest.skip("this machine has a working GPU")
        assert "not using CUDA" in server.log and "Provider CPUExecutionProvider" in server.log
    command = [card.python, "-m", "lensport", "serve", bundle, "--port", "0", "--provider", "cuda"]
    refused = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "CUDA provider is not available" in refused.stderr
