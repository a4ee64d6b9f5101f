"""J against brute force, and a fit's promise that nothing is lost."""

import json
import signal
import subprocess
import sys

import accelerate
import numpy as np
import pytest
from safetensors.numpy import load_file

from lensport import LensportError
from lensport_exporter.fit.batching import RowBatching
from lensport_exporter.fit.checkpoint import Checkpoint
from lensport_exporter.model import placement, weights
from tests.support import tiny
from tests.support.commands import QUICK_FIT, lensport, refusal, wait_until
from tests.support.fits import assert_same, fit, fit_in_two_processes, prompts_of, write_corpus
from tests.support.oracle import Oracle

SKIP = 3
# Many small batches, so that there is time to interrupt it.
LONG_FIT = ("--prompts", 6, "--max-seq-len", 14, "--skip-first", SKIP, "--batch-size", 1)


@pytest.fixture(scope="module")
def long_fit(model, tmp_path_factory):
    return fit(model, tmp_path_factory.mktemp("fit") / "lens", *LONG_FIT)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {}),
        ("gpt_neox", {"intermediate_size": 96}),
        ("gemma2", {"intermediate_size": 96}),
        ("phi3", {"intermediate_size": 96}),
        ("qwen3", {}),
        ("opt", {}),
        # Its last two blocks borrow the first two's keys and values, so gradients bypass a residual.
        ("gemma4_text", {}),
        ("gemma4", {}),
        ("qwen3_5_text", {}),
        ("qwen3_5_moe", {"dtype": "bfloat16"}),
        ("gpt_oss", {}),
        ("glm4_moe", {}),
    ],
)
def test_j_is_the_brute_force_jacobian(family, changes, tmp_path):
    model = tiny.save_model(tmp_path / "model", family, **changes)
    lens, oracle = fit(model, tmp_path / "lens", *QUICK_FIT, "--batch-size", 12), Oracle(model)
    expected = {
        f"transport.{block:04d}": np.mean(
            [oracle.jacobian(ids, block, SKIP) for ids in prompts_of(tmp_path / "lens")], 0
        )
        for block in range(len(oracle.blocks))
    }
    assert_same(lens, expected, 1e-4)


