"""A quantized bundle is PyTorch's model with the same rounded weights, and says how far that is from the original."""

import json

import pytest

import lensport
from tests.support.commands import messages_of
from tests.support.oracle import Oracle, assert_matches, rounded_oracle
from tests.support.paths import open_on, tolerance_of

PROMPT = "Rounded weights, the same lens."


@pytest.mark.parametrize(("family", "bits"), [("qwen3", 4), ("qwen3", 8), ("qwen3_5_moe", 4), ("gpt_oss", 4)])
def test_it_matches_pytorch_with_the_same_rounded_weights(family, bits, model_of, bundle_of):
    bundle = bundle_of(family, "--quantize", f"int{bits}")
    oracle = rounded_oracle(model_of(family), bundle, bits)
    with lensport.open(bundle) as lens:
        # For 8-bit weights the fast path rounds its inputs too.
        assert_matches(oracle, messages_of(lens, PROMPT, max_new_tokens=4), 2e-3 if bits == 4 else tolerance_of(bundle))
    with open_on("portable", bundle) as lens:
        messages = messages_of(lens, PROMPT, max_new_tokens=4)
    assert_matches(oracle, messages)
    with pytest.raises(AssertionError):
        assert_matches(Oracle(model_of(family), bundle), messages)


def test_only_the_blocks_shrink_and_the_shift_is_reported(bundle, bundle_of):
    shifts = []
    for kind, share in (("int8", 0.33), ("int4", 0.2)):
        small = bundle_of("qwen3", "--quantize", kind)
        assert (small / "decoder.safetensors").stat().st_size < share * (bundle / "decoder.safetensors").stat().st_size
        for name in ("embeddings.safetensors", "transports.safetensors"):
            assert (small / name).read_bytes() == (bundle / name).read_bytes()
        tests = {test["name"]: test for test in json.loads((small / "validation.json").read_text())["tests"]}
        shifts.append(tests["quantization_shift"]["measurements"]["rms_logit_shift"])
        assert f"With {kind} weights" in (small / "README.md").read_text()
    # Its steps are 16 times as large.
    assert 8 < shifts[1] / shifts[0] < 32
