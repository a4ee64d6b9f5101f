"""`lensport serve` as a process of its own, on a free loopback port. The tests use it too."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx2

_CLIENT = httpx2.Client(timeout=300, trust_env=False, limits=httpx2.Limits(max_keepalive_connections=0))


def manifest_of(bundle):
    return json.loads(Path(bundle, "lens-manifest.json").read_text())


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

    def post_to(self, path, **request):
        return _CLIENT.post(self.url + path, json=request)

    def get(self, path, **options):
        return _CLIENT.get(self.url + path, **options)

    def analyze(self, **request):
        return [json.loads(line) for line in self.post(json.dumps(request)).content.splitlines() if line]

    def metric(self, name):
        return float(re.search(rf"^{re.escape(name)} (\S+)", self.get("/metrics").text, re.MULTILINE)[1])


@contextlib.contextmanager
def serving(bundle, *options, env=None, python=sys.executable, kind=Server):
    command = [python, "-m", "lensport", "serve", bundle, "--port", 0, *options]
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        environment = os.environ | (env or {})
        process = subprocess.Popen(
            list(map(str, command)), stdout=subprocess.PIPE, stderr=log, text=True, env=environment, cwd=folder
        )
        try:
            found = re.search(r"http://\S+", process.stdout.readline())
            assert found, Path(log.name).read_text()
            yield kind(found[0], process, Path(log.name))
        finally:
            process.kill()
            process.communicate()
