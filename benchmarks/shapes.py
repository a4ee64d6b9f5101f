"""Random-weight models with the shapes of real ones, and a random lens for each. Nothing is downloaded."""

import itertools
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ARTIFACTS = Path(__file__).parents[1] / "artifacts"
_QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128}
_QWEN3 |= {"max_position_embeddings": 40960, "tie_word_embeddings": True}


def _sizes(width, hidden, blocks, heads):
    return {
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": blocks,
        "num_attention_heads": heads,
    }


_QWEN3_5 = _QWEN3 | {"model_type": "qwen3_5_text", "vocab_size": 248320, "num_key_value_heads": 2, "head_dim": 256}
_QWEN3_5 |= {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
# So small a vocabulary that a step's time is its blocks'.
_FEW_TOKENS = _QWEN3 | {"vocab_size": 512, "num_key_value_heads": 2}
_EXPERTS = {"model_type": "qwen3_moe", "num_local_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 512}
SHAPES = {
    "dense": _FEW_TOKENS | _sizes(1024, 4 * 512, 6, 8),
    "experts": _FEW_TOKENS | _sizes(1024, 4 * 512, 6, 8) | _EXPERTS,
    "qwen3.5-0.8b": _QWEN3_5 | _sizes(1024, 3584, 24, 8),
    "thin": _FEW_TOKENS | _sizes(16, 32, 28, 2) | {"head_dim": 8},
    "deep": _FEW_TOKENS | _sizes(16, 32, 64, 2) | {"head_dim": 8},
    "qwen3-0.6b": _QWEN3 | _sizes(1024, 3072, 28, 16),
    "qwen3-4b": _QWEN3 | _sizes(2560, 9728, 36, 32),
}


def model_of(shape, folder=ARTIFACTS):
    """The model's folder, with `lens.pt` inside. It is made once, by a process that then gives its memory back."""
    model = folder / f"{shape}-model"
    if not (model / "lens.pt").exists():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(_save, shape, model).result()
    return model


def export_command(model, bundle, dtype, *fit):
    """With no options for a `fit`, it takes the random lens."""
    lens = fit or ("--lens", model / "lens.pt")
    return [sys.executable, "-m", "lensport", "export", model, *lens, "--dtype", dtype, "--out", bundle]


def bundle_of(shape, dtype, folder=ARTIFACTS):
    bundle = folder / f"{shape}-{dtype}"
    if not bundle.exists():
        subprocess.run(export_command(model_of(shape, folder), bundle, dtype), check=True, stdout=subprocess.DEVNULL)
    return bundle


def _save(shape, folder):
    """The model has no EOS, so that every contender generates as many tokens as it is asked for."""
    import torch
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    config = transformers.AutoConfig.for_model(**SHAPES[shape], bos_token_id=None, eos_token_id=None)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pairs = list(itertools.product(alphabet, repeat=2))
    merges = (pairs + [(a + b, c) for a, b in pairs for c in "aei"])[: config.vocab_size - len(alphabet)]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate([*alphabet, *map("".join, merges)])}, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="2GB")
    width, blocks = config.hidden_size, list(range(config.num_hidden_layers - 1))
    lens = {block: (torch.eye(width) + torch.randn(width, width) / width**0.5).half() for block in blocks}
    torch.save({"J": lens, "n_prompts": 1, "source_layers": blocks, "d_model": width}, folder / "lens.pt")
