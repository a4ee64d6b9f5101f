"""A folder that can't be renamed ends up whole, wherever the move of its files is interrupted."""

import os
import shutil
from pathlib import Path

import pytest

from lensport_exporter import atomic
from tests.support.commands import attempt

OLD = {"lens-manifest.json": "old", "weights": "old", "lenses/gone": "old"}
NEW = {"lens-manifest.json": "new", "weights": "new", "fixtures/added": "new"}


class Killed(BaseException):
    """No code of ours handles it, as none handles SIGKILL."""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def interrupt_replace(patch, is_the_one, error):
    """Raise once, in place of the first move of a file to a target for which `is_the_one` holds."""
    replace, raised = os.replace, []

    def interrupted(source, target):
        if not raised and is_the_one(Path(target)):
            raised.append(target)
            raise error
        replace(source, target)

    patch.setattr(os, "replace", interrupted)


@pytest.mark.parametrize("error", [KeyboardInterrupt, Killed])
@pytest.mark.parametrize("name", [".lensport/stale.json", *NEW])
def test_an_interrupted_move_leaves_the_old_files_or_the_new(name, error, tmp_path, monkeypatch):
    write(tmp_path, OLD)
    destination = atomic.Destination(tmp_path, inside=True)
    interrupt_replace(monkeypatch, lambda target: target == tmp_path / name, error)
    with pytest.raises(error), destination.exclusive(), destination.staged() as stage:
        write(stage, NEW)
    if error is Killed:
        atomic.finish_interrupted_move(tmp_path)
    left = {path.relative_to(tmp_path).as_posix(): path.read_text() for path in tmp_path.rglob("*") if path.is_file()}
    assert left == (NEW if name in NEW else OLD)


def test_the_same_command_mends_a_bundle_whose_move_was_killed(tmp_path, monkeypatch):
    source = Path(__file__).parents[1] / "fixtures/bundle-format-2"
    monkeypatch.chdir(shutil.copytree(source, tmp_path / "out", copy_function=shutil.copyfile))
    command = ("add-lens", source, f"more={source}", "--out", ".")
    interrupt_replace(monkeypatch, lambda target: target == Path.cwd() / "lens-manifest.json", Killed)
    with pytest.raises(Killed):
        attempt(*command)
    assert attempt("verify", ".").status != 0
    assert (attempt(*command).status, attempt("verify", ".").status) == (0, 0)
