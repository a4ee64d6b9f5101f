"""A server under load: batching's gain, the first line's delay, long prompts, and the cost of edits."""

import argparse
import http.client
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

import psutil

from benchmarks.serving import manifest_of, serving
from benchmarks.workload import hardware, print_table, prompt_ids, timed_request

CLIENTS = 8


def slowest_health(server, stop):
    slowest = 0
    while not stop.wait(0.1):
        connection, start = http.client.HTTPConnection(*server.address), time.perf_counter()
        connection.request("GET", "/healthz")
        if connection.getresponse().status != 200:
            raise RuntimeError("/healthz failed under load")
        slowest = max(slowest, time.perf_counter() - start)
        connection.close()
    return slowest


def batching(server, bundle, prompt, new_tokens, repeats):
    ids = prompt_ids(bundle, prompt + CLIENTS)

    def request(client):
        return timed_request(server, input_token_ids=ids[client : client + prompt], max_new_tokens=new_tokens).seconds

    series, together, health = [], [], 0
    for _ in range(repeats):
        series.append(sum(map(request, range(CLIENTS))))
        with ThreadPoolExecutor(CLIENTS + 1) as pool:
            stop, start = threading.Event(), time.perf_counter()
            probe = pool.submit(slowest_health, server, stop)
            try:
                list(pool.map(request, range(CLIENTS)))
            finally:
                stop.set()
            together.append(time.perf_counter() - start)
            health = max(health, probe.result())
    apart, batched = median(series), median(together)
    return [
        f"{prompt} + {new_tokens}",
        f"{apart:.1f}",
        f"{batched:.1f}",
        f"{apart / batched:.2f}x",
        f"{1e3 * health:.0f}",
    ]


def long_prompt(bundle, length, repeats):
    """On a fresh server. Memory is the peak during the request, sampled every 20 ms."""
    ids, states = prompt_ids(bundle, length), manifest_of(bundle)["lensport"]["states"]
    cache = sum(4 * length * state["shape"][1] * state["shape"][3] for state in states)
    with serving(bundle) as server, ThreadPoolExecutor(1) as pool:
        runs = pool.submit(
            lambda: [timed_request(server, input_token_ids=ids, max_new_tokens=0) for _ in range(repeats)]
        )
        peak = 0
        while not runs.done():
            peak = max(peak, psutil.Process(server.process.pid).memory_info().rss)
            time.sleep(0.02)
    seconds, first = median(run.seconds for run in runs.result()), median(run.first_token for run in runs.result())
    return [length, f"{seconds:.2f}", f"{first / seconds:.1%}", f"{peak / 1e6:.0f}", f"{cache / 1e6:.0f}"]


def beside_others(bundle, length):
    """Seconds to a small request's first line and to its end, beside `CLIENTS` long prompts or stalled readers."""
    ids, rows = prompt_ids(bundle, length), []
    others = {
        "Nothing": None,
        f"{CLIENTS} prompts of {length} tokens": {"input_token_ids": ids, "max_new_tokens": 0},
        f"{CLIENTS} stalled readers": {"input_token_ids": ids[:8], "max_new_tokens": 500, "top_k": 256},
    }
    for name, request in others.items():
        with serving(bundle) as server, ExitStack() as stack:
            for _ in range(CLIENTS if request else 0):
                connection = stack.enter_context(closing(http.client.HTTPConnection(*server.address)))
                connection.request("POST", "/v1/lens/analyze", json.dumps(request))
            time.sleep(8 if request else 0)
            timed = timed_request(server, input_token_ids=ids[:8], max_new_tokens=4)
        rows.append([name, f"{timed.first_token:.2f}", f"{timed.seconds:.2f}"])
    return rows


def features(server, bundle, repeats):
    ids, sites = prompt_ids(bundle, 16), [site["id"] for site in manifest_of(bundle)["sites"]]
    requests = {
        "Plain": {},
        "Word filter": {"filter_non_word_tokens": True},
        "Steering at every site": {
            "interventions": [{"kind": "steer", "sites": sites, "token_id": 500, "strength": 1e-4}]
        },
        "Temperature 1": {"temperature": 1, "seed": 1},
        "Log-probabilities and 2 pins": {"logprobs": True, "pinned_token_ids": ids[:2]},
    }
    times = {name: [] for name in requests}
    for _ in range(repeats):
        for name, extra in requests.items():
            timed = timed_request(server, input_token_ids=ids, max_new_tokens=32, **extra)
            times[name].append(timed.seconds / (len(timed.lines) - 3))
    return [[name, f"{1e3 * median(values):.0f}"] for name, values in times.items()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=lambda text: Path(text).resolve())
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    bundle, repeats = options.bundle, options.repeats
    print(f"{hardware()}; {manifest_of(bundle)['model']['repo_id']}; medians of {repeats}\n")
    with serving(bundle) as server:
        rows = [batching(server, bundle, *shape, repeats) for shape in ((16, 64), (64, 32))]
        print_table(
            [f"{CLIENTS} clients", "In series (s)", "Together (s)", "Throughput", "Slowest /healthz (ms)"], rows
        )
        print_table(["Request of 16 + 32", "ms a position"], features(server, bundle, repeats))
    length = min(4000, manifest_of(bundle)["lensport"]["context_length"])
    print_table(["A request of 8 + 4, beside", "First line (s)", "Done (s)"], beside_others(bundle, length))
    rows = [long_prompt(bundle, length, repeats) for length in (100, 200, 1000)]
    print_table(["Prompt", "Seconds", "First line at", "Peak resident (MB)", "Cache (MB)"], rows)


if __name__ == "__main__":
    main()
