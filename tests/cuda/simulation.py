"""Run programs on a simulated CUDA card, in an environment that has onnxruntime-gpu."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.environments import ROOT, environment

HERE = Path(__file__).parent
MARKS = [
    pytest.mark.slow,
    pytest.mark.cuda,
    pytest.mark.skipif(sys.platform != "linux", reason="the stubs are ELF libraries"),
]


def install(folder):
    programs = environment(folder, ROOT, "onnx", "onnxruntime-gpu==1.32.*")
    subprocess.run([programs / "python", HERE / "stubs.py", folder / "stubs"], check=True)


@dataclass
class Card:
    folder: Path

    @property
    def python(self):
        return self.folder / "venv/bin/python"

    def run(self, *arguments, gigabytes=24, architecture=89):
        with tempfile.NamedTemporaryFile() as log:
            card = {"CARD_BYTES": str(int(1e9 * gigabytes)), "CARD_SM": str(architecture), "CARD_LOG": log.name}
            env = os.environ | card | {"LD_LIBRARY_PATH": str(self.folder / "stubs")}
            return subprocess.run(
                [self.python, *map(str, arguments)], timeout=900, env=env, capture_output=True, text=True
            )

    def drive(self, bundle, *options, **card):
        """What `drive.py` saw while it served the bundle."""
        ran = self.run(HERE / "drive.py", bundle, *options, **card)
        assert ran.returncode == 0, ran.stderr
        return json.loads(ran.stdout)
