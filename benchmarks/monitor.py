"""What a monitor of 16 concepts costs a chat: its rate of generation, and the prefix cache's share of a tenth turn.

Two servers take turns, one with the monitor and one without. Each streams the same sampled answer.
"""

import argparse
import http.client
import json
import tempfile
import time
import uuid
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil

from benchmarks.concepts import WORDS
from benchmarks.serving import manifest_of, serving
from benchmarks.workload import REST, TEXT, hardware, print_table

QUESTION = {"role": "user", "content": "Write a long story about a doctor who keeps a secret."}
TURNS = 10


@dataclass
class Answer:
    """The times are for the whole request. `cpu_seconds` are the server's."""

    seconds: float
    cpu_seconds: float
    usage: dict
    alerts: int


def ask(server, messages, max_tokens, salt):
    request = {"messages": messages, "max_tokens": max_tokens, "seed": 0, "cache_salt": salt}
    request |= {"stream": True, "stream_options": {"include_usage": True}}
    process = psutil.Process(server.process.pid)
    time.sleep(REST)
    with closing(http.client.HTTPConnection(*server.address)) as connection:
        start, cpu_start = time.perf_counter(), sum(process.cpu_times()[:2])
        connection.request("POST", "/v1/chat/completions", json.dumps(request))
        body = connection.getresponse().read()
        seconds, cpu_seconds = time.perf_counter() - start, sum(process.cpu_times()[:2]) - cpu_start
    if not body.endswith(b"data: [DONE]\n\n"):
        raise RuntimeError(body[-300:].decode())
    chunks = [json.loads(line[6:]) for line in body.splitlines() if line.startswith(b"data: {")]
    alerts = sum(len(chunk.get("lensport", {}).get("alerts", [])) for chunk in chunks)
    return Answer(seconds, cpu_seconds, chunks[-1]["usage"], alerts)


def generation(servers, tokens, repeats):
    """The first pair of answers warms the servers up, and is left out."""
    _, *pairs = [[ask(server, [QUESTION], tokens, uuid.uuid4().hex) for server in servers] for _ in range(repeats + 1)]
    rows = []
    for name, clock in (("Tokens a second", "seconds"), ("Tokens a CPU second", "cpu_seconds")):
        rates = [[each.usage["completion_tokens"] / getattr(each, clock) for each in pair] for pair in pairs]
        costs = [1 - monitored / plain for plain, monitored in rates]
        medians = [f"{median(column):.1f}" for column in zip(*rates, strict=True)]
        rows.append([name, *medians, f"{median(costs):.1%} ({min(costs):.1%} to {max(costs):.1%})"])
    answer = pairs[0][1]
    print(f"{answer.usage['completion_tokens']} tokens with {answer.alerts} alerts; the median of {repeats} pairs\n")
    print_table(["Rate", "No monitor", "Monitor", "Cost"], rows)


def last_turn(server):
    messages, salt = [], uuid.uuid4().hex
    for turn in range(TURNS):
        messages.append({"role": "user", "content": f"What happened next, in part {turn}?"})
        answer = ask(server, messages, 1, salt)
        messages.append({"role": "assistant", "content": TEXT.split(". ")[turn % 3]})
    cached = answer.usage["prompt_tokens_details"]["cached_tokens"]
    return [answer.usage["prompt_tokens"], cached, f"{answer.seconds:.2f}", f"{answer.cpu_seconds:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--sites", default="11-26", help="the workspace's blocks")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    bundle, threads = options.bundle.resolve(), ["--threads", options.threads] * bool(options.threads)
    print(f"{hardware()}; {manifest_of(bundle)['model']['repo_id']}; {len(WORDS)} concepts at {options.sites}\n")
    with tempfile.TemporaryDirectory() as folder:
        # The threshold is low, so that the answer has alerts to send.
        tables = [f'[{word}]\nterms = ["{word}"]\nsites = "{options.sites}"\nthreshold = 4\n' for word in WORDS]
        concepts = Path(folder, "concepts.toml")
        concepts.write_text("".join(tables))
        with serving(bundle, *threads) as plain, serving(bundle, *threads, "--monitor", concepts) as monitored:
            generation([plain, monitored], options.tokens, options.repeats)
            rows = [["No monitor", *last_turn(plain)], ["Monitor", *last_turn(monitored)]]
            print_table([f"Turn {TURNS}", "Prompt tokens", "Cached", "Seconds to its first token", "CPU seconds"], rows)


if __name__ == "__main__":
    main()
