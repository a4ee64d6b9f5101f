"""Checkpoints load as they are published, and their revision covers exactly what is loaded."""

import io
import re
import shutil

import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file

import lensport
from lensport_exporter.layers.widening import as_held
from lensport_exporter.model.source import pin
from tests.support import tiny
from tests.support.checkpoints import change_json, change_tensors, load, logits_of
from tests.support.commands import QUICK_FIT, messages_of
from tests.support.commands import lensport as command
from tests.support.oracle import Oracle, assert_matches


@pytest.fixture
def folder(model, tmp_path):
    return shutil.copytree(model, tmp_path / "model")


def test_the_weights_that_are_hashed_are_those_that_are_loaded(model_of, tmp_path):
    folder = shutil.copytree(model_of("mistral"), tmp_path / "model")
    shutil.copy(tiny.save_model(tmp_path / "newer", "mistral", seed=1) / "model.safetensors", folder)
    loaded = load(folder)
    assert [name for name in loaded.source.files if name.endswith(".safetensors")] == ["model.safetensors"]
    assert torch.equal(loaded.structure.model.lm_head.weight, load_file(folder / "model.safetensors")["lm_head.weight"])
    assert "model-00001" in loaded.notes[0]


def test_blocks_that_the_config_leaves_out_are_refused(folder):
    change_json(folder / "config.json", num_hidden_layers=2, layer_types=["full_attention"] * 2)
    with pytest.raises(lensport.LensportError, match=r"no place for 11 tensors, model\.layers\.2"):
        load(folder)


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{UP}.bias": torch.ones(48)}, f"no place for the tensor {UP}.bias"),
        ({f"{UP}.weight_scale": torch.ones(1)}, "no place for .*weight_scale"),
        ({f"{UP}.lora_A.weight": torch.ones(2, 32)}, "no place for .*lora_A"),
        ({"score.weight": torch.ones(1, 32)}, "no place for .*score"),
        ({"norm.weight": torch.ones(32)}, "no place for the tensor norm.weight"),
        ({f"{UP}.weight": None}, f"lacks the tensor {UP}.weight"),
        ({f"{UP}.weight": torch.ones(40, 32)}, r"has shape \[40, 32\], but its config asks for \[48, 32\]"),
        ({f"{UP}.weight": torch.ones(48, 32, dtype=torch.int8)}, "holds integers"),
    ],
)
def test_a_tensor_that_is_not_used_as_it_is_meant_is_refused(changes, cause, folder):
    change_tensors(folder / "model.safetensors", changes)
    with pytest.raises(lensport.LensportError, match=cause):
        load(folder)


def test_a_tensor_with_two_values_in_two_shards_is_refused(model_of, tmp_path):
    folder = shutil.copytree(model_of("mistral"), tmp_path / "model")
    first, *_, last = sorted(folder.glob("*.safetensors"))
    name, tensor = next(iter(load_file(last).items()))
    change_tensors(first, {name: tensor + 1})
    with pytest.raises(lensport.LensportError, match="in two files"):
        load(folder)


@pytest.mark.parametrize(
    ("family", "names", "settings"),
    [
        ("gpt2", ["transformer.h.0.attn.bias", "transformer.h.0.attn.masked_bias", "v_head.summary.weight"], {}),
        ("gpt_neox", [f"gpt_neox.layers.0.attention.{name}" for name in ("bias", "rotary_emb.inv_freq")], {}),
        ("llama", [f"model.layers.0.self_attn.rotary_emb.{name}" for name in ("inv_freq", "cos_cached")], {}),
        ("qwen3_5", ["mtp.fc.weight", "mtp.layers.0.mlp.up_proj.weight"], {}),
        ("gemma3_text", ["vision_tower.vision_model.post_layernorm.bias", "model.embed_audio.embedding.weight"], {}),
        ("glm4_moe", ["model.layers.3.eh_proj.weight"], {"num_nextn_predict_layers": 1}),
    ],
)
def test_old_buffers_and_parts_that_never_run_on_text_change_nothing(family, names, settings, model_of, tmp_path):
    folder = shutil.copytree(model_of(family), tmp_path / "model")
    change_tensors(folder / "model.safetensors", dict.fromkeys(names, torch.ones(4)))
    change_json(folder / "config.json", **settings)
    expected = logits_of(transformers.AutoModelForCausalLM.from_pretrained(model_of(family)))
    torch.testing.assert_close(logits_of(load(folder).structure.model), expected, atol=1e-4, rtol=0)


