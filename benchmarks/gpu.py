"""Generation on a GPU with all sites and both lenses, through HTTP, against eager PyTorch in bfloat16."""

import argparse
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.serving import serving
from benchmarks.shapes import ARTIFACTS, SHAPES, bundle_of, model_of
from benchmarks.workload import Worker, print_table, prompt_ids, timed_request

PROMPT, CLIENTS = 16, 8


def served_rate(server, ids, clients, new_tokens):
    """Tokens a second over all the clients, their prompts' time included."""

    def request(client):
        return timed_request(server, input_token_ids=ids[client : client + PROMPT], max_new_tokens=new_tokens)

    with ThreadPoolExecutor(clients) as pool:
        start = time.perf_counter()
        generated = sum(len(timed.lines) - 3 - PROMPT for timed in pool.map(request, range(clients)))
        return generated / (time.perf_counter() - start)


def step_bytes(bundle):
    """What a step must read once: the blocks, the tied unembedding, and J."""
    patterns = ("decoder*.safetensors", "embeddings.safetensors", "transports.safetensors")
    return sum(path.stat().st_size for pattern in patterns for path in bundle.glob(pattern))


def measure(shape, options):
    """PyTorch goes first and then leaves, since the server sizes its cache from the memory that is free."""
    bundle = bundle_of(shape, "bfloat16", options.folder)
    ids, new_tokens, rounds = prompt_ids(bundle, PROMPT + CLIENTS), options.new_tokens, range(options.repeats + 1)
    with ExitStack() as stack:
        arguments = (bundle, options.provider, model_of(shape, options.folder), "bfloat16")
        pytorch = Worker(stack, sys.executable, "baseline_pytorch.py", *arguments)
        _, *seconds = (pytorch.ask(method="tuned", ids=ids[:PROMPT], new_tokens=new_tokens)["seconds"] for _ in rounds)
        card = pytorch.ask(method="card")
    with serving(bundle, "--provider", options.provider) as server:
        one, many = (median([served_rate(server, ids, n, new_tokens) for _ in rounds][1:]) for n in (1, CLIENTS))
        path = server.get("/v1/lens/manifest").json()["lensport"]["serving"]["path"]
    print(f"{shape} on {card['name']}, which reads {card['bandwidth'] / 1e9:.0f} GB/s: {path}", flush=True)
    theirs, floor = new_tokens / median(seconds), card["bandwidth"] / step_bytes(bundle)
    return [
        shape,
        f"{theirs:.0f}",
        f"{one:.0f}",
        f"{one / theirs:.1f}x",
        f"{many:.0f}",
        f"{many / one:.1f}x",
        f"{floor:.0f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["qwen3-0.6b", "qwen3-4b"])
    parser.add_argument("--provider", default="cuda", choices=["cuda", "cpu"], help="cpu only tries this script")
    parser.add_argument("--folder", type=lambda text: Path(text).resolve(), default=ARTIFACTS, help="for the models")
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if options.provider == "cuda":
        import torch

        if not torch.cuda.is_available():
            sys.exit("PyTorch finds no GPU: this benchmark needs one, and a CUDA build of torch")
    rows = [measure(shape, options) for shape in options.shapes]
    header = [
        "PyTorch",
        "lensport",
        "Ratio (target 4)",
        f"{CLIENTS} clients",
        "Over one (target 4)",
        "The card's floor",
    ]
    print_table([f"Tokens a second, {PROMPT} + {options.new_tokens}", *header], rows)


if __name__ == "__main__":
    main()
