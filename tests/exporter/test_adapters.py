"""An adapter is exported as the model that peft runs before any merge, or it is refused."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import lensport
from lensport_exporter.layers.widening import as_held
from lensport_exporter.model import adapter as merging
from tests.support import tiny
from tests.support.bundles import manifest_of
from tests.support.checkpoints import IDS, change_json, change_tensors, load, logits_of
from tests.support.commands import QUICK_FIT, messages_of, refusal
from tests.support.commands import lensport as command
from tests.support.hub import COMMIT, mock_hub
from tests.support.oracle import Oracle, assert_matches

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
WEIGHTS = "adapter_model.safetensors"


def causal(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def lora(*targets, **settings):
    return peft.LoraConfig(r=2, lora_alpha=3, lora_dropout=0.1, target_modules=list(targets), **settings)


def train(base, config, folder, **saving):
    """Saves an adapter with random weights, and gives peft's unmerged model."""
    torch.manual_seed(0)
    adapted = peft.get_peft_model(base, config)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder, **saving)
    return adapted.eval().requires_grad_(False)


def assert_loads_as(folder, adapted, ids=IDS):
    loaded = load(folder)
    torch.testing.assert_close(logits_of(loaded.structure.model, ids), logits_of(adapted, ids), atol=1e-4, rtol=0)
    return loaded


def test_an_adapter_on_a_tied_head_is_served_as_peft_runs_it_and_both_sources_are_pinned(model, tmp_path):
    adapted = train(causal(model), lora("v_proj", "down_proj", "lm_head"), tmp_path / "adapter").get_base_model()
    change_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path="owner/base")
    with mock_hub({"owner/base": model, "owner/adapter": tmp_path / "adapter"}, tmp_path):
        outcome = command("export", "owner/adapter", "--out", tmp_path / "out", *QUICK_FIT)
    assert "Warning from peft: Model has `tie_word_embeddings=True`" in outcome.err
    manifest, oracle = manifest_of(tmp_path / "out"), Oracle(model, tmp_path / "out")
    assert manifest["lensport"]["recipe"]["base_revision"] == manifest["model"]["revision"] == COMMIT
    assert {WEIGHTS, "base/model.safetensors"} < set(manifest["model"]["hf_files"])
    checks = {check["name"]: check for check in json.loads((tmp_path / "out/validation.json").read_text())["tests"]}
    assert 0 < checks["adapter_parity"]["measurements"]["rms_logit_error"] < 1e-5
    with lensport.open(tmp_path / "out") as lens:
        messages = messages_of(lens, "Adapted", max_new_tokens=2)
    with pytest.raises(AssertionError):
        assert_matches(oracle, messages)
    oracle.model, oracle.blocks = adapted, adapted.model.layers
    assert_matches(oracle, messages)


ADAPTERS = {
    "embeddings": ("qwen3", lambda: lora("embed_tokens")),
    "both": ("qwen3", lambda: lora("embed_tokens", "lm_head")),
    "kept tied": ("qwen3", lambda: lora("embed_tokens", ensure_weight_tying=True)),
    "whole head": ("qwen3", lambda: lora("q_proj", modules_to_save=["lm_head"])),
    "whole and tied": ("qwen3", lambda: lora("q_proj", modules_to_save=["embed_tokens"], ensure_weight_tying=True)),
    "tokens": ("qwen3", lambda: lora("q_proj", trainable_token_indices=[41, 50])),
    "scaled embeddings": ("gemma3_text", lambda: lora("embed_tokens", "q_proj")),
    "dora": ("qwen3", lambda: lora("q_proj", "lm_head", use_dora=True)),
    "patterns": (
        "gpt2",
        lambda: lora("c_attn", fan_in_fan_out=True, use_rslora=True, alpha_pattern={"1.attn.c_attn": 9}),
    ),
    "biases": ("gpt2", lambda: lora("c_fc", fan_in_fan_out=True, bias="all")),
    "experts": ("gpt_oss", lambda: lora("q_proj", target_parameters=["mlp.experts.down_proj"])),
    "ia3": ("qwen3", lambda: peft.IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"])),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_the_merged_model_has_pefts_logits(kind, model_of, tmp_path):
    family, make = ADAPTERS[kind]
    config = make()
    if kind == "experts":
        config.lora_dropout = 0
    assert_loads_as(tmp_path, train(causal(model_of(family)), config, tmp_path))


def test_for_a_16_bit_bundle_the_merge_is_held_in_16_bits_and_still_checked(tmp_path):
    base = tiny.save_model(tmp_path / "base", "gpt_oss", dtype="bfloat16", tie_word_embeddings=True)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "lm_head"], target_parameters=["mlp.experts.down_proj"])
    expected = logits_of(train(causal(base), config, tmp_path / "adapter"))
    loaded = load(tmp_path / "adapter", stored="bfloat16")
    assert {as_held(layer.weight).dtype for layer in loaded.structure.linears.values()} == {torch.bfloat16}
    assert 1e-4 < loaded.checks[0].measurements["rms_logit_error"] < 0.05
    assert (logits_of(loaded.structure.model) - expected).std() < 0.05 * expected.std()


def test_a_merge_that_changes_the_logits_is_refused(model, tmp_path, monkeypatch):
    train(causal(model), lora("lm_head"), tmp_path)
    monkeypatch.setattr(merging, "_untie_adapted", lambda _: None)
    with pytest.raises(lensport.LensportError, match="other logits once it is merged"):
        load(tmp_path)


def with_added_token(model, folder, **resizing):
    """The base, resized to a tokenizer with 7 more tokens, which is saved in the folder; and ids that use the last."""
    base, tokenizer = causal(model), transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens([f"<new{i}>" for i in range(7)])
    tokenizer.save_pretrained(folder)
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False, **resizing)
    return base, torch.tensor([[40, len(tokenizer) - 1, 41]])


