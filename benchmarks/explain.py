"""What attribution costs a server: at start-up when nobody asks for it, and for prompts of growing length."""

import argparse
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import psutil

import lensport
from benchmarks.serving import manifest_of, serving
from benchmarks.workload import hardware, print_table, prompt_ids, timed_request
from lensport.bundle import fingerprints, layout
from lensport_exporter.atomic import link_or_copy


def without_graph(bundle, folder):
    manifest = manifest_of(bundle)
    del manifest["lensport"]["attribution"], manifest["lensport"]["files"][layout.ATTRIBUTION]
    for name in manifest["lensport"]["files"]:
        link_or_copy(bundle / name, folder / name)
    (folder / layout.MANIFEST).write_text(json.dumps(manifest))
    (folder / layout.DIGEST).write_bytes(layout.digest_line(fingerprints.of_file(folder / layout.MANIFEST)))
    return folder


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def private_megabytes(process):
    """Without the pages of mapped files, which the system can drop at any time."""
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 1e6


def start_up(bundle):
    with serving(bundle, "--provider", "cpu") as server:
        process = psutil.Process(server.process.pid)
        return cpu_seconds(process), private_megabytes(process)


def attribute(server, token_ids):
    """Its CPU seconds, and the most memory that it added."""
    process, peak = psutil.Process(server.process.pid), 0
    seconds, before = cpu_seconds(process), private_megabytes(process)
    with ThreadPoolExecutor(1) as pool, lensport.open(server.url) as lens:
        task = pool.submit(lens.attribute, input_token_ids=token_ids, site=-2, token_id=token_ids[0], top_heads=5)
        while not task.done():
            peak = max(peak, private_megabytes(process))
            time.sleep(0.02)
        task.result()
    return cpu_seconds(process) - seconds, peak - before


def short_requests(server, bundle, going_on):
    """The median seconds of another client's short requests, sent while `going_on(those so far)` holds."""
    seconds = []
    while not seconds or going_on(seconds):
        seconds.append(timed_request(server, input_token_ids=prompt_ids(bundle, 8), max_new_tokens=4).seconds)
    return median(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=lambda text: Path(text).resolve())
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--lengths", type=int, nargs="+", default=[16, 512, 1024, 2048])
    options = parser.parse_args()
    bundle = options.bundle
    print(f"{hardware()}; start-ups are medians of {options.repeats}\n")
    with tempfile.TemporaryDirectory() as folder:
        bundles = {"With the graph": bundle, "Without it": without_graph(bundle, Path(folder))}
        turns = [[start_up(each) for each in bundles.values()] for _ in range(options.repeats)]
    rows = [
        [name, *(f"{median(column):.1f}" for column in zip(*runs, strict=True))]
        for name, runs in zip(bundles, zip(*turns, strict=True), strict=True)
    ]
    print_table(["Start-up", "CPU seconds", "Private MB"], rows)
    with serving(bundle, "--provider", "cpu") as server, ThreadPoolExecutor(1) as pool:
        process, rows = psutil.Process(server.process.pid), []
        idle = private_megabytes(process)
        for length in options.lengths:
            seconds, peak = attribute(server, prompt_ids(bundle, length))
            rows.append([length, f"{seconds:.1f}", f"{peak:.0f}", f"{private_megabytes(process) - idle:.0f}"])
        print_table(["Tokens", "CPU seconds", "Peak MB added", "MB kept since start-up"], rows)
        alone = short_requests(server, bundle, lambda seconds: len(seconds) < 5)
        task = pool.submit(attribute, server, prompt_ids(bundle, 1024))
        beside = short_requests(server, bundle, lambda _: not task.done())
        print(f"Another client's short request takes {alone:.2f} s alone, and {beside:.2f} s during an attribution.")


if __name__ == "__main__":
    main()
