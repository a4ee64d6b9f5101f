"""The host's share of a position, which is what a GPU waits for, on a model too thin to cost anything."""

import argparse
import json
import time
from statistics import median

from benchmarks.serving import serving
from benchmarks.shapes import bundle_of
from benchmarks.workload import hardware, print_table, prompt_ids, timed_request

PROMPT = 512


def seconds_to_dump(lines):
    messages = [json.loads(line) for line in lines[2:-1]]
    start = time.perf_counter()
    for message in messages:
        json.dumps(message)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    repeats = parser.parse_args().repeats
    bundle, rows = bundle_of("thin", "float32"), []
    with serving(bundle, "--provider", "cpu") as server:
        for name, extra in (("Plain", {}), ("With log-probabilities", {"logprobs": True})):
            request = {"input_token_ids": prompt_ids(bundle, PROMPT), "max_new_tokens": 0, **extra}
            runs = (timed_request(server, **request) for _ in range(repeats + 1))
            _, *pairs = ((timed.seconds, seconds_to_dump(timed.lines)) for timed in runs)
            ours, theirs = (1e6 * median(column) / PROMPT for column in zip(*pairs, strict=True))
            rows.append([name, f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}"])
    print(f"{hardware()}; medians of {repeats}\n")
    print_table(
        [f"Microseconds a position, of {PROMPT}", "Served over HTTP", "`json.dumps` of its line", "Ratio"], rows
    )


if __name__ == "__main__":
    main()
