"""What a killed fit keeps: a sweep that was under way, large sums in shards, and a released checkpoint."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from lensport_exporter.fit import accumulate, checkpoint
from lensport_exporter.fit.batching import RowBatching
from lensport_exporter.fit.checkpoint import Checkpoint
from lensport_exporter.fit.jacobian import PromptJacobian
from tests.support import tiny
from tests.support.commands import QUICK_FIT, refusal
from tests.support.fits import assert_same, fit


class Killed(BaseException):
    pass


def count_passes(monkeypatch, kill_at=None):
    """The blocks that backward passes go through."""
    blocks, original = [], PromptJacobian.__dict__["_pull_back"]

    def counted(self, block, gradients):
        if len(blocks) == kill_at:
            raise Killed
        blocks.append(block)
        original(self, block, gradients)

    monkeypatch.setattr(PromptJacobian, "_pull_back", counted)
    return blocks


@pytest.mark.parametrize("method", [("--method", "jacobian"), ("--method", "jpp", "--cluster-prompts", 2)])
def test_a_kill_inside_a_prompt_repeats_no_finished_block(method, model, tmp_path, monkeypatch):
    expected = fit(model, tmp_path / "whole", *QUICK_FIT, *method)
    monkeypatch.setattr(accumulate, "SECONDS_BETWEEN_SAVES", 0)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        count_passes(patch, kill_at=3)
        fit(model, tmp_path / "lens", *QUICK_FIT, *method)
    blocks = count_passes(monkeypatch)
    assert_same(fit(model, tmp_path / "lens", *QUICK_FIT, *method), expected, 0)
    assert blocks == [1]
    assert not list((tmp_path / "lens").glob("checkpoint-*"))


def test_large_sums_are_saved_and_hashed_only_where_they_changed(model, tmp_path, monkeypatch):
    monkeypatch.setattr("lensport_exporter.fit.job.batching_that_fits", lambda *_: RowBatching(batch=8, sweep=8))
    expected, out = fit(model, tmp_path / "whole", *QUICK_FIT), tmp_path / "lens"
    fit(model, out, *QUICK_FIT, "--prompts", 1)
    monkeypatch.setattr(checkpoint, "_SHARD_BYTES", 8 * 2 * tiny.WIDTH * 4)
    monkeypatch.setattr(accumulate, "SECONDS_BETWEEN_SAVES", 0)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        count_passes(patch, kill_at=5)
        fit(model, out, *QUICK_FIT)
    before = {path.name for path in out.glob("*.npy")}
    assert_same(fit(model, out, *QUICK_FIT), expected, 0)
    after = {path.name for path in out.glob("*.npy")}
    assert (len(after), len(after - before)) == (8, 2)
    damaged = out / min(after)
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"oops")
    assert damaged.name in refusal("fit", model, "--out", out, *QUICK_FIT)


def test_a_released_checkpoint_resumes(tmp_path):
    released = Path(__file__).parents[1] / "fixtures/checkpoint-format-1"
    model, out = released / "model", shutil.copytree(released / "lens", tmp_path / "lens")
    before, options = Checkpoint.load(out), (*QUICK_FIT, "--prompts", 3)
    assert_same(fit(model, out, *options), fit(model, tmp_path / "fresh", *options), 1e-4)
    np.testing.assert_array_equal(Checkpoint.load(out).halves[1], before.halves[1])


def test_a_released_fit_that_was_killed_inside_a_prompt_goes_on_from_its_last_block(tmp_path, monkeypatch):
    released = Path(__file__).parents[1] / "fixtures/checkpoint-format-2"
    model, out = released / "model", shutil.copytree(released / "lens", tmp_path / "lens")
    expected = fit(model, tmp_path / "fresh", *QUICK_FIT)
    blocks = count_passes(monkeypatch)
    assert_same(fit(model, out, *QUICK_FIT), expected, 1e-4)
    assert blocks == [1]
