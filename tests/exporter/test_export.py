"""An export repeats to the byte, proves itself, and never harms what is already there."""

import errno
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import lensport as api
from lensport_exporter import assembly, atomic
from lensport_exporter.fit.checkpoint import Checkpoint
from lensport_exporter.graphs import lowering
from lensport_exporter.layers import weights
from lensport_exporter.model.source import pin
from lensport_exporter.recipes import read_recipe
from tests.support import tiny
from tests.support.bundles import manifest_of
from tests.support.commands import QUICK_FIT, lensport, messages_of, refusal, wait_until
from tests.support.environments import ROOT
from tests.support.hub import COMMIT, mock_hub
from tests.support.oracle import Oracle, assert_matches


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_new_process_rebuilds_the_same_bytes_from_the_manifest(model, bundle, scratch_bundle):
    command = [sys.executable, "-m", "lensport", "export", bundle / "lens-manifest.json", "--out", scratch_bundle]
    inode = scratch_bundle.stat().st_ino
    digest = subprocess.check_output(command, cwd=model.parent, text=True)
    assert scratch_bundle.stat().st_ino != inode
    assert contents(scratch_bundle) == contents(bundle)
    assert digest == f"sha256:{(bundle / 'lens-manifest.sha256').read_text()[:64]}\n"
    assert [path.name for path in scratch_bundle.parent.iterdir()] == ["bundle"]


def test_optimums_command_is_the_same_export_and_shards_hold_the_same_weights(model, bundle, tmp_path, monkeypatch):
    program = Path(sys.executable).with_name("optimum-cli")
    subprocess.run([program, "export", "lensport", model, tmp_path / "out", *map(str, QUICK_FIT)], check=True)
    assert contents(tmp_path / "out") == contents(bundle)
    monkeypatch.setattr(weights, "_SHARD_BYTES", 50_000)
    lensport("export", model, "--lens", bundle, "--out", tmp_path / "out")
    sizes = [path.stat().st_size for path in (tmp_path / "out").glob("decoder*.safetensors")]
    assert len(sizes) > 2
    assert max(sizes) < 51_000


def test_no_file_tells_of_the_machine(bundle, model):
    for name, data in contents(bundle).items():
        for text in (str(model.parent), str(bundle.parent), sys.prefix, "site-packages", '.py"'):
            assert text.encode() not in data, name


def test_validation_holds_measurements_and_the_readme_is_a_model_card(bundle):
    tests = {test["name"]: test for test in json.loads((bundle / "validation.json").read_text())["tests"]}
    assert {"tokenizer_parity", "chat_parity", "residual_parity", "whole_chunked_stepwise"} < set(tests)
    assert 0 < tests["logit_parity"]["measurements"]["all_sites"] < tests["logit_parity"]["tolerance"] == 2e-3
    assert 0 < tests["finite_difference"]["measurements"]["relative_error"] < 1e-3
    assert tests["matrix_orientation"]["measurements"]["if_transposed"] > 0.1
    front = yaml.safe_load((bundle / "README.md").read_text().split("---\n")[1])
    assert (front["library_name"], front["base_model"]) == ("blah-jlens", "qwen3")


def test_a_hub_model_is_pinned_and_an_affine_lens_is_served(model, tmp_path):
    (tmp_path / "corpus.jsonl").write_text('{"text": "A prompt to take the means from."}')
    fit = 'corpus = "corpus.jsonl"\nskip_first = 3\ncentering = "affine"'
    (tmp_path / "recipe.toml").write_text(f'model = "owner/tiny"\n[fit]\n{fit}', "utf-8-sig", newline="\r\n")
    with mock_hub({"owner/tiny": model}, tmp_path):
        assert "no such revision" in refusal("export", "owner/tiny", "--revision", "v9", "--out", tmp_path / "out")
        assert "no folder or Hub repository" in refusal("export", "owner/absent", "--out", tmp_path / "out")
        digest = lensport("export", tmp_path / "recipe.toml", "--out", tmp_path / "out").out
    with mock_hub(None, tmp_path, offline=True):
        assert lensport("export", tmp_path / "recipe.toml", "--out", tmp_path / "out").out == digest
    with mock_hub(None, tmp_path):
        assert pin("owner/tiny", None).revision == COMMIT
    with api.open(tmp_path / "out", revision=COMMIT) as lens:
        assert lens.manifest["lens"]["centering"]["mode"] == "affine"
        assert_matches(Oracle(model, tmp_path / "out"), messages_of(lens, "Centered", max_new_tokens=2))


