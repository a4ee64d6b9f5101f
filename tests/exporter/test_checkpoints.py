"""Checkpoints load as they are published, and their revision covers exactly what is loaded."""

import io
import json
import re
import shutil

import peft
import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file

import lensport
from lensport_exporter.layers.widening import as_held
from lensport_exporter.model.loaded import load_pinned
from lensport_exporter.model.source import pin
from tests.support import tiny
from tests.support.bundles import manifest_of
from tests.support.commands import QUICK_FIT, messages_of, refusal
from tests.support.commands import lensport as command
from tests.support.hub import COMMIT, mock_hub
from tests.support.oracle import Oracle, assert_matches


@pytest.fixture
def folder(model, tmp_path):
    return shutil.copytree(model, tmp_path / "model")


def load(folder):
    return load_pinned(pin(str(folder), None), add_bos=False)


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_weights_that_are_hashed_are_those_that_are_loaded(model_of, tmp_path):
    folder = shutil.copytree(model_of("mistral"), tmp_path / "model")
    shutil.copy(tiny.save_model(tmp_path / "newer", "mistral", seed=1) / "model.safetensors", folder)
    loaded = load(folder)
    assert [name for name in loaded.source.files if name.endswith(".safetensors")] == ["model.safetensors"]
    assert torch.equal(loaded.structure.model.lm_head.weight, load_file(folder / "model.safetensors")["lm_head.weight"])
    assert "model-00001" in loaded.notes[0]


def test_tensors_that_the_config_leaves_out_are_named(folder):
    change_json(folder / "config.json", num_hidden_layers=2, layer_types=["full_attention"] * 2)
    assert "layers.2" in load(folder).notes[0]


def test_a_licence_may_be_a_list(folder):
    (folder / "README.md").write_text(
        "---\nlicense:\n- mit\n- apache-2.0\n---\nlicense: no", "utf-8-sig", newline="\r\n"
    )
    assert pin(str(folder), None).license == ["mit", "apache-2.0"]


def test_a_lone_sentencepiece_model_is_the_tokenizer(model_of, tmp_path):
    folder = shutil.copytree(model_of("llama"), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    rules = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    text, trained = "the cat sat on the mat", io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([text]), model_writer=trained, vocab_size=275, **rules
    )
    (folder / "tokenizer.model").write_bytes(trained.getvalue())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    expected = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue()).encode(text)
    assert load(folder).text.prompter.text_ids(text) == expected


def save_adapter(base, folder, name):
    """Gives the adapted model, unmerged."""
    config = peft.LoraConfig(r=2, lora_alpha=1, target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    torch.manual_seed(0)
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    change_json(folder / "adapter_config.json", base_model_name_or_path=name)
    return adapted.eval().requires_grad_(False).get_base_model()


def test_an_adapter_is_merged_into_its_base_and_both_are_pinned(model, tmp_path):
    adapted = save_adapter(model, tmp_path / "adapter", "owner/base")
    with mock_hub({"owner/base": model, "owner/adapter": tmp_path / "adapter"}, tmp_path):
        command("export", "owner/adapter", "--out", tmp_path / "out", *QUICK_FIT)
    manifest, oracle = manifest_of(tmp_path / "out"), Oracle(model, tmp_path / "out")
    assert manifest["lensport"]["recipe"]["base_revision"] == manifest["model"]["revision"] == COMMIT
    assert {"adapter_model.safetensors", "base/model.safetensors"} < set(manifest["model"]["hf_files"])
    with lensport.open(tmp_path / "out") as lens:
        messages = messages_of(lens, "Adapted", max_new_tokens=2)
    with pytest.raises(AssertionError):
        assert_matches(oracle, messages)
    oracle.model, oracle.blocks = adapted, adapted.model.layers
    assert_matches(oracle, messages)


def test_an_adapter_that_fits_badly_or_lies_beside_its_base_is_refused(model, folder, tmp_path):
    save_adapter(model, adapter := tmp_path / "adapter", str(model))
    tensors = load_file(adapter / "adapter_model.safetensors")
    for changed in (
        dict(list(tensors.items())[1:]),
        {k.replace("layers.2", "layers.9"): v for k, v in tensors.items()},
    ):
        save_file(changed, adapter / "adapter_model.safetensors")
        assert "can't be merged" in refusal("export", adapter, "--out", tmp_path / "out")
    save_adapter(model, folder, str(folder))
    assert "both a model and an adapter" in refusal("export", folder, "--out", tmp_path / "out")


def test_a_16_bit_checkpoint_is_not_widened_in_memory_and_computes_in_float32(tmp_path):
    folder = tiny.save_model(tmp_path / "model", "qwen3_5_moe", dtype="bfloat16")
    structure, ids = load(folder).structure, list(range(40, 60))
    large = [structure.head.weight, *(layer.weight for layer in structure.linears.values())]
    large += [layer.gate_up for layer in structure.experts.values()]
    assert {as_held(weight).dtype for weight in large} == {torch.bfloat16}
    torch.testing.assert_close(structure.residuals(torch.tensor([ids]))[-1][0], Oracle(folder).residuals(ids)[-1])


def as_fp8(name, weight):
    """Blocks of 16 by 16. Gives the stored tensors, and the weight that they stand for."""
    blocks = weight.unflatten(1, (-1, 16)).unflatten(0, (-1, 16))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    stored = (blocks / scales).to(torch.float8_e4m3fn)
    tensors = {name: stored.reshape(weight.shape), f"{name}_scale_inv": scales[:, 0, :, 0].contiguous()}
    return tensors, (stored.float() * scales).reshape(weight.shape)


def as_mxfp4(name, weight):
    """Random codes: two a byte, low half first, with a power of two for every 32 inputs."""
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.randint(16, weight.mT.shape).unflatten(-1, (-1, 32))
    exponents = torch.randint(-5, -3, codes.shape[:-1])
    packed = (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)
    meant = torch.cat([values, -values])[codes] * 2.0 ** exponents[..., None]
    return {f"{name}_blocks": packed, f"{name}_scales": (exponents + 127).to(torch.uint8)}, meant.flatten(-2).mT


@pytest.mark.parametrize(
    ("family", "pattern", "convert", "config"),
    [
        ("qwen3_moe", r"_proj.weight$", as_fp8, {"quant_method": "fp8", "weight_block_size": [16, 16]}),
        ("gpt_oss", r"experts.\w+_proj$", as_mxfp4, {"quant_method": "mxfp4"}),
    ],
    ids=["fp8", "mxfp4"],
)
def test_quantized_checkpoints_are_widened_as_they_load(family, pattern, convert, config, tmp_path):
    plain = tiny.save_model(tmp_path / "plain", family, dtype="bfloat16")
    published, stored = shutil.copytree(plain, tmp_path / "published"), {}
    meant = load_file(plain / "model.safetensors")
    for name, weight in meant.items():
        tensors, meant[name] = convert(name, weight.float()) if re.search(pattern, name) else ({name: weight}, weight)
        stored |= tensors
    save_file({name: weight.contiguous().clone() for name, weight in meant.items()}, plain / "model.safetensors")
    save_file(stored, published / "model.safetensors")
    change_json(published / "config.json", quantization_config=config)
    command("export", published, "--out", tmp_path / "out", *QUICK_FIT)
    with lensport.open(tmp_path / "out") as lens:
        assert_matches(Oracle(plain, tmp_path / "out"), messages_of(lens, "Widened", max_new_tokens=2))
    loaded = load_pinned(pin(str(published), None), add_bos=False, stored="bfloat16")
    assert {as_held(layer.down).dtype for layer in loaded.structure.experts.values()} == {torch.bfloat16}
