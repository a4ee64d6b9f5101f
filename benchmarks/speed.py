"""lensport through HTTP against PyTorch in process and optimum's export, taking turns in one run."""

import argparse
import json
import os
import subprocess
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
from benchmarks.workload import hardware, print_table, prompt_ids, timed_request
from tests.support.bundles import manifest_of
from tests.support.commands import serving

PROMPT, NEW_TOKENS = 64, 32
# Seconds between turns, for the last contender's threads to stop spinning.
REST = 0.4


class Worker:
    def __init__(self, stack, python, script, bundle, device):
        start, quiet = time.perf_counter(), {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        command = [python, "-W", "ignore", Path(__file__).with_name(script), bundle, device]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = stack.enter_context(subprocess.Popen(command, text=True, env=os.environ | quiet, **pipes))
        if self.process.stdout.readline() != "ready\n":
            raise RuntimeError(f"{script} did not start")
        self.start_up = time.perf_counter() - start

    def ask(self, **request):
        time.sleep(REST)
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


def resident(process):
    return psutil.Process(process.pid).memory_info().rss / 1e6


def race(bundle, server, pytorch, optimum, gauge, repeats):
    """Median seconds by contender and tokens generated. The first round is a warm-up."""
    ids, times, generated = prompt_ids(bundle, PROMPT), defaultdict(list), set()

    def ours(name, new, **request):
        time.sleep(REST)
        timed = timed_request(server, input_token_ids=ids, max_new_tokens=new, **request)
        times[f"{name} first", new].append(timed.first_token)
        tokens = [json.loads(line)["id"] for line in timed.lines[2 + PROMPT : -1]]
        return {"seconds": timed.seconds, "generated": tokens}

    for _ in range(repeats + 1):
        for new in (0, NEW_TOKENS):
            answers = {method: pytorch.ask(method=method, ids=ids, new_tokens=new) for method in ("plain", "tuned")}
            answers["ours"] = ours("ours", new)
            gauge.sample()
            if new and optimum:
                answers["optimum"] = optimum.ask(method="generate", ids=ids, new_tokens=new)
                answers["bare"] = ours("bare", new, sites=[])
            for name, answer in answers.items():
                times[name, new].append(answer["seconds"])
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
        server = stack.enter_context(serving(bundle.resolve(), "--provider", options.provider))
        start_up, device = time.perf_counter() - start, "cuda" if "Provider CUDA" in server.log else "cpu"
        pytorch = Worker(stack, sys.executable, "baseline_pytorch.py", bundle, device)
        optimum = options.optimum and Worker(
            stack, options.optimum, "baseline_optimum.py", bundle, options.optimum_device
        )
        times = race(bundle, server, pytorch, optimum, gauge, options.repeats)
        rates = gauge.rates()
        tables["rates"].append(
            [name, *(f"{1e-9 * rate:.0f}" for rate in (2 * rates.float32, 2 * rates.int8, rates.bandwidth))]
        )
        for new in (0, NEW_TOKENS):
            plain, tuned, ours = (times[contender, new] for contender in ("plain", "tuned", "ours"))
            floors = [f"{floor_seconds(bundle, rates, PROMPT, new, int8=int8):.2f}" for int8 in (False, True)]
            cells = [
                *(f"{t:.2f}" for t in (plain, tuned, ours)),
                f"{tuned / ours:.2f}x",
                f"{times['ours first', new]:.2f}",
            ]
            tables["lenses"].append([f"{name}, {PROMPT} + {new}", *cells, *(floors if device == "cpu" else "--")])
        memory = [f"{resident(process):.0f}" for process in (server.process, pytorch.process)]
        tables["footprint"].append([name, f"{start_up:.1f}", f"{pytorch.start_up:.1f}", *memory])
        if optimum:
            theirs, bare, gap = (
                times["optimum", NEW_TOKENS],
                times["bare", NEW_TOKENS],
                logit_gap(bundle, server, optimum),
            )
            tables["optimum"].append([name, f"{theirs:.2f}", f"{bare:.2f}", f"{theirs / bare:.2f}x", f"{gap:.0e}"])
            if gap > 2e-3:
                raise RuntimeError(f"optimum's logits differ from ours by {gap:.2g} standard deviations")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", nargs="+", type=Path)
    parser.add_argument("--provider", default="auto", choices=["auto", "cuda", "cpu"])
    parser.add_argument("--optimum", help="the Python of an environment with optimum-onnx")
    parser.add_argument("--optimum-device", default="cpu", help="cuda needs onnxruntime-gpu in that environment")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    tables = defaultdict(list)
    for bundle in options.bundles:
        measure(bundle, options, tables)
    print(f"{hardware()}; provider {options.provider}; medians of {options.repeats}\n")
    header = ["Seconds", "Plain", "Tuned", "lensport", "Against tuned", "First line", "Float32 floor", "Int8 floor"]
    print_table(header, tables["lenses"])
    print_table([f"No lens, {PROMPT} + {NEW_TOKENS}", "optimum", "lensport", "Ratio", "Logit gap"], tables["optimum"])
    print_table(["", "Ready (s)", "PyTorch ready (s)", "Resident (MB)", "PyTorch resident (MB)"], tables["footprint"])
    print_table(["The machine, during", "Float32 GFLOP/s", "Int8 GOP/s", "GB/s"], tables["rates"])
    ours = install_megabytes("lensport", "onnxruntime-gpu" if options.provider == "cuda" else "onnxruntime")
    theirs = install_megabytes("torch", "transformers")
    print(f"Install: {ours:.0f} MB to serve; {theirs:.0f} MB for torch and transformers")


if __name__ == "__main__":
    main()
