"""How long a patching map takes, against a plain PyTorch loop with hooks, and whether the two maps are equal.

The loop makes one forward pass for each block and position. It has SDPA, no autograd and no cache to fill, and it
unembeds only the last position. Both contenders run in this process, by turns.
"""

import argparse
import time
import uuid
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np
import torch
import transformers

import lensport
from benchmarks.serving import serving
from benchmarks.workload import REST, hardware, print_table

# Each pair has 10 tokens for SmolLM2. No position of the second can be skipped, so it is lensport's worst case.
CASES = {
    "The prompts differ from position 6": (
        "Most people who live near the Louvre usually speak",
        "Most people who live near the Kremlin usually speak",
        " French",
        " Russian",
    ),
    "The prompts differ from position 0": (
        "Paris is a city where most of the people speak",
        "John is a city where most of the people speak",
        " French",
        " English",
    ),
}


@torch.inference_mode()
def plain_loop(model, clean, corrupted, target, versus):
    """`[positions, blocks]`"""
    blocks = next(module for module in model.base_model.children() if isinstance(module, torch.nn.ModuleList))

    def value(ids):
        logits = model(torch.tensor([ids]), use_cache=False, logits_to_keep=1).logits[0, -1]
        return float(logits[target] - logits[versus])

    residuals = []
    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_hook(lambda _block, _args, output: residuals.append(output)))
        clean_value = value(clean)
    corrupted_value = value(corrupted)
    shares = np.zeros((len(corrupted), len(blocks)))
    for position, index in np.ndindex(shares.shape):

        def patch(_block, _args, output, position=position, index=index):
            output[0, position] = residuals[index][0, position]

        with blocks[index].register_forward_hook(patch):
            shares[position, index] = (value(corrupted) - corrupted_value) / (clean_value - corrupted_value)
    return shares


def lensport_map(lens, clean, corrupted, target, versus):
    """A salt of its own keeps a repeat from using what the last one left in the prefix cache."""
    inputs = [{"input_token_ids": ids} for ids in (clean, corrupted)]
    return lens.trace(*inputs, target, versus, cache_salt=uuid.uuid4().hex, progress=False).shares


def timed(clock, method, *arguments):
    time.sleep(REST)
    start = clock()
    shares = method(*arguments)
    return clock() - start, shares


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=lambda text: Path(text).resolve())
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="For a busy machine: one thread, and no server.")
    options = parser.parse_args()
    clock, rows = time.process_time if options.cpu_time else time.perf_counter, []
    with ExitStack() as stack:
        lens = stack.enter_context(lensport.open(options.bundle, threads=1 if options.cpu_time else None))
        info = lens.manifest["model"]
        model = transformers.AutoModelForCausalLM.from_pretrained(
            info["repo_id"], revision=info["revision"], dtype="float32", attn_implementation="sdpa"
        )
        contenders = {"PyTorch loop": (plain_loop, model), "lensport": (lensport_map, lens)}
        if options.cpu_time:
            torch.set_num_threads(1)
        else:
            remote = stack.enter_context(lensport.open(stack.enter_context(serving(options.bundle)).url))
            contenders["lensport, through HTTP"] = (lensport_map, remote)
        for name, (clean, corrupted, target, versus) in CASES.items():
            prompts = [[token.id for token in lens.tokenize(prompt=prompt)] for prompt in (clean, corrupted)]
            case = (*prompts, lens.token_id(target), lens.token_id(versus))
            turns = [[timed(clock, *each, *case) for each in contenders.values()] for _ in range(options.repeats)]
            plain, *ours = (median(seconds for seconds, _ in own) for own in zip(*turns, strict=True))
            expected, *found = (shares for _, shares in turns[0])
            times = [f"{plain:.1f} s", *(f"{seconds:.1f} s ({plain / seconds:.1f}x)" for seconds in ours)]
            rows.append([name, expected.size, *times, f"{np.abs(np.array(found) - expected).max():.0e}"])
    print(f"{hardware()}; {'CPU time, ' * options.cpu_time}medians of {options.repeats}\n")
    print_table(["Case", "Cells", *contenders, "Largest gap in a share"], rows)


if __name__ == "__main__":
    main()
