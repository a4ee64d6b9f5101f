"""Run `lensport` as a user does: in this process where that is quicker, or as a real server on a socket."""

import contextlib
import io
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import httpx2
import msgspec

from lensport.cli import main
from tests.support.protocol import valid_messages

QUICK_FIT = ("--prompts", 2, "--max-seq-len", 14, "--skip-first", 3)
_CLIENT = httpx2.Client(timeout=300, trust_env=False, limits=httpx2.Limits(max_keepalive_connections=0))


@dataclass
class Outcome:
    status: int
    out: str
    err: str


def attempt(*args):
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["lensport", *map(str, args)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as exit:
            return Outcome(exit.code or 0, out.getvalue(), err.getvalue())
    raise AssertionError("main() returned without exiting")


def lensport(*args):
    outcome = attempt(*args)
    assert outcome.status == 0, outcome.err
    return outcome


def refusal(*args):
    """The one line with which a command fails."""
    outcome = attempt(*args)
    assert outcome.status != 0, outcome.out
    (line,) = [line for line in outcome.err.splitlines() if line.startswith("lensport: ")]
    assert outcome.err.endswith(line + "\n")
    return line


def messages_of(lens, prompt=None, **request):
    return msgspec.to_builtins(list(lens.analyze(prompt, **request)))


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.01)
    return result


@dataclass
class Server:
    url: str
    process: subprocess.Popen | None = None
    log_path: Path | None = None

    @property
    def log(self):
        return self.log_path.read_text()

    @property
    def address(self):
        return "127.0.0.1", int(self.url.rpartition(":")[2])

    def post(self, body, **options):
        return _CLIENT.post(f"{self.url}/v1/lens/analyze", content=body, **options)

    def get(self, path, **options):
        return _CLIENT.get(self.url + path, **options)

    def analyze(self, **request):
        return valid_messages(self.post(json.dumps(request)).content)

    def metric(self, name):
        return float(re.search(rf"^{re.escape(name)} (\S+)", self.get("/metrics").text, re.MULTILINE)[1])


@contextlib.contextmanager
def serving(bundle, *options, env=None, python=sys.executable):
    """`lensport serve` on a free loopback port."""
    command = [python, "-m", "lensport", "serve", bundle, "--port", 0, *options]
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        environment = os.environ | (env or {})
        process = subprocess.Popen(
            list(map(str, command)), stdout=subprocess.PIPE, stderr=log, text=True, env=environment, cwd=folder
        )
        try:
            found = re.search(r"http://\S+", process.stdout.readline())
            assert found, Path(log.name).read_text()
            yield Server(found[0], process, Path(log.name))
        finally:
            process.kill()
            process.communicate()
