"""Many clients, some of them rude, against a server on loopback. It stops by itself, and fails on any leak."""

import argparse
import http.client
import json
import math
import multiprocessing
import random
import resource
import socket
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

import psutil

from benchmarks.serving import manifest_of, serving, wait_until
from benchmarks.workload import hardware, prompt_ids

STALL_TIMEOUT = 2
BAD_BODIES = (b"{", b"[" * 5000, b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_k": 1e9}', b"\xff" * 5_000_000)
# Just inside the limit on a body, so that each is parsed before it is refused.
LARGE_BODIES = (json.dumps({"prompt": "word " * 838_000}), json.dumps({"input_token_ids": [1000] * 699_000}))
LARGE_TEXT = json.dumps({"text": "word " * 838_000})
KINDS = {"read": 60, "disconnect": 19, "bad": 14, "large": 3, "tokenize": 3, "stall": 1}
FLOOD, IDLE_CONNECTIONS, SLOWEST_HEALTH = 40, 1010, 0.25
MOST_GROWTH = 0.01
# More than the prefix cache has slots.
CACHE_FLUSHES = 16


def body_of(kind, dice, ids, sites):
    if kind == "bad":
        return dice.choice(BAD_BODIES)
    if kind in ("large", "tokenize"):
        return dice.choice(LARGE_BODIES) if kind == "large" else LARGE_TEXT
    if kind == "stall":
        return json.dumps({"input_token_ids": ids, "max_new_tokens": 10**6, "top_k": 256})
    request = {"input_token_ids": ids[: dice.randint(1, 12)], "max_new_tokens": dice.randint(0, 4)}
    request |= {"sites": dice.sample(sites, dice.randint(0, 2)), "temperature": dice.choice([0, 0, 1])}
    if dice.random() < 0.1:
        request["interventions"] = [{"kind": "swap", "sites": sites[:1], "token_id": ids[0], "with_token_id": ids[1]}]
    return json.dumps(request | ({"max_new_tokens": 200} if kind == "disconnect" else {}))


def attempt(address, kind, body):
    with closing(http.client.HTTPConnection(*address, timeout=120)) as connection:
        connection.connect()
        if kind == "stall":
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.request("POST", "/v1/lens/tokenize" if kind == "tokenize" else "/v1/lens/analyze", body)
        response = connection.getresponse()
        if response.status == 200 and kind == "disconnect":
            response.readline()
            return "left"
        if response.status == 200 and kind == "stall":
            time.sleep(4 * STALL_TIMEOUT)
            return "stalled"
        last = json.loads(response.read().splitlines()[-1])
        return f"{response.status} {last.get('code', last['kind'])}"


def client(address, number, ids, sites, deadline):
    """One request, tried again after each 503 until it is admitted."""
    dice, outcomes = random.Random(number), []
    (kind,) = dice.choices(list(KINDS), list(KINDS.values()))
    body = body_of(kind, dice, ids, sites)
    while time.monotonic() < deadline:
        outcomes.append(attempt(address, kind, body))
        if not outcomes[-1].startswith("503"):
            break
        time.sleep(0.5 + dice.random())
    return outcomes


def watch_health(address, stop, results):
    """In a process of its own, so that it times the server and not the other clients' turns at the interpreter."""
    times = []
    while not stop.wait(0.05):
        start = time.monotonic()
        with closing(http.client.HTTPConnection(*address, timeout=60)) as connection:
            connection.request("GET", "/healthz")
            healthy = connection.getresponse().status == 200
        times.append(time.monotonic() - start if healthy else math.inf)
    results.put(times)


def resident_at_rest(server, ids):
    """In MB. The prefix cache holds whatever came last, so it is first filled with the same few tokens."""
    wait_until(lambda: not any(server.metric(f"lensport_{name}") for name in ("admitted", "running", "waiting")))
    for number in range(CACHE_FLUSHES):
        server.analyze(input_token_ids=ids[:1], max_new_tokens=0, sites=[], cache_salt=str(number))
    return round(psutil.Process(server.process.pid).memory_info().rss / 10**6, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=lambda text: Path(text).resolve())
    parser.add_argument("--requests", type=int, default=2000, help="not counting those that get 503")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--most-seconds", type=int, default=900)
    options = parser.parse_args()
    ids, sites = prompt_ids(options.bundle, 64), [site["id"] for site in manifest_of(options.bundle)["sites"]]
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    outcomes, memory, start = Counter(), [], time.monotonic()
    with (
        serving(options.bundle, "--stall-timeout", STALL_TIMEOUT) as server,
        ThreadPoolExecutor(options.clients) as pool,
    ):
        process, deadline = psutil.Process(server.process.pid), start + options.most_seconds
        server.analyze(prompt="Start the tokenizer's threads.", max_new_tokens=1)
        attempt(server.address, "tokenize", LARGE_TEXT)
        threads = process.num_threads()
        stop, health = multiprocessing.Event(), multiprocessing.Queue()
        multiprocessing.Process(target=watch_health, args=(server.address, stop, health), daemon=True).start()
        for tenth in range(10):
            with ExitStack() as idle:
                for _ in range(IDLE_CONNECTIONS):
                    idle.enter_context(socket.create_connection(server.address))
                outcomes.update(pool.map(lambda _: attempt(server.address, "tokenize", LARGE_TEXT), range(FLOOD)))
                numbers = range(tenth, options.requests, 10)
                for found in pool.map(lambda number: client(server.address, number, ids, sites, deadline), numbers):
                    outcomes.update(found or ["out of time"])
            memory.append(resident_at_rest(server, ids))
            print(f"{tenth + 1}/10: {memory[-1]} MB", file=sys.stderr, flush=True)
        stop.set()
        times = health.get()
        threads_after, unexpected = process.num_threads(), server.log.count("ERROR")
    print(f"{hardware()}; {manifest_of(options.bundle)['model']['repo_id']}; {time.monotonic() - start:.0f} s")
    print(f"Outcomes: {dict(outcomes)}\nResident MB at each tenth: {memory}")
    growth = memory[9] / memory[4] - 1
    print(f"Over the second half, memory grew by {growth:.2%}")
    print(f"No place is still held. Threads: {threads} before, {threads_after} after. Logged errors: {unexpected}")
    expected = {"200 done", "400 invalid_request", "413 invalid_request", "503 model_unavailable", "left", "stalled"}
    print(f"/healthz: {len(times)} calls, median {1000 * median(times):.0f} ms, slowest {1000 * max(times):.0f} ms")
    leaked = threads_after > threads or growth >= MOST_GROWTH
    sys.exit(bool(set(outcomes) - expected or unexpected or leaked or max(times) > SLOWEST_HEALTH))


if __name__ == "__main__":
    main()