def test_a_model_under_accelerates_hooks_gives_the_same_j(tmp_path, monkeypatch):
    """The map for two GPUs that each hold only a part, with every module then put on the CPU."""

    def spread(loaded, _device):
        size = loaded.get_memory_footprint()
        with pytest.raises(LensportError, match="do not fit"):
            placement.device_map(loaded, {0: size // 4, 1: size // 4})
        found = placement.device_map(loaded, {0: size, 1: size})
        assert set(found.values()) == {0, 1}
        return accelerate.dispatch_model(loaded, dict.fromkeys(found, "cpu"), force_hooks=True)

    model = tiny.save_model(tmp_path / "model", "qwen3_5_moe", dtype="bfloat16")
    expected = fit(model, tmp_path / "plain", *QUICK_FIT)
    monkeypatch.setattr(weights, "place", spread)
    assert_same(fit(model, tmp_path / "spread", *QUICK_FIT), expected)


def test_same_position_is_brute_force_within_its_sampling_error(model, tmp_path):
    repeats, oracle = 100, Oracle(model)
    corpus = write_corpus(tmp_path / "corpus.txt", *["One prompt, over and over."] * repeats)
    options = ("--corpus", corpus, "--prompts", repeats, "--skip-first", SKIP, "--estimator", "same_position")
    ours = fit(model, tmp_path / "lens", *options)["transport.0000"]
    ids = prompts_of(tmp_path / "lens")[0]
    exact, other = (oracle.jacobian(ids, 0, SKIP, kind) for kind in ("same_position", "future_integrated"))
    reported = json.loads((tmp_path / "lens/fit-report.json").read_text())["split_half_convergence"][0]
    error = np.linalg.norm(ours - exact) / np.linalg.norm(exact)
    assert error == pytest.approx(reported["relative_error"], rel=0.3)
    assert 10 * np.linalg.norm(ours - exact) < np.linalg.norm(other - exact)


def test_means_are_pooled_over_valid_positions_and_short_prompts_are_reported(model, tmp_path):
    corpus = write_corpus(tmp_path / "corpus.txt", "A first prompt of some length.", "No.", "And a second.")
    options = ("--corpus", corpus, "--skip-first", SKIP, "--centering", "affine", "--sites", "1")
    lens, oracle = fit(model, tmp_path / "lens", *options), Oracle(model)
    first, _, second = prompts_of(tmp_path / "lens")
    means = [np.concatenate([oracle.residuals(ids)[b][SKIP:-1] for ids in (first, second)]).mean(0) for b in (1, 2)]
    expected = {
        "transport.0000": (oracle.jacobian(first, 1, SKIP) + oracle.jacobian(second, 1, SKIP)) / 2,
        "transport.0001": np.eye(tiny.WIDTH),
        "mean.source.0000": means[0],
        "mean.source.0001": means[1],
        "mean.target": means[1],
    }
    assert_same(lens, expected, 1e-4)
    report = json.loads((tmp_path / "lens/fit-report.json").read_text())
    assert [skipped["index"] for skipped in report["skipped_prompts"]] == [1]
    assert report["fitting"]["n_prompts"] == 2
    halves = [oracle.jacobian(ids, 1, SKIP).ravel() for ids in (first, second)]
    cosine = halves[0] @ halves[1] / np.linalg.norm(halves[0]) / np.linalg.norm(halves[1])
    assert report["split_half_convergence"][0]["cosine"] == pytest.approx(cosine, abs=1e-4)


@pytest.mark.parametrize("estimator", ["future_integrated", "same_position"])
def test_batch_size_and_collapsing_do_not_change_j(estimator, model_of, tmp_path, monkeypatch):
    options = (*QUICK_FIT, "--estimator", estimator)
    first = fit(model_of("gpt2"), tmp_path / "a", *options, "--batch-size", 5)
    monkeypatch.setattr("lensport_exporter.fit.job.batching_that_fits", lambda *_: RowBatching(batch=7, sweep=7))
    assert_same(fit(model_of("gpt2"), tmp_path / "b", *options), first)


def test_bfloat16_is_close_and_sums_in_float32(model, tmp_path):
    options = ("--corpus", write_corpus(tmp_path / "c.txt", "A prompt for both precisions."), "--skip-first", SKIP)
    half, full = fit(model, tmp_path / "a", *options, "--dtype", "bfloat16"), fit(model, tmp_path / "b", *options)
    assert half["transport.0000"].dtype == np.float32
    assert not np.array_equal(half["transport.0000"], full["transport.0000"])
    assert_same(half, full, 0.1)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_fit_resumes_to_the_same_j(number, model, long_fit, tmp_path):
    out = tmp_path / "lens"
    process = subprocess.Popen(
        list(map(str, [sys.executable, "-m", "lensport", "fit", model, "--out", out, *LONG_FIT]))
    )
    wait_until(lambda: (out / "checkpoint.safetensors").exists() and Checkpoint.load(out).progress.prompts_done)
    process.send_signal(number)
    assert process.wait() != 0
    assert "unfinished" in refusal("export", model, "--lens", out, "--out", tmp_path / "bundle")
    assert "Resuming" in lensport("fit", model, "--out", out, *LONG_FIT).err
    assert_same(load_file(out / "transports.safetensors"), long_fit, 0)


def test_more_prompts_extend_a_finished_fit(model, long_fit, tmp_path):
    fit(model, tmp_path / "lens", *LONG_FIT, "--prompts", 4)
    assert "after 4 prompts" in lensport("fit", model, "--out", tmp_path / "lens", *LONG_FIT).err
    assert_same(load_file(tmp_path / "lens/transports.safetensors"), long_fit, 0)


def test_two_torchrun_processes_give_the_same_j(model, long_fit, tmp_path):
    assert_same(fit_in_two_processes(model, tmp_path / "lens", *LONG_FIT, "--batch-size", 5), long_fit)


def test_a_changed_fit_is_refused_by_name_and_kept(model, model_of, tmp_path):
    corpus = write_corpus(tmp_path / "c.txt", "The first prompt is here.", "The second prompt is here.")
    other = write_corpus(tmp_path / "d.txt", "The first prompt is here.", "The second one has changed.")
    out, options = tmp_path / "lens", ("--corpus", corpus, "--skip-first", SKIP)
    fit(model, out, *options)
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    for change, named in [
        (("--skip-first", 4), "--skip-first changed from 3 to 4"),
        (("--estimator", "same_position"), "--estimator"),
        (("--sites", "1"), "--sites"),
        (("--method", "relevance"), "--method changed"),
        (("--target-block", 1), "--target-block changed"),
        (("--corpus", other), "corpus changed at prompt 2"),
        (("--prompts", 1), "has used 2 prompts"),
    ]:
        assert named in refusal("fit", model, "--out", out, *options, *change)
    assert "model (its weights) changed" in refusal("fit", model_of("olmo2"), "--out", out, *options)
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before
    (out / "checkpoint.safetensors").write_bytes(before["checkpoint.safetensors"][:-8] + b"damaged!")
    assert "damaged" in refusal("fit", model, "--out", out, *options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--max-seq-len", 17), "leaves no position"),
        (("--sites", "9"), "blocks 0 to 2"),
        (("--sites", "x"), "'x'"),
        (("--device", "cuda:99"), "CUDA devices"),
        (("--corpus", "absent.txt"), "no such file"),
        (("--prompts", 0), "--prompts"),
        (("--target-block", 3), "blocks 0 to 2"),
        (("--target-block", 0, "--sites", 1), "comes after"),
        (("--tune-on", "set.json"), "--method jpp"),
    ],
)
def test_bad_options_get_one_line(options, cause, model, tmp_path):
    assert cause in refusal("fit", model, "--out", tmp_path / "lens", *options)
    assert not list(tmp_path.iterdir())