@pytest.mark.parametrize(
    ("family", "settings", "multiple"),
    [
        ("olmo2", {"modules_to_save": ["embed_tokens", "lm_head"]}, None),
        ("qwen3", {"modules_to_save": ["embed_tokens", "lm_head"]}, 64),
        ("qwen3", {}, None),
        ("qwen3", {"trainable_token_indices": [3063, 3064]}, None),
    ],
)
def test_added_tokens_get_the_adapters_rows(family, settings, multiple, model_of, tmp_path):
    base, ids = with_added_token(model_of(family), tmp_path, pad_to_multiple_of=multiple)
    saving = {"save_embedding_layers": False} if "trainable_token_indices" in settings else {}
    loaded = assert_loads_as(tmp_path, train(base, lora("q_proj", **settings), tmp_path, **saving), ids)
    assert loaded.text.prompter.text_ids("<new6>") == [ids[0, 1]]


def test_a_vocabulary_may_also_shrink_to_its_tokenizer(model, tmp_path):
    base = causal(model)
    base.resize_token_embeddings(base.config.vocab_size - 5)
    assert_loads_as(tmp_path, train(base, lora("q_proj", "lm_head"), tmp_path))


def test_added_tokens_without_their_rows_are_refused(model_of, tmp_path):
    base, ids = with_added_token(model_of("olmo2"), tmp_path)
    config = lora("q_proj", trainable_token_indices=[int(ids[0, 1]) - 1, int(ids[0, 1])])
    train(base, config, tmp_path, save_embedding_layers=False)
    with pytest.raises(lensport.LensportError, match="does not hold their rows"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("family", "targets"),
    [("qwen3_5", "all-linear"), ("qwen3_5_moe", r".*language_model.*\.(q_proj|in_proj_qkv)|lm_head")],
)
def test_an_adapter_for_a_multimodal_wrapper_becomes_its_text_model(family, targets, model_of, tmp_path):
    wrapper = transformers.AutoModelForImageTextToText.from_pretrained(model_of(family))
    loaded = assert_loads_as(tmp_path, train(wrapper, peft.LoraConfig(r=2, target_modules=targets), tmp_path))
    assert type(loaded.structure.model).__name__.endswith("ForCausalLM")


def test_an_adapter_for_the_text_class_of_a_multimodal_checkpoint(model_of, tmp_path):
    assert_loads_as(tmp_path, train(causal(model_of("qwen3_5")), lora("q_proj", "in_proj_qkv"), tmp_path))


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model.", "model."])
def test_the_text_model_of_a_wrapper_has_had_three_names(prefix, model_of, tmp_path):
    pattern = "layers.1.self_attn.q_proj"
    config = lora("q_proj", alpha_pattern={f"model.language_model.{pattern}": 9})
    adapted = train(causal(model_of("gemma3")), config, tmp_path)
    tensors = {name: tensor for name, tensor in load_file(tmp_path / WEIGHTS).items() if "vision" not in name}
    save_file(
        {name.replace("model.language_model.", prefix): each for name, each in tensors.items()}, tmp_path / WEIGHTS
    )
    change_json(tmp_path / "adapter_config.json", alpha_pattern={prefix + pattern: 9})
    assert_loads_as(tmp_path, adapted)


def test_base_names_another_model_than_the_adapters_quantized_one(model, tmp_path):
    adapter, out = tmp_path / "adapter", tmp_path / "out"
    adapted = train(causal(model), lora("q_proj"), adapter).get_base_model()
    change_json(adapter / "adapter_config.json", base_model_name_or_path="owner/base-bnb-4bit", revision="v9")
    quantized = shutil.copytree(model, tmp_path / "quantized")
    change_json(quantized / "config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    with mock_hub({"owner/base-bnb-4bit": quantized, "owner/base": model}, tmp_path):
        line = refusal("export", adapter, "--base-revision", "main", "--out", out)
        assert "bitsandbytes" in line and "--base MODEL" in line
        command("export", adapter, "--base", "owner/base", "--out", out, *QUICK_FIT)
    recipe, oracle = manifest_of(out)["lensport"]["recipe"], Oracle(model, out)
    assert (recipe["base"], recipe["base_revision"]) == ("owner/base", COMMIT)
    oracle.model, oracle.blocks = adapted, adapted.model.layers
    with lensport.open(out) as lens:
        assert_matches(oracle, messages_of(lens, "Adapted", max_new_tokens=2))
    assert "is no adapter" in refusal("fit", model, "--base", model, "--out", tmp_path / "fit")


Q = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({Q: None}, "differ in 1 tensors"),
        ({Q.replace("layers.0", "layers.9"): torch.ones(2, 32)}, "layers.9"),
        ({Q: torch.ones(2, 16)}, "size mismatch for .*q_proj"),
        ({"base_model.model.score.weight": torch.ones(1, 32)}, "score"),
        ({"base_model.model.model.embed_tokens.weight": torch.ones(3063, 32)}, "ties it to"),
    ],
)
def test_an_adapter_that_fits_badly_is_refused(changes, cause, model, tmp_path):
    train(causal(model), lora("q_proj"), tmp_path, save_embedding_layers=True)
    change_tensors(tmp_path / WEIGHTS, changes)
    with pytest.raises(lensport.LensportError, match=f"can't be merged into its base: .*{cause}"):
        load(tmp_path)


def test_an_adapter_that_lies_beside_its_base_is_refused(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    train(causal(folder), lora("q_proj"), folder)
    assert "both a model and an adapter" in refusal("export", folder, "--out", tmp_path / "out")
