"""What the benchmarks share: a text, a server, and a timed request."""

import http.client
import json
import os
import platform
import re
import subprocess
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from lensport.backend.host import usable_cores

# Seconds between turns, for the last contender's threads to stop spinning.
REST = 0.4
TEXT = (
    "The river rises in a range of low hills and runs north for ninety miles before it meets the sea. "
    "In the eighteenth century its lower reaches carried timber, wool and slate, and three towns grew up where "
    "the barges had to stop. When the railway came in 1862, the trade left within a decade, and the locks were "
    "allowed to rot. Volunteers began to restore them a hundred years later, with little money and no plan. "
)


def ids_of(bundle, text):
    return Tokenizer.from_file(str(Path(bundle, "tokenizer.json"))).encode(text).ids


def prompt_ids(bundle, length):
    return (ids_of(bundle, TEXT) * length)[:length]


@dataclass
class Timed:
    seconds: float
    first_token: float
    lines: list


def timed_request(server, **request):
    """Through HTTP to the last byte. Lines are kept as bytes, so that parsing takes no core from the server.

    Unless the request names a `cache_salt`, it gets one of its own, so that a repeat is computed in full.
    """
    request = {"cache_salt": uuid.uuid4().hex} | request
    connection, lines, first = http.client.HTTPConnection(*server.address), [], None
    start = time.perf_counter()
    connection.request("POST", "/v1/lens/analyze", json.dumps(request))
    for line in connection.getresponse():
        lines.append(line)
        if first is None and line.startswith(b'{"kind":"token"'):
            first = time.perf_counter() - start
    seconds = time.perf_counter() - start
    connection.close()
    if not lines[-1].startswith(b'{"kind":"done"'):
        raise RuntimeError(lines[-1].decode())
    return Timed(seconds, first, lines)


def generation_step(server, ids, count=64):
    """Seconds for each generated token, with no lens read. Tokens are sampled, since a greedy run may repeat one."""
    timed = timed_request(server, input_token_ids=ids, max_new_tokens=count, sites=[], temperature=1, seed=0)
    return timed.seconds / (json.loads(timed.lines[-1])["sequence_length"] - len(ids))


class Worker:
    def __init__(self, stack, python, script, *arguments):
        start, quiet = time.perf_counter(), {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        command = [python, "-W", "ignore", Path(__file__).with_name(script), *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = stack.enter_context(subprocess.Popen(command, text=True, env=os.environ | quiet, **pipes))
        if self.process.stdout.readline() != "ready\n":
            raise RuntimeError(f"{script} did not start")
        self.start_up = time.perf_counter() - start

    def ask(self, **request):
        time.sleep(REST)
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


def hardware():
    listing = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"model name\s*: (.*)", listing)
    features = [flag for flag in ("avx2", "avx512f", "avx_vnni", "avx512_vnni") if f" {flag} " in listing]
    return f"{name[1] if name else platform.machine()}, {usable_cores()} cores ({', '.join(features)})"


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
