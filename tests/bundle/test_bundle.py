"""A server serves exactly the bundle that it was told to, or nothing."""

import hashlib
import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load_file

import lensport
from lensport.bundle.folder import open_bundle
from tests.support.bundles import backend_of, manifest_of, reseal
from tests.support.commands import attempt, refusal, serving
from tests.support.hub import COMMIT, mock_hub

FIXTURES = Path(__file__).parents[1] / "fixtures"


def refused(folder, *options):
    return refusal("serve", folder, "--port", 0, *options)


def test_any_damaged_truncated_or_missing_file_is_named(scratch_bundle):
    paths = [path for path in scratch_bundle.rglob("*") if path.is_file()]
    assert len(paths) == 23
    for path in paths:
        whole, middle = path.read_bytes(), path.stat().st_size // 2
        for damaged in (whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :], whole[:middle]):
            path.write_bytes(damaged)
            assert path.name in refused(scratch_bundle)
        path.unlink()
        assert f"{path.name} is missing" in refused(scratch_bundle)
        path.write_bytes(whole)


def test_pins_refuse_any_other_bundle(bundle, server):
    revision = manifest_of(bundle)["model"]["revision"]
    digest = hashlib.sha256((bundle / "lens-manifest.json").read_bytes()).hexdigest()
    assert revision in refused(bundle, "--revision", "0" * 40)
    assert digest in refused(bundle, "--digest", "0" * 64)
    for source in (bundle, server.url):
        lensport.open(source, revision=revision, digest=digest).close()
        with pytest.raises(lensport.LensportError, match="not the pinned"):
            lensport.open(source, digest="0" * 64)


@pytest.mark.parametrize("name", ["../outside", "link", "{folder}/outside"])
def test_a_manifest_cannot_point_outside_its_folder(name, scratch_bundle, tmp_path):
    shutil.copy(scratch_bundle / "README.md", tmp_path / "outside")
    (scratch_bundle / "link").symlink_to(tmp_path / "outside")

    def add(manifest):
        files = manifest["lensport"]["files"]
        files[name.format(folder=tmp_path)] = files["README.md"]

    reseal(scratch_bundle, add)
    assert "points outside" in refused(scratch_bundle)


def test_a_newer_format_is_refused_by_name(scratch_bundle):
    reseal(scratch_bundle, lambda manifest: manifest.update(lensport={"format_version": 99}))
    assert "bundle format 99" in refused(scratch_bundle)


def test_wrong_numbers_are_refused_even_with_right_hashes(scratch_bundle):
    assert attempt("verify", scratch_bundle).status == 0
    path = scratch_bundle / "transports.safetensors"
    data, start = bytearray(path.read_bytes()), 8 + int.from_bytes(path.read_bytes()[:8], "little")
    data[start : start + 128] = bytes(128)
    path.write_bytes(data)
    reseal(scratch_bundle)
    assert "replay of PyTorch's golden values failed" in refused(scratch_bundle)
    outcome = attempt("verify", scratch_bundle)
    assert (outcome.status, outcome.out.count("PASS"), outcome.out.count("FAIL")) == (1, 1, 5)


def test_a_bundle_comes_from_the_hub_at_a_commit_and_then_serves_offline(bundle, lens, tmp_path):
    with mock_hub({"owner/bundle": bundle}, tmp_path):
        lensport.open("owner/bundle@main").close()
        assert "no such revision" in refusal("verify", "owner/bundle@v9")
    for revision, offline in ((COMMIT, False), ("main", False), ("main", True)):
        with mock_hub(None, tmp_path, offline=offline), lensport.open(f"owner/bundle@{revision}") as fetched:
            assert list(fetched.analyze("a", max_new_tokens=2)) == list(lens.analyze("a", max_new_tokens=2))


def test_a_model_is_not_downloaded_to_find_that_it_is_no_bundle(model, tmp_path):
    with mock_hub({"owner/model": model}, tmp_path):
        assert "lensport export owner/model" in refusal("verify", "owner/model@main")
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_folder_in_the_hubs_cache_serves(bundle, tmp_path):
    with mock_hub({"owner/bundle": bundle}, tmp_path):
        folder = Path(huggingface_hub.snapshot_download("owner/bundle"))
    assert (folder / "decoder.onnx").is_symlink()
    assert attempt("verify", folder).status == 0


def test_an_open_bundle_outlives_its_folder(scratch_bundle, lens, bundle_of):
    edit = {"kind": "steer", "sites": ["block.000.post"], "token_id": 5, "strength": 0.5}
    request = {"chat": [{"role": "user", "content": "Hi"}], "max_new_tokens": 2, "interventions": [edit]}
    with lensport.open(scratch_bundle) as opened:
        shutil.rmtree(scratch_bundle)
        shutil.copytree(bundle_of("gpt2"), scratch_bundle)
        assert list(opened.analyze(**request)) == list(lens.analyze(**request))


@pytest.mark.parametrize("name", ["transports.safetensors", "embeddings.safetensors"])
def test_a_file_cut_short_in_place_fails_health_and_requests_by_name(name, scratch_bundle):
    with serving(scratch_bundle) as server:
        (scratch_bundle / name).write_bytes(b"")
        for response in (server.get("/healthz"), server.post('{"prompt": "a"}')):
            assert response.status_code == 503
            assert name in response.text


def test_only_mapped_files_matter_once_a_bundle_is_open(scratch_bundle, lens):
    request = {"chat": [{"role": "user", "content": "Hi"}], "max_new_tokens": 2}
    with lensport.open(scratch_bundle) as opened:
        for path in scratch_bundle.rglob("*.*"):
            if path.suffix != ".safetensors" or path.parent.name == "fixtures":
                path.write_text("rewritten in place")
        assert opened.analyze(**request).collect().tokens == lens.analyze(**request).collect().tokens


def test_a_file_that_is_rewritten_between_its_hash_and_its_use_is_refused(scratch_bundle):
    opened = open_bundle(scratch_bundle)
    (scratch_bundle / "chat_template.jinja").write_text("another template")
    with pytest.raises(lensport.LensportError, match=r"chat_template\.jinja was rewritten"):
        _ = opened.prompter


def test_the_manifest_and_fixture_have_the_other_servers_types(bundle, oracle):
    manifest, golden = manifest_of(bundle), json.loads((bundle / "fixtures/golden.json").read_text())
    assert (manifest["chat"]["thinking_mode"], type(manifest["model"]["checkpoint"])) == (False, str)
    tensors = load_file(bundle / "fixtures" / golden["tensor_artifact"])
    logits = oracle.decode(oracle.residuals(golden["token_ids"])[-1]).numpy()
    np.testing.assert_allclose(tensors["logits.final"][0], logits, atol=1e-4)
    assert [row[0]["id"] for row in golden["final_top_k"]] == logits.argmax(1).tolist()


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("bundle-format-*")), ids=lambda path: path.name)
def test_a_released_format_still_opens_and_gives_its_golden_values(folder):
    outcome = attempt("verify", folder)
    assert (outcome.status, outcome.out.count("PASS")) == (0, 6)
    edit = {"kind": "swap", "sites": ["block.000.post"], "token_id": 5, "with_token_id": 6}
    with lensport.open(folder) as lens:
        grid = lens.analyze(chat=[{"role": "user", "content": "Hi"}], max_new_tokens=2, interventions=[edit]).collect()
        assert "".join(token.text for token in grid.tokens).startswith("<s><user>Hi</s>\n<assistant>")
        assert backend_of(lens).screening == (folder / "screen.onnx").exists()
