"""Tiny random models of real families, saved as a user's folder would be."""

import itertools
import string

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

WIDTH, DEPTH, WINDOW, CONTEXT = 32, 3, 7, 256
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content | trim }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SHAPE = {
    "hidden_size": WIDTH,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "max_position_embeddings": CONTEXT,
}
GROUPED = SHAPE | {"num_key_value_heads": 2}
SLIDING = GROUPED | {"sliding_window": WINDOW}
MIXED = ["sliding_attention", "full_attention", "sliding_attention"]
GEMMA = SLIDING | {"head_dim": 16, "query_pre_attn_scalar": 12, "layer_types": MIXED}
SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
GEMMA3 = GEMMA | {
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    }
}
BORROWING = SLIDING | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "head_dim": 8,
    "global_head_dim": 8,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 400,
}
GEMMA4_MIXTURE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e3, "short_factor": [1.0, 1.2, 1.4, 2.0], "long_factor": [4.0] * 4}
DELTA = GROUPED | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
AXES = {"rope_type": "default", "rope_theta": 1e3, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
ROUTED = {"num_local_experts": 4, "num_experts_per_tok": 2}
SMALL_EXPERTS = ROUTED | {"moe_intermediate_size": 16}
SHARED = SMALL_EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32}
GROUPS = SMALL_EXPERTS | {"num_local_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}

NAMED = {
    "gpt2": {"n_embd": WIDTH, "n_layer": DEPTH, "n_head": 4, "n_positions": CONTEXT},
    "gpt_neox": SHAPE | {"rotary_pct": 0.5},
    "llama": GROUPED
    | {"rope_parameters": SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "mistral": SLIDING,
    "qwen2": SLIDING
    | {"use_sliding_window": True, "layer_types": MIXED, "rope_parameters": SCALED | {"rope_type": "yarn"}},
    "qwen3": GROUPED | {"head_dim": 16, "tie_word_embeddings": True},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA3,
    "gemma3": GEMMA3,
    "phi3": SLIDING | {"original_max_position_embeddings": 64, "rope_parameters": LONGROPE},
    "olmo2": GROUPED,
    "granite": GROUPED
    | {"logits_scaling": 4.0, "embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.2},
    "qwen3_5_text": DELTA | {"rope_parameters": AXES},
    "qwen3_5_moe": DELTA | SHARED | {"rope_parameters": AXES},
    "qwen3_moe": GROUPED | SMALL_EXPERTS | {"head_dim": 16, "mlp_only_layers": [0]},
    "mixtral": SLIDING | ROUTED,
    "gpt_oss": SLIDING | ROUTED | {"head_dim": 16, "layer_types": MIXED, "intermediate_size": 32, "swiglu_limit": 1.5},
}
UNLISTED = {
    "qwen3_5": DELTA | {"rope_parameters": AXES},
    "mistral3": SLIDING | {"model_type": "mistral", "head_dim": 8},
    "qwen3_next": DELTA | SHARED,
    "olmo_hybrid": DELTA,
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention", "conv"], "block_auto_adjust_ff_dim": False},
    "qwen2_moe": GROUPED | SHARED,
    "olmoe": GROUPED | ROUTED,
    "granitemoe": GROUPED | ROUTED,
    "glm4_moe": GROUPED | GROUPS | {"head_dim": 16, "routed_scaling_factor": 2.5},
    "deepseek_v3": SHAPE | GROUPS | LATENT | {"num_key_value_heads": 4},
    "phi": SHAPE,
    "cohere": GROUPED | {"logit_scale": 0.3},
    "starcoder2": SLIDING,
    "stablelm": GROUPED | {"partial_rotary_factor": 0.5},
    "opt": SHAPE | {"ffn_dim": 48, "word_embed_proj_dim": WIDTH},
    "gpt_bigcode": {"n_embd": WIDTH, "n_layer": DEPTH, "n_head": 4, "n_positions": CONTEXT},
    "gptj": {"n_embd": WIDTH, "n_layer": DEPTH, "n_head": 4, "rotary_dim": 4},
    "smollm3": GROUPED | {"no_rope_layer_interval": 2},
    "olmo": GROUPED | {"clip_qkv": 1.0},
    "glm4": GROUPED | {"head_dim": 8},
    "exaone4": SLIDING | {"layer_types": MIXED},
    "gemma4_text": BORROWING,
    # As in the published mixture, the full layers have wider heads, whose keys are also their values.
    "gemma4": BORROWING
    | GEMMA4_MIXTURE
    | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 3.0}
    | {"global_head_dim": 16, "num_global_key_value_heads": 1, "attention_k_eq_v": True},
}
PATCHES = SHAPE | {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": WIDTH}
VISION = {
    "gemma3": PATCHES,
    "gemma4": SHAPE | {"num_hidden_layers": 1, "num_key_value_heads": 4, "head_dim": 8, "position_embedding_size": 8},
    "mistral3": PATCHES | {"model_type": "pixtral", "head_dim": 8},
    "qwen3_5": QWEN_VISION,
    "qwen3_5_moe": QWEN_VISION,
}
SENTENCEPIECE = {"llama", "mistral", "gemma2", "gemma3_text", "gemma3", "phi3"}


def byte_level_tokenizer(pairs):
    """Every byte, then `pairs` merged tokens, with no BOS added."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    letters = "Ġ" + string.ascii_letters + string.digits
    merges = list(itertools.islice(itertools.product(letters, letters[1:]), pairs))
    pieces = ["<s>", "</s>", *alphabet, *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentencepiece_tokenizer():
    """Llama 2's kind: byte fallback, a space put before the text, and a BOS."""
    merges = [("▁", letter) for letter in string.ascii_lowercase]
    pieces = ["<s>", "</s>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_letters]
    vocabulary = {piece: i for i, piece in enumerate([*pieces, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


def save_model(folder, family, *, seed=0, pairs=60, template=TEMPLATE, dtype="float32", shard="1GB", **changes):
    """Norms and biases are random too, and the embedding has five rows that no token owns."""
    backend = sentencepiece_tokenizer() if family in SENTENCEPIECE else byte_level_tokenizer(pairs)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    tokens = {"vocab_size": len(tokenizer) + 5, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    settings = (NAMED | UNLISTED).get(family, {}) | tokens | changes
    if family == "gemma4":
        # Its wrapper looks up the padding token in place of each image token.
        settings["pad_token_id"] = len(tokenizer) + 1
    if family in VISION:
        # As in the real checkpoints, the image token has a row in the embedding.
        images = {"vision_config": VISION[family], "image_token_index": len(tokenizer)}
        settings = {"text_config": settings} | images | ({"mm_tokens_per_image": 4} if family == "gemma3" else {})
    torch.manual_seed(seed)
    auto = transformers.AutoModelForImageTextToText if family in VISION else transformers.AutoModelForCausalLM
    model = auto.from_config(transformers.AutoConfig.for_model(family, **settings))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:
                weight.add_(0.25 * torch.randn_like(weight))
            else:
                weight.normal_(std=0.18)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 0.9)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
    return folder


def scale_weight(folder, name, factor):
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {name: tensors[name] * factor}, folder / "model.safetensors", {"format": "pt"})
