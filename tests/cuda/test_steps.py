"""What a card sees of a server's steps: where nodes run, and that all is tuned and captured at start-up."""

import pytest

from tests.cuda.simulation import MARKS
from tests.support import tiny
from tests.support.bundles import manifest_of
from tests.support.commands import QUICK_FIT, lensport
from tests.support.environments import ROOT

pytestmark = MARKS
# The events of a capture, and those with which a kernel times its own variants.
START_UP_ONLY = {"capture", "cudaEventRecord", "cudaEventElapsedTime"}


def assert_placed(found):
    for name, graph in found["graphs"].items():
        assert graph["on_cuda"] > 0, name
        # Quantized experts have no float32 kernel on CUDA, so the portable decoder leaves them to the CPU.
        if name == "decoder.onnx" and any(node["op"] == "QMoE" for node in graph["on_cpu"]):
            continue
        assert not [node for node in graph["on_cpu"] + graph["copies"] if node["floats"]], name


def assert_replayed(found, *, edits=True):
    assert not found["start_up"]["faults"] and not found["serving"]["faults"]
    assert found["start_up"]["counts"]["captured kernel"] > 0
    # In mode 1, no other thread's call can break a capture.
    assert [word for word in found["start_up"]["details"] if word.startswith("mode_")] == ["mode_1"]
    assert not START_UP_ONLY & set(found["serving"]["counts"])
    for name, step in found["steps"].items():
        if edits or name not in ("steered", "edited"):
            counts = step["counts"]
            assert set(counts) == {"replay", "to_device", "to_host", "wait"}, name
            assert counts["replay"] <= 4 and counts["to_device"] <= 2 and counts["to_host"] == counts["wait"] == 1, name


@pytest.mark.parametrize("family", tiny.NAMED)
def test_a_generation_step_is_four_graph_launches_edited_or_not(family, card, bundle_of):
    found = card.drive(bundle_of(family, "--dtype", "bfloat16"), "--then", "heavy", "placement")
    assert_placed(found)
    assert_replayed(found)


@pytest.mark.parametrize(("family", "kind"), [("qwen3_5_moe", "int4"), ("gpt_oss", "int8"), ("glm4_moe", "int4")])
def test_quantized_experts_are_tuned_at_start_up(family, kind, card, tmp_path):
    hidden = "intermediate_size" if family == "gpt_oss" else "moe_intermediate_size"
    model = tiny.save_model(tmp_path / "model", family, hidden_size=64, **{hidden: 64})
    lensport("export", model, "--out", tmp_path / "out", "--dtype", "bfloat16", "--quantize", kind, *QUICK_FIT)
    assert b"QMoE" in (tmp_path / "out/decoder.onnx").read_bytes()
    found = card.drive(tmp_path / "out", "--then", "heavy", "placement")
    assert found["start_up"]["counts"]["cudaEventElapsedTime"] > 0
    assert_placed(found)
    assert_replayed(found)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_nothing_the_size_of_the_vocabulary_comes_to_the_host(dtype, card, bundle_of):
    bundle = bundle_of("qwen3", "--dtype", dtype)
    found = card.drive(bundle, architecture=90)
    assert_replayed(found)
    for name in ("greedy", "sampled", "everything", "edited"):
        assert 0 < found["steps"][name]["bytes_to_host"] < manifest_of(bundle)["tokenizer"]["vocabulary_size"]


def test_a_deep_model_with_wide_heads_is_captured_on_the_device_that_was_named(card, tmp_path):
    """Past 32 sites, and with the head width that takes CUDA's own attention kernels."""
    model = tiny.save_model(tmp_path / "model", "qwen3", num_hidden_layers=33, head_dim=128)
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        for block in range(33):
            tiny.scale_weight(model, f"model.layers.{block}.{name}.weight", 0.01)
    lensport("export", model, "--out", tmp_path / "out", "--dtype", "bfloat16", *QUICK_FIT)
    found = card.drive(tmp_path / "out", "--device-id", 1)
    assert_replayed(found)
    assert "on_device_0" not in found["start_up"]["details"] + found["serving"]["details"]


def test_a_released_bundles_unedited_steps_are_replayed(card):
    assert_replayed(card.drive(ROOT / "tests/fixtures/bundle-format-2-hybrid"), edits=False)


def test_float32_and_a_user_who_asks_get_the_portable_decoder(card, bundle, bundle_of):
    found = card.drive(bundle, "--then", "placement")
    assert_placed(found)
    for each in (found, card.drive(bundle_of("qwen3", "--dtype", "bfloat16"), "--decoder", "portable")):
        assert each["path"] == "portable decoder"
        assert "capture" not in each["start_up"]["counts"] and not each["serving"]["faults"]
