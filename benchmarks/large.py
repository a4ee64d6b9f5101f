"""Export and serve random bfloat16 weights of a real model's shape, with a given lens: time, size and peak memory."""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.serving import serving
from benchmarks.shapes import SHAPES, export_command, model_of
from benchmarks.workload import TEXT, hardware, print_table, prompt_ids, timed_request


def gigabytes(paths):
    return f"{1e-9 * sum(path.stat().st_size for path in paths):.2f} GB"


def peak_anonymous_bytes(command):
    """Sampled every 20 ms. Mapped files are left out, since the system takes their pages back when it needs them."""
    peak, process = 0, subprocess.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            memory = psutil.Process(process.pid).memory_info()
            peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.02)
    if process.returncode:
        sys.exit("the command failed")
    return peak


def mean_field_options(corpus):
    corpus.write_text("".join(f"{number}. {TEXT * 2}\n" for number in range(16)))
    return "--method", "mean-field", "--corpus", corpus, "--corpus-format", "lines"


def served_rows(bundle, mode):
    start = time.perf_counter()
    with serving(bundle, "--provider", "cpu", mode) as server:
        ready = time.perf_counter() - start
        timed = timed_request(server, input_token_ids=prompt_ids(bundle, 16), max_new_tokens=8)
        memory = psutil.Process(server.process.pid).memory_info()
    return {
        f"{mode}: ready": f"{ready:.0f} s",
        f"{mode}: a request of 16 + 8 tokens, all sites": f"{timed.seconds:.1f} s",
        f"{mode}: resident memory": f"{1e-9 * memory.rss:.2f} GB",
        f"{mode}: of which anonymous": f"{1e-9 * (memory.rss - memory.shared):.2f} GB",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="qwen3-0.6b", choices=SHAPES)
    parser.add_argument("--dtype", default="bfloat16", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--mean-field", action="store_true", help="fit a lens of 16 prompts, in place of the given one")
    options = parser.parse_args()
    model = model_of(options.shape)
    with tempfile.TemporaryDirectory() as scratch:
        bundle, start = Path(scratch, "bundle"), time.perf_counter()
        fit = mean_field_options(Path(scratch, "corpus.txt")) if options.mean_field else ()
        peak = peak_anonymous_bytes(export_command(model, bundle, options.dtype, *fit))
        exported, size = time.perf_counter(), gigabytes(bundle.rglob("*"))
        served = served_rows(bundle, "--no-low-memory") | served_rows(bundle, "--low-memory")
    rows = {
        "Checkpoint": gigabytes(model.glob("*.safetensors")),
        "Export": f"{exported - start:.0f} s",
        "Export's peak anonymous memory": f"{1e-9 * peak:.2f} GB",
        "Bundle": size,
        **served,
    }
    print_table([hardware(), f"{options.shape}, {options.dtype}"], rows.items())


if __name__ == "__main__":
    main()
