"""lensport as a user installs it: from a wheel, from a git URL, and by the image's own steps."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.commands import QUICK_FIT, attempt, serving
from tests.support.environments import ROOT, environment, install
from tests.support.oracle import Oracle, assert_matches

pytestmark = pytest.mark.slow
# Any use of the network from Python fails loudly, but for the listening socket.
OFFLINE = """import sys
def refuse(event, args):
    if event == "socket.connect":
        raise SystemExit(f"tried to connect to {args[1]}")
sys.addaudithook(refuse)
"""


def test_from_a_wheel_or_a_git_url_it_exports_and_serves(model, tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT], check=True)
    programs = environment(tmp_path)
    for name, source in (("wheel", next(tmp_path.glob("*.whl")).as_uri()), ("git", f"git+file://localhost{ROOT}")):
        install(programs, f"lensport[cpu,export] @ {source}")
        subprocess.run(
            [programs / "lensport", "export", model, "--out", name, *map(str, QUICK_FIT)], check=True, cwd=tmp_path
        )
        with serving(tmp_path / name, python=programs / "python") as server:
            assert_matches(Oracle(model, tmp_path / name), server.analyze(prompt="Installed", max_new_tokens=2))
            assert "<title>lensport</title>" in server.get("/").text
        subprocess.run([programs / "pip", "uninstall", "-qy", "lensport"], check=True)


def test_the_cpu_images_steps_give_a_small_install_that_serves_offline(bundle, tmp_path):
    recipe, programs = (ROOT / "deploy/Dockerfile.cpu").read_text(), environment(tmp_path)
    context = tmp_path / "context"
    context.mkdir()
    for *sources, target in (line.split() for line in re.findall(r"^COPY (?!--from)(.*)", recipe, re.MULTILINE)):
        for source in sources:
            (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(ROOT / source, context / target)
    (step,) = re.findall(r"^RUN (pip install .*)", recipe, re.MULTILINE)
    subprocess.run(step, shell=True, check=True, cwd=context, env=os.environ | {"PATH": f"{programs}:{os.defpath}"})

    (packages,) = programs.parent.glob("lib/python*/site-packages")
    assert not [name for name in ("torch", "transformers", "onnx") if (packages / name).exists()]
    assert sum(path.stat().st_size for path in packages.rglob("*")) < 250e6
    (packages / "sitecustomize.py").write_text(OFFLINE)
    with serving(bundle, python=programs / "python") as server:
        assert attempt("check", server.url).status == 0
    export = subprocess.run(
        [programs / "lensport", "export", "a/b", "--out", tmp_path / "x"], capture_output=True, text=True
    )
    assert re.fullmatch(r"lensport: this command needs \w+: pip install .*\[export\].*\n", export.stderr)
