"""On the CPU: lensport through HTTP against PyTorch in process and optimum's export, taking turns in one run."""

import argparse
import json
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from benchmarks.floor import Gauge, floor_seconds
from benchmarks.footprint import install_megabytes
from benchmarks.serving import manifest_of, serving
from benchmarks.workload import REST, Worker, hardware, print_table, prompt_ids, timed_request

PROMPT, NEW_TOKENS, PINS = 64, 32, 4
# Tokens generated, and whether log-probabilities and pins are asked for.
REQUESTS = [(new, pinned) for pinned in (False, True) for new in (0, NEW_TOKENS)]


def resident(process):
    return psutil.Process(process.pid).memory_info().rss / 1e6


def race(bundle, server, pytorch, optimum, gauge, repeats):
    """Median seconds by contender and request. The first round is a warm-up."""
    ids, times, generated = prompt_ids(bundle, PROMPT), defaultdict(list), set()

    def ours(new, **request):
        time.sleep(REST)
        timed = timed_request(server, input_token_ids=ids, max_new_tokens=new, **request)
        tokens = [json.loads(line)["id"] for line in timed.lines[2 + PROMPT : -1]]
        return {"seconds": timed.seconds, "first": timed.first_token, "generated": tokens}

    for _ in range(repeats + 1):
        for new, pinned in REQUESTS:
            pins = ids[1 : 1 + PINS * pinned]
            answers = {
                name: pytorch.ask(method=name, ids=ids, new_tokens=new, pins=pins) for name in ("plain", "tuned")
            }
            answers["ours"] = ours(new, pinned_token_ids=pins, logprobs=pinned)
            times["first", new, pinned].append(answers["ours"]["first"])
            gauge.sample()
            if not new and not pinned:
                answers["logprobs"] = ours(new, logprobs=True)
            if new and optimum and not pinned:
                answers["optimum"] = optimum.ask(method="generate", ids=ids, new_tokens=new)
                answers["bare"] = ours(new, sites=[])
            for name, answer in answers.items():
                times[name, new, pinned].append(answer["seconds"])
                generated.add(tuple(answer["generated"]))
    if len(generated) != 2 or max(map(len, generated)) != NEW_TOKENS:
        raise RuntimeError(f"the contenders did not all generate the same {NEW_TOKENS} tokens: {generated}")
    return {key: median(values[1:]) for key, values in times.items()}


def logit_gap(bundle, server, optimum):
    """The largest difference between our last site and optimum's logits, in standard deviations."""
    ids, last = prompt_ids(bundle, PROMPT), manifest_of(bundle)["sites"][-1]["id"]
    lines = server.analyze(input_token_ids=ids, max_new_tokens=0, sites=[last], modes=["logit"])[2:-1]
    tops = [line["results"][0]["top"] for line in lines]
    theirs = optimum.ask(method="logits", ids=ids, at=[[entry["id"] for entry in top] for top in tops])
    errors = np.abs(np.array(theirs["logits"]) - [[entry["logit"] for entry in top] for top in tops]).max(1)
    return (errors / theirs["spread"]).max()


def measure(bundle, options, tables):
    name, gauge = manifest_of(bundle)["model"]["repo_id"].split("/")[-1], Gauge()
    with ExitStack() as stack:
        start = time.perf_counter()
        server = stack.enter_context(serving(bundle.resolve(), "--provider", "cpu"))
        start_up = time.perf_counter() - start
        pytorch = Worker(stack, sys.executable, "baseline_pytorch.py", bundle, "cpu")
        optimum = options.optimum and Worker(stack, options.optimum, "baseline_optimum.py", bundle, "cpu")
        times = race(bundle, server, pytorch, optimum, gauge, options.repeats)
        rates = gauge.rates()
        tables["rates"].append(
            [name, *(f"{1e-9 * rate:.0f}" for rate in (2 * rates.float32, 2 * rates.int8, rates.bandwidth))]
        )
        for new, pinned in REQUESTS:
            plain, tuned, ours, first = (times[each, new, pinned] for each in ("plain", "tuned", "ours", "first"))
            floor = floor_seconds(bundle, rates, PROMPT, new, int8=not pinned)
            request = f"{name}, {PROMPT} + {new}" + f", log-probabilities and {PINS} pins" * pinned
            seconds = [f"{each:.2f}" for each in (plain, tuned, ours, floor, first)]
            tables["lenses"].append([request, *seconds[:3], f"{min(plain, tuned) / ours:.2f}x", *seconds[3:]])
        without, with_logprobs = times["ours", 0, False], times["logprobs", 0, False]
        tables["logprobs"].append([name, f"{without:.2f}", f"{with_logprobs:.2f}", f"{with_logprobs / without:.2f}"])
        memory = [f"{resident(process):.0f}" for process in (server.process, pytorch.process)]
        tables["footprint"].append([name, f"{start_up:.1f}", f"{pytorch.start_up:.1f}", *memory])
        if optimum:
            theirs, bare, gap = (
                times["optimum", NEW_TOKENS, False],
                times["bare", NEW_TOKENS, False],
                logit_gap(bundle, server, optimum),
            )
            tables["optimum"].append([name, f"{theirs:.2f}", f"{bare:.2f}", f"{theirs / bare:.2f}x", f"{gap:.0e}"])
            if gap > 2e-3:
                raise RuntimeError(f"optimum's logits differ from ours by {gap:.2g} standard deviations")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", nargs="+", type=Path)
    parser.add_argument("--optimum", help="the Python of an environment with optimum-onnx")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    tables = defaultdict(list)
    for bundle in options.bundles:
        measure(bundle, options, tables)
    print(f"{hardware()}; medians of {options.repeats}\n")
    header = ["Seconds", "Plain", "Tuned", "lensport", "Against the quicker", "Floor", "First line"]
    print_table(header, tables["lenses"])
    print_table([f"Seconds, {PROMPT} + 0", "Plain", "With log-probabilities", "Ratio"], tables["logprobs"])
    print_table([f"No lens, {PROMPT} + {NEW_TOKENS}", "optimum", "lensport", "Ratio", "Logit gap"], tables["optimum"])
    print_table(["", "Ready (s)", "PyTorch ready (s)", "Resident (MB)", "PyTorch resident (MB)"], tables["footprint"])
    print_table(["The machine, during", "Float32 GFLOP/s", "Int8 GOP/s", "GB/s"], tables["rates"])
    ours = install_megabytes("lensport", "onnxruntime")
    theirs = install_megabytes("torch", "transformers")
    print(f"Install: {ours:.0f} MB to serve; {theirs:.0f} MB for torch and transformers")


if __name__ == "__main__":
    main()
