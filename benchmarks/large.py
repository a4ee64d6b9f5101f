"""Export and serve a model with the shape of Qwen3-0.6B and random bfloat16 weights: time, size and peak memory."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from benchmarks.workload import hardware, print_table, prompt_ids, timed_request
from tests.support.commands import serving

SHAPE = {
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": True,
}


def save_model(folder):
    """Gives the number of parameters. The tokenizer has a token for nearly every row."""
    import itertools

    import torch
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pairs = list(itertools.product(alphabet, repeat=2))
    merges = pairs + list(itertools.islice(((a + b, c) for a, b in pairs for c in "aeiou"), 85800))
    pieces = ["<|endoftext|>", *alphabet, *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=pieces[0]).save_pretrained(folder)
    torch.manual_seed(0)
    model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**SHAPE))
    model.bfloat16().save_pretrained(folder, max_shard_size="500MB")
    return model.num_parameters()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model, bundle = Path(scratch, "model"), Path(scratch, "bundle")
        with ProcessPoolExecutor(1) as pool:
            parameters = pool.submit(save_model, model).result()
        fit = ["--prompts", "1", "--max-seq-len", "20"]
        start = time.perf_counter()
        export = subprocess.Popen(
            [sys.executable, "-m", "lensport", "export", model, "--out", bundle, "--dtype", options.dtype, *fit]
        )
        _, status, usage = os.wait4(export.pid, 0)
        if status:
            sys.exit("the export failed")
        exported, sizes = time.perf_counter(), {path.name: path.stat().st_size for path in bundle.rglob("*")}
        with serving(bundle) as server:
            ready = time.perf_counter() - exported
            timed = timed_request(server, input_token_ids=prompt_ids(bundle, 16), max_new_tokens=8)
            resident = psutil.Process(server.process.pid).memory_info().rss
    aside = sizes["tokenizer.json"] + sizes["screen.safetensors"]
    allowed = parameters * (4 if options.dtype == "float32" else 2) + sizes["transports.safetensors"]
    rows = {
        "Float32 weights": f"{4e-9 * parameters:.2f} GB",
        "Export, with a fit of one 20-token prompt": f"{exported - start:.0f} s",
        "Export's peak resident memory": f"{usage.ru_maxrss * 1024e-9:.2f} GB",
        "Bundle": f"{1e-9 * sum(sizes.values()):.2f} GB",
        "Bundle without tokenizer and screen, over weights and lens": f"{(sum(sizes.values()) - aside) / allowed:.3f}",
        "Server ready": f"{ready:.0f} s",
        "Request of 16 + 8 tokens, all sites": f"{timed.seconds:.1f} s",
        "Server's resident memory": f"{1e-9 * resident:.2f} GB",
    }
    print_table([hardware(), options.dtype], rows.items())


if __name__ == "__main__":
    main()
