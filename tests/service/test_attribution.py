"""Every part of a logit equals the one from hooks on transformers' model, and the parts add up."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import lensport
from lensport.backend import attribution as backend
from tests.support import commands, tiny
from tests.support.attribution import HeldReadout, assert_equals_hooks
from tests.support.bundles import reseal
from tests.support.oracle import Oracle, rounded_oracle

PROMPT = "A prompt that runs well past the window, é 日."
TOKEN = 77
# One for each kind of block: biases and LayerNorm, parallel, windows and soft caps with sandwich norms, norms only
# after, multipliers, gates with recurrent heads and shared experts, sinks, and layer scalars.
KINDS = {"gpt2", "phi", "gemma2", "olmo2", "granite", "qwen3_5_moe", "gpt_oss", "gemma4"}
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in KINDS)) for name in tiny.NAMED | tiny.UNLISTED],
)
def test_parts_equal_those_from_hooks(family, model_of, bundle_of, monkeypatch):
    # The prompt then takes several chunks, and the state must carry from one to the next.
    monkeypatch.setattr(backend, "_CHUNK", 16)
    oracle = Oracle(model_of(family), bundle_of(family))
    with lensport.open(bundle_of(family)) as lens:
        for site, mode, position in ((1, "jacobian", -1), (-1, "logit", -3), (-1, "jacobian", 0)):
            found = lens.attribute(PROMPT, site=site, token_id=TOKEN, mode=mode, position=position, top_heads=16)
            assert found.head_readings
            assert_equals_hooks(found, oracle)


@pytest.mark.parametrize(("family", "bits"), [("qwen3", 8), ("gpt_oss", 4)])
def test_a_quantized_bundle_is_split_by_its_rounded_weights(family, bits, model_of, bundle_of):
    bundle = bundle_of(family, "--quantize", f"int{bits}")
    with lensport.open(bundle) as lens:
        found = lens.attribute(PROMPT, site=1, token_id=TOKEN, top_heads=8)
    assert_equals_hooks(found, rounded_oracle(model_of(family), bundle, bits))
    with pytest.raises(AssertionError):
        assert_equals_hooks(found, Oracle(model_of(family), bundle))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_16_bit_bundle_is_split_in_float32(dtype, model, bundle_of):
    bundle = bundle_of("qwen3", "--dtype", dtype)
    oracle = Oracle(model, bundle)
    for weight in oracle.model.parameters():
        if weight.ndim > 1:
            weight.copy_(weight.to(getattr(torch, dtype)))
    with lensport.open(bundle) as lens:
        assert_equals_hooks(lens.attribute(PROMPT, site=1, token_id=TOKEN, top_heads=8), oracle)


def test_a_further_lens_that_is_centred_adds_a_constant(model, bundle, tmp_path):
    commands.lensport("fit", model, *commands.QUICK_FIT, "--centering", "affine", "--out", tmp_path / "lens")
    commands.lensport("add-lens", bundle, f"centred={tmp_path / 'lens'}", "--out", tmp_path / "two")
    oracle = Oracle(model, bundle)
    with lensport.open(tmp_path / "two") as lens:
        plain, centred = (
            lens.attribute(PROMPT, site=1, token_id=TOKEN, lens=name, top_heads=2) for name in lens.lenses
        )
    assert_equals_hooks(plain, oracle)
    oracle.lens = load_file(tmp_path / "lens/transports.safetensors")
    assert_equals_hooks(centred, oracle)
    assert (plain.parts[-1].kind, centred.parts[-1].kind, centred.lens) == ("mlp", "constant", "centred")


def test_named_heads_come_first_and_then_the_largest_others(lens):
    found = lens.attribute(PROMPT, site=2, token_id=TOKEN, read_heads=[(2, 3), (0, 1)], top_heads=3, top_k=2)
    values = {(part.block, head): value for part in found.parts for head, value in enumerate(part.heads or [])}
    others = sorted(values.keys() - {(2, 3), (0, 1)}, key=lambda head: -abs(values[head]))
    assert [(each.block, each.head) for each in found.head_readings] == [(2, 3), (0, 1), *others[:3]]
    assert {len(each.top) for each in found.head_readings} == {2}


def test_a_bundle_without_the_graph_is_split_by_blocks(model_of, bundle_of, tmp_path):
    def forget_graph(manifest):
        del manifest["lensport"]["attribution"], manifest["lensport"]["files"]["attribution.onnx"]

    bundle = shutil.copytree(bundle_of("gemma2"), tmp_path / "bundle")
    reseal(bundle, forget_graph)
    with lensport.open(bundle) as lens:
        with pytest.warns(UserWarning, match="top_heads"):
            found = lens.attribute(PROMPT, site=1, token_id=TOKEN, position=-2, top_heads=1)
        with pytest.raises(lensport.LensportError, match="no attribution graph"):
            lens.attribute(PROMPT, site=1, token_id=TOKEN, read_heads=[(0, 0)])
    oracle = Oracle(model_of("gemma2"), bundle)
    residuals = oracle.residuals([token.id for token in found.tokens])
    first, second = (residual[-1].double() for residual in residuals[:2])
    readout = HeldReadout(oracle, found.site, "jacobian", [first, second])
    assert [(part.kind, part.block) for part in found.parts] == [("block", 0), ("block", 1)]
    expected = [readout(first)[TOKEN], readout(second - first)[TOKEN]]
    np.testing.assert_allclose([part.value for part in found.parts], expected, atol=1e-4)
    assert found.logit == pytest.approx(oracle.logits(found.site, "jacobian", residuals)[-1, TOKEN], abs=1e-4)
    assert found.logit != pytest.approx(found.uncapped_logit, abs=1e-3)


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("bundle-format-*")), ids=lambda path: path.name)
def test_a_released_bundle_gives_blocks_that_add_up_to_its_readout(folder):
    with lensport.open(folder) as lens:
        grid = lens.analyze(PROMPT, pinned_token_ids=[TOKEN], max_new_tokens=0, read_positions=[-1]).collect()
        for result in grid.tokens[-1].results:
            found = lens.attribute(PROMPT, site=result.site, mode=result.mode, token_id=TOKEN)
            assert found.logit == pytest.approx(result.pinned[0].logit, abs=1e-4)
            assert sum(part.value for part in found.parts) == pytest.approx(found.logit)
            assert [part.kind for part in found.parts].count("block") == lens.sites.index(result.site) + 1


def test_the_graph_loads_after_the_bundles_folder_is_gone(lens, scratch_bundle):
    with lensport.open(scratch_bundle) as opened:
        shutil.rmtree(scratch_bundle)
        assert opened.attribute(PROMPT, site=1, token_id=TOKEN) == lens.attribute(PROMPT, site=1, token_id=TOKEN)
