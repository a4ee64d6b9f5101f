"""How soon each turn of a chat gets its first new line, with the prefix cache and without it."""

import argparse
import http.client
import json
import time
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

from benchmarks.serving import serving
from benchmarks.workload import REST, hardware, print_table

NEW_TOKENS = 48
QUESTIONS = [
    "I am planning a week of walking along a river in the north. What should I pack?",
    "It may well rain on most days. Does that change your advice?",
    "How far can a fairly fit person expect to walk in one day?",
    "What should I eat on the way, if there are no shops?",
    "My boots are new. How do I keep from getting blisters?",
    "Is it safe to drink from the streams that I pass?",
    "How would I find my way if my phone's battery died?",
    "What should I do if I meet cattle on the path?",
    "Tell me what birds I might see near the water in spring.",
    "Now sum up the three most important things that you told me.",
]


def turn(server, chat, read_from, salt):
    """Gives the seconds to the first line that has results, and the `done` line."""
    request = {"chat": chat, "max_new_tokens": NEW_TOKENS, "read_from": read_from, "logprobs": True, "cache_salt": salt}
    time.sleep(REST)
    with closing(http.client.HTTPConnection(*server.address)) as connection:
        start, first = time.perf_counter(), None
        connection.request("POST", "/v1/lens/analyze", json.dumps(request))
        for line in connection.getresponse():
            if first is None and b'"results":[{' in line:
                first = time.perf_counter() - start
    return first, json.loads(line)


def converse(servers, salt):
    """For each turn: its prompt's length, and each server's seconds. The servers take turns, and must agree."""
    chat, read_from, rows = [], 0, []
    for question in QUESTIONS:
        chat.append({"role": "user", "content": question})
        (cached, done), (uncached, other) = (turn(server, chat, read_from, salt) for server in servers)
        if done["completion"] != other["completion"]:
            raise RuntimeError("the prefix cache changed an answer")
        chat.append({"role": "assistant", "content": done["completion"]})
        rows.append((done["prompt_length"], cached, uncached))
        read_from = done["sequence_length"]
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=lambda text: Path(text).resolve())
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with ExitStack() as stack:
        servers = [
            stack.enter_context(serving(options.bundle, mode)) for mode in ("--prefix-cache", "--no-prefix-cache")
        ]
        chats = [converse(servers, f"chat {number}") for number in range(options.repeats)]
    rows = []
    for number in (1, 2, 5, 10):
        length, cached, uncached = map(median, zip(*(chat[number - 1] for chat in chats), strict=True))
        rows.append([number, length, f"{cached:.3f} s", f"{uncached:.3f} s", f"{uncached / cached:.1f}x"])
    print(f"{hardware()}; medians of {options.repeats}\n")
    print_table(["Turn", "Prompt tokens", "First new line", "With `--no-prefix-cache`", "Ratio"], rows)


if __name__ == "__main__":
    main()