def test_a_graph_that_disagrees_is_not_kept(model, bundle, scratch_bundle, monkeypatch):
    norm_node = lowering.norm_node
    monkeypatch.setattr(lowering, "norm_node", lambda graph, x, norm: graph.Mul(norm_node(graph, x, norm), 1.01))
    assert "disagrees with PyTorch" in refusal("export", model, "--out", scratch_bundle, *QUICK_FIT)
    assert contents(scratch_bundle) == contents(bundle)
    assert [path.name for path in scratch_bundle.parent.iterdir()] == ["bundle"]


def test_a_full_disk_keeps_the_old_bundle_and_the_fit(model, bundle, scratch_bundle, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(assembly, "seal", full)
    line = refusal("export", model, "--out", scratch_bundle, *QUICK_FIT)
    assert "No space left" in line
    assert str(scratch_bundle) in line
    assert contents(scratch_bundle) == contents(bundle)
    kept = scratch_bundle.with_name("bundle.fit") / "transports.safetensors"
    assert kept.read_bytes() == (bundle / "transports.safetensors").read_bytes()


def test_a_killed_export_keeps_the_old_bundle_and_resumes_its_fit(model, bundle, scratch_bundle):
    arguments = list(
        map(str, ["export", model, "--out", scratch_bundle, *QUICK_FIT, "--prompts", 8, "--batch-size", 1])
    )
    process = subprocess.Popen([sys.executable, "-m", "lensport", *arguments], stderr=subprocess.PIPE, text=True)
    fit = scratch_bundle.with_name("bundle.fit")
    with process:
        wait_until(lambda: process.stderr.readline().startswith("Tracing"))
        assert "another lensport is writing" in refusal(*arguments)
        wait_until(lambda: (fit / "checkpoint.safetensors").exists() and Checkpoint.load(fit).progress.prompts_done)
        process.kill()
    assert contents(scratch_bundle) == contents(bundle)
    assert "Resuming" in lensport(*arguments).err
    assert manifest_of(scratch_bundle)["lens"]["n_prompts"] == 8


def test_a_users_own_fit_beside_the_bundle_is_left_alone(model, bundle, tmp_path):
    lensport("fit", model, "--out", tmp_path / "out.fit", *QUICK_FIT)
    (tmp_path / "out.fit/notes.txt").write_text("mine")
    before = contents(tmp_path / "out.fit")
    lensport("export", model, "--out", tmp_path / "out", *QUICK_FIT)
    assert contents(tmp_path / "out.fit") == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "out.fit"]


def test_a_folder_that_cannot_be_renamed_is_filled_from_inside(model, bundle, scratch_bundle, monkeypatch):
    """As a mount point can't."""
    monkeypatch.setattr(atomic, "_reachable_by_rename", lambda _: False)
    (scratch_bundle / "decoder.onnx").write_bytes(b"old")
    inode = scratch_bundle.stat().st_ino
    lensport("export", model, "--out", scratch_bundle, *QUICK_FIT)
    assert (scratch_bundle.stat().st_ino, contents(scratch_bundle)) == (inode, contents(bundle))


def test_only_a_bundle_is_ever_replaced(model, scratch_bundle, tmp_path):
    (scratch_bundle / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    for out, cause in (
        (tmp_path, "not a bundle"),
        (scratch_bundle / "notes.txt", "not a bundle"),
        (scratch_bundle, "notes.txt"),
    ):
        assert cause in refusal("export", model, "--out", out)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "only safetensors"),
        (lambda folder: (folder / "config.json").write_text('{"model_type": "x", "auto_map": {}}'), "remote code"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "can't load"),
        (lambda folder: tiny.scale_weight(folder, "model.norm.weight", float("nan")), "NaN"),
    ],
)
def test_a_bad_model_gets_one_line(change, cause, model, tmp_path):
    change(shutil.copytree(model, tmp_path / "model"))
    assert cause in refusal("export", tmp_path / "model", "--out", tmp_path / "out")


@pytest.mark.parametrize(
    ("text", "cause"),
    [('model = "a', "not valid TOML"), ('model = "a/b"\n[fit]\npromts = 2', "promts"), ("", "`model`")],
)
def test_a_bad_recipe_gets_one_line(text, cause, tmp_path):
    (tmp_path / "RECIPE.TOML").write_text(text)
    assert cause in refusal("export", tmp_path / "RECIPE.TOML", "--out", tmp_path / "out")


def test_the_committed_recipes_are_pinned():
    paths = list((ROOT / "artifacts").glob("*.toml"))
    assert paths and all(re.fullmatch("[0-9a-f]{40}", read_recipe(str(path), {}, {}).revision) for path in paths)
