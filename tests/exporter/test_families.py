"""Each family is right against plain PyTorch, or refused before any fit."""

import pytest
import transformers

import lensport
from tests.support import tiny
from tests.support.bundles import manifest_of
from tests.support.commands import QUICK_FIT, messages_of, refusal
from tests.support.commands import lensport as command
from tests.support.hub import mock_hub
from tests.support.oracle import Oracle, assert_matches, tokens_of
from tests.support.paths import open_on, tolerance_of

PROMPT = "A prompt that runs well past the window, é 日."
GEMMA3N = {"head_dim": 8, "num_kv_shared_layers": 0, "vocab_size_per_layer_input": 400, "laurel_rank": 4}
SLOW = {"starcoder2", "stablelm", "gpt_bigcode", "smollm3", "olmo", "glm4", "exaone4", "gptj", "gemma4_text"}
SLOW |= {"qwen3_next", "olmo_hybrid", "qwen2_moe", "olmoe", "granitemoe", "deepseek_v3", "lfm2"}


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in tiny.NAMED | tiny.UNLISTED]
)
def test_family_matches_pytorch(family, model_of, bundle_of):
    oracle = Oracle(model_of(family), bundle_of(family))
    with lensport.open(bundle_of(family)) as lens:
        plain = messages_of(lens, PROMPT, max_new_tokens=9)
        pinned = messages_of(lens, PROMPT, max_new_tokens=9, pinned_token_ids=[5, 300, 5], logprobs=True)
    ids = oracle.tokenizer(PROMPT).input_ids
    assert len(ids) > 2 * tiny.WINDOW
    for messages in (plain, pinned):
        assert [token["id"] for token in tokens_of(messages)] == oracle.greedy(ids, 9)
        assert_matches(oracle, messages)


def test_longrope_caps_the_context_and_says_so(bundle_of):
    assert manifest_of(bundle_of("phi3"))["lensport"]["context_length"] == 64
    assert "capped at 64 tokens" in (bundle_of("phi3") / "validation.json").read_text()


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("mixtral", {"hidden_act": "gelu"}, "not SwiGLU"),
        ("gemma3n_text", tiny.GROUPED | GEMMA3N, "its 3 blocks do not pass on one residual"),
        ("mamba", {"hidden_size": 32, "num_hidden_layers": 2}, "recurrent"),
        ("bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 4}, "attention"),
        ("bert", tiny.SHAPE, "attention"),
        ("opt", {"word_embed_proj_dim": 16}, "not a norm and one linear map"),
    ],
)
def test_other_models_are_refused_before_the_fit(family, settings, reason, tmp_path):
    model = tiny.save_model(tmp_path / "model", family, **settings)
    line = refusal("export", model, "--out", tmp_path / "out", *QUICK_FIT)
    assert "not supported" in line
    assert reason in line
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("jamba", {}, "recurrent"),
        ("bamba", {}, "recurrent"),
        ("llama4_text", {}, "experts interface"),
        ("llama", {"quantization_config": {"quant_method": "gptq", "bits": 4}}, "gptq"),
    ],
)
def test_what_the_config_rules_out_is_refused_before_any_weights_are_fetched(kind, settings, reason, tmp_path):
    transformers.AutoConfig.for_model(kind, **settings).save_pretrained(tmp_path / "model")
    (tmp_path / "model/model.safetensors").write_bytes(b"gigabytes")
    with mock_hub({"owner/model": tmp_path / "model"}, tmp_path):
        assert reason in refusal("export", "owner/model", "--out", tmp_path / "out")
    assert not list((tmp_path / "hf").rglob("*.safetensors"))


@pytest.mark.parametrize(("dtype", "loosest"), [("float16", 0.1), ("bfloat16", 0.5)])
def test_16_bits_agree_within_the_recorded_tolerance(dtype, loosest, model, bundle, bundle_of):
    half = bundle_of("qwen3", "--dtype", dtype)
    assert 2e-3 < tolerance_of(half) < loosest
    for path in ("fused", "portable", "gpu"):
        with open_on(path, half) as lens:
            assert_matches(Oracle(model, half), messages_of(lens, PROMPT, max_new_tokens=4), tolerance_of(half))
    for name in ("decoder.safetensors", "embeddings.safetensors"):
        assert (half / name).stat().st_size < 0.52 * (bundle / name).stat().st_size


def test_a_bfloat16_checkpoint_loses_nothing_on_a_cpu(model_of, bundle_of):
    half = bundle_of("gemma2", "--dtype", "bfloat16")
    with lensport.open(half) as lens:
        assert_matches(Oracle(model_of("gemma2"), half), messages_of(lens, PROMPT, max_new_tokens=4), 1e-4)


def test_float16_overflow_is_refused_and_bfloat16_holds_it(tmp_path):
    model = tiny.save_model(tmp_path / "model", "gemma3_text")
    tiny.scale_weight(model, "model.layers.1.mlp.up_proj.weight", 5e4)
    assert "overflow float16" in refusal("export", model, "--out", tmp_path / "out", "--dtype", "float16", *QUICK_FIT)
    command("export", model, "--out", tmp_path / "out", "--dtype", "bfloat16", *QUICK_FIT)
