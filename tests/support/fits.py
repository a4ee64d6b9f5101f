"""Run fits, and compare what they wrote."""

import json
import os
import subprocess
import sys

import numpy as np
from safetensors.numpy import load_file

from tests.support.commands import lensport


def fit(model, out, *options):
    lensport("fit", model, "--out", out, *options)
    return load_file(out / "transports.safetensors")


def prompts_of(folder):
    return [json.loads(line)["token_ids"] for line in (folder / "fit-prompts.jsonl").read_text().splitlines()]


def assert_same(first, second, tolerance=1e-5):
    assert first.keys() == second.keys()
    for name in first:
        assert np.linalg.norm(first[name] - second[name]) <= tolerance * np.linalg.norm(second[name]), name


def write_corpus(path, *prompts):
    path.write_text("\n".join(prompts))
    return path


def fit_in_two_processes(model, out, *options):
    launch = ["-m", "torch.distributed.run", "--nnodes=1", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    arguments = map(str, ["-m", "lensport", "fit", model, "--out", out, *options])
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else None
    subprocess.run([sys.executable, *launch, *loopback, *arguments], check=True, timeout=300, env=environment)
    return load_file(out / "transports.safetensors")
