"""Every FP8 layout loads as its weights times their scales, even where a matrix's sides don't fit the block."""

import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import lensport
from lensport_exporter.layers.widening import as_held
from tests.support import tiny
from tests.support.checkpoints import change_json, change_tensors, load, logits_of
from tests.support.commands import QUICK_FIT, messages_of
from tests.support.commands import lensport as command
from tests.support.oracle import Oracle, assert_matches

ALL = 10**6
# The models' sides are 16, 32, 48 and 64. So the last of these blocks is short, though their count divides the side.
BLOCK = [20, 28]


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float"} | weights}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


def modelopt(algorithm):
    return {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm}}


def quark(dtype):
    return {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": dtype, "qscheme": "per_channel"}}}


def exponents(scales):
    return (scales.log2() + 127).to(torch.uint8)


# Each layout's block, the name of its scales, how it stores them, and its config.
LAYOUTS = {
    "blocks": (BLOCK, ".weight_scale_inv", None, {"quant_method": "fp8", "weight_block_size": BLOCK}),
    "undeclared blocks": ([32, 32], ".weight_scale_inv", None, {"quant_method": "fp8"}),
    "mistral": ([ALL, ALL], ".qscale_weight", torch.squeeze, {"quant_method": "fp8", "weight_block_size": None}),
    "deepseek": (
        BLOCK,
        ".scale",
        lambda s: s.to(torch.float8_e8m0fnu),
        {"quant_method": "fp8", "weight_block_size": BLOCK},
    ),
    "mxfp8": ([1, 32], ".weight_scale_inv", exponents, {"quant_method": "mxfp8", "weight_block_size": [1, 32]}),
    "autofp8": ([ALL, ALL], ".weight_scale", torch.squeeze, {"quant_method": "fp8", "activation_scheme": "static"}),
    "fbgemm": ([1, ALL], ".weight_scale", None, {"quant_method": "fbgemm_fp8"}),
    "quark": ([1, ALL], ".weight_scale", torch.flatten, quark("fp8_e4m3")),
    "compressed matrix": ([ALL, ALL], ".weight_scale", torch.flatten, compressed(strategy="tensor")),
    "compressed rows": ([1, ALL], ".weight_scale", torch.Tensor.bfloat16, compressed(strategy="channel")),
    "compressed groups": ([1, 28], ".weight_scale", None, compressed(strategy="group", group_size=28)),
    "compressed blocks": (BLOCK, ".weight_scale", None, compressed(strategy="block", block_structure=BLOCK)),
    "modelopt matrix": ([ALL, ALL], ".weight_scale", torch.squeeze, modelopt("FP8")),
    "modelopt rows": ([1, ALL], ".weight_scale", torch.flatten, modelopt("FP8_PER_CHANNEL_PER_TOKEN")),
    "modelopt blocks": ([32, 32], ".weight_scale", lambda s: s[:, None, :, None], modelopt("FP8_PB_WO")),
}


def quantized(weight, block):
    """The FP8 matrix, its scales, and the weight that they stand for. The scales are random powers of two."""
    starts = [range(0, side, size) for side, size in zip(weight.shape, block, strict=True)]
    scales = 2.0 ** torch.randint(-8, -2, (len(starts[0]), len(starts[1])))
    spread = torch.empty(weight.shape)
    for i, row in enumerate(starts[0]):
        for j, column in enumerate(starts[1]):
            spread[row : row + block[0], column : column + block[1]] = scales[i, j]
    stored = (weight / spread).to(torch.float8_e4m3fn)
    return stored, scales, stored.float() * spread


def save_fp8(plain, tmp_path, layout):
    """Gives the FP8 model's folder, and that of the float model that it stands for."""
    block, suffix, store, config = LAYOUTS[layout]
    published, meant = (shutil.copytree(plain, tmp_path / name) for name in ("published", "meant"))
    tensors, weights = {}, {}
    torch.manual_seed(0)
    for name, weight in load_file(plain / "model.safetensors").items():
        if layer := re.fullmatch(r"(.+_proj)\.weight", name):
            tensors[name], scales, weights[name] = quantized(weight, block)
            tensors[layer[1] + suffix] = store(scales) if store else scales
            tensors[f"{layer[1]}.input_scale"] = torch.tensor(0.1)
    change_tensors(published / "model.safetensors", tensors | {"model.layers.0.self_attn.k_scale": torch.tensor(0.1)})
    change_tensors(meant / "model.safetensors", weights)
    if "producer" in config:
        (published / "hf_quant_config.json").write_text(json.dumps(config))
    else:
        change_json(published / "config.json", quantization_config=config)
    return published, meant


def assert_loads_as(published, meant):
    expected = logits_of(transformers.AutoModelForCausalLM.from_pretrained(meant, dtype=torch.float32))
    torch.testing.assert_close(logits_of(load(published).structure.model), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_weight_is_its_stored_value_times_its_scale(layout, model_of, tmp_path):
    assert_loads_as(*save_fp8(model_of("qwen3_moe"), tmp_path, layout))


@pytest.mark.parametrize(
    ("block", "suffix", "store"),
    [
        (BLOCK, "_scale_inv", torch.clone),
        ([ALL, ALL], "_weight_scale", torch.flatten),
        ([ALL, 1], "_scale", torch.clone),
    ],
    ids=["blocks", "experts", "columns"],
)
def test_stacked_experts_have_scales_of_their_own(block, suffix, store, model_of, tmp_path):
    published, meant = (shutil.copytree(model_of("gpt_oss"), tmp_path / name) for name in ("published", "meant"))
    for name, stack in load_file(meant / "model.safetensors").items():
        if stack.ndim == 3:
            stored, scales, weight = map(torch.stack, zip(*(quantized(each, block) for each in stack), strict=True))
            change_tensors(published / "model.safetensors", {name: stored, name + suffix: store(scales)})
            change_tensors(meant / "model.safetensors", {name: weight})
    change_json(published / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": BLOCK})
    assert_loads_as(published, meant)


def test_an_fp8_checkpoint_is_served_and_is_held_in_16_bits_for_a_16_bit_bundle(tmp_path):
    plain = tiny.save_model(tmp_path / "plain", "qwen3_moe", dtype="bfloat16")
    published, meant = save_fp8(plain, tmp_path, "compressed blocks")
    command("export", published, "--out", tmp_path / "out", *QUICK_FIT)
    with lensport.open(tmp_path / "out") as lens:
        assert_matches(Oracle(meant, tmp_path / "out"), messages_of(lens, "Widened", max_new_tokens=2))
    experts = load(published, stored="bfloat16").structure.experts.values()
    assert {as_held(layer.down).dtype for layer in experts} == {torch.bfloat16}


LAYER = "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{LAYER}.weight_scale": None}, "has no scales"),
        ({f"{LAYER}.weight_scale": torch.ones(2, 4)}, r"scales of shape \[2, 4\]"),
        ({f"{LAYER}.weight_scale_inv": torch.ones(1)}, f"no place for the tensor {LAYER}.weight_scale,"),
        ({f"{LAYER}.weight_zero_point": torch.ones(4, 2)}, "no place for .*weight_zero_point"),
        ({f"{LAYER}.pre_quant_scale": torch.ones(32)}, "no place for .*pre_quant_scale"),
        ({f"{LAYER}.weight": torch.ones(64, 32)}, "no place for .*weight_scale"),
    ],
)
def test_scales_that_cannot_be_applied_are_refused(changes, cause, model, tmp_path):
    published, _ = save_fp8(model, tmp_path, "compressed blocks")
    change_tensors(published / "model.safetensors", changes)
    with pytest.raises(lensport.LensportError, match=cause):
        load(published)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (compressed(type="int"), "int8"),
        (compressed(num_bits=4), "float4"),
        (compressed() | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "rotates"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        (quark("int8"), "Quark"),
        ({"load_in_4bit": True}, "bitsandbytes"),
    ],
)
def test_other_quantization_is_refused_by_its_config(config, cause, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    change_json(folder / "config.json", quantization_config=config)
    with pytest.raises(lensport.LensportError, match=cause):
        load(folder)