def test_a_multimodal_checkpoint_may_lack_its_vision_tower(model_of, tmp_path):
    folder = shutil.copytree(model_of("gemma3"), tmp_path / "model")
    vision = [name for name in load_file(folder / "model.safetensors") if "vision" in name]
    change_tensors(folder / "model.safetensors", dict.fromkeys(vision))
    expected = logits_of(transformers.AutoModelForCausalLM.from_pretrained(model_of("gemma3")))
    torch.testing.assert_close(logits_of(load(folder).structure.model), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("factor", [1, 2])
def test_a_saved_head_is_used_even_if_the_config_ties_it(factor, folder):
    embeddings = load_file(folder / "model.safetensors")["model.embed_tokens.weight"].clone()
    change_tensors(folder / "model.safetensors", {"lm_head.weight": factor * embeddings})
    model = load(folder).structure.model
    assert torch.equal(model.lm_head.weight, factor * embeddings)
    assert torch.equal(model.get_input_embeddings().weight, embeddings)


def test_the_generation_config_gives_the_tokens_that_end_an_answer(folder):
    change_json(folder / "generation_config.json", eos_token_id=[7, 9])
    assert load(folder).text.prompter.rules.eos_ids == [1, 7, 9]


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


def test_a_16_bit_checkpoint_is_not_widened_in_memory_and_computes_in_float32(tmp_path):
    folder = tiny.save_model(tmp_path / "model", "qwen3_5_moe", dtype="bfloat16")
    structure, ids = load(folder).structure, list(range(40, 60))
    large = [structure.head.weight, *(layer.weight for layer in structure.linears.values())]
    large += [layer.gate_up for layer in structure.experts.values()]
    assert {as_held(weight).dtype for weight in large} == {torch.bfloat16}
    torch.testing.assert_close(structure.residuals(torch.tensor([ids]))[-1][0], Oracle(folder).residuals(ids)[-1])


def as_mxfp4(name, weight):
    """Random codes: two a byte, low half first, with a power of two for every 32 inputs."""
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.randint(16, weight.mT.shape).unflatten(-1, (-1, 32))
    exponents = torch.randint(-5, -3, codes.shape[:-1])
    packed = (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)
    meant = torch.cat([values, -values])[codes] * 2.0 ** exponents[..., None]
    return {f"{name}_blocks": packed, f"{name}_scales": (exponents + 127).to(torch.uint8)}, meant.flatten(-2).mT


def test_mxfp4_experts_are_widened_as_they_load(tmp_path):
    plain = tiny.save_model(tmp_path / "plain", "gpt_oss", dtype="bfloat16")
    published, stored = shutil.copytree(plain, tmp_path / "published"), {}
    meant = load_file(plain / "model.safetensors")
    for name, weight in meant.items():
        is_expert = re.search(r"experts.\w+_proj$", name)
        tensors, meant[name] = as_mxfp4(name, weight.float()) if is_expert else ({name: weight}, weight)
        stored |= tensors
    save_file({name: weight.contiguous().clone() for name, weight in meant.items()}, plain / "model.safetensors")
    save_file(stored, published / "model.safetensors")
    change_json(published / "config.json", quantization_config={"quant_method": "mxfp4"})
    command("export", published, "--out", tmp_path / "out", *QUICK_FIT)
    with lensport.open(tmp_path / "out") as lens:
        assert_matches(Oracle(plain, tmp_path / "out"), messages_of(lens, "Widened", max_new_tokens=2))
    loaded = load(published, stored="bfloat16")
    assert {as_held(layer.down).dtype for layer in loaded.structure.experts.values()} == {torch.bfloat16}
