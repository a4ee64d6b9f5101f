"""Other people's lenses in, and ours out."""

import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import lensport
from lensport_exporter.fit.checkpoint import Checkpoint
from lensport_exporter.lenses.adopt import Host, adopt_lens
from lensport_exporter.lenses.formats import read_stored
from lensport_exporter.lenses.published import locate_lens
from lensport_exporter.model.loaded import load_pinned
from lensport_exporter.model.source import pin
from tests.support import commands
from tests.support.bundles import manifest_of
from tests.support.hub import COMMIT, mock_hub
from tests.support.oracle import Oracle, assert_matches
from tests.support.tiny import WIDTH

J = {block: torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(block)).half() for block in (0, 1)}
PT = {"J": J, "n_prompts": 5, "source_layers": [0, 1], "d_model": WIDTH}


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.fixture(scope="module")
def adopt(model):
    loaded = load_pinned(pin(str(model), None), add_bos=False)

    def adopted(source, sites=None, name=loaded.source.name, **options):
        located = locate_lens(str(source), name)
        return adopt_lens(
            located, read_stored(located.path), replace(Host.of_model(loaded), name=name), sites, **options
        )

    return adopted


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, path)
    return path


def assert_is_j(lens):
    np.testing.assert_array_equal(list(lens.transports.values()), [J[0], J[1], np.eye(WIDTH)])


def test_a_reference_file_becomes_a_bundle_that_says_what_is_unproved(model, tmp_path):
    source, out = saved(tmp_path / "lens.pt", PT), tmp_path / "out"
    outcome = commands.lensport("export", model, "--lens", source, "--sites", "1", "--out", out)
    assert "names no model" in outcome.err and "names no model" in (out / "validation.json").read_text()
    assert torch.equal(load_file(out / "transports.safetensors")["transport.0000"], J[1].float())
    with lensport.open(out) as lens:
        assert lens.sites == ["block.001.post", "block.002.post"]
        messages = commands.messages_of(lens, "Imported", max_new_tokens=2)
    assert messages[1]["tokens"][0]["text"] == "<s>"
    assert_matches(Oracle(model, out), messages)


def test_a_checkpoint_is_divided_by_its_count_with_a_warning(adopt, tmp_path):
    lens = adopt(saved(tmp_path / "ckpt.pt", {"jacobian_sum": {b: 4 * m.float() for b, m in J.items()}, "n_done": 4}))
    assert_is_j(lens)
    assert "unfinished" in lens.origin.notes[0]


def test_a_bare_folder_of_transports_keeps_its_means(adopt, tmp_path):
    tensors = {f"transport.{i:04d}": matrix for i, matrix in enumerate([*J.values(), torch.eye(WIDTH).half()])}
    means = {f"mean.source.{i:04d}": torch.full([WIDTH], i + 1.0).half() for i in range(3)}
    save_file(tensors | means | {"mean.target": torch.full([WIDTH], 3.0).half()}, tmp_path / "transports.safetensors")
    lens = adopt(tmp_path)
    assert_is_j(lens)
    np.testing.assert_array_equal(lens.project(1, np.full(WIDTH, 2.0)), np.full(WIDTH, 3.0))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"J": {0: torch.eye(8), 1: torch.eye(8)}}, "width is 32"),
        ({"J": J | {2: J[0], 3: J[0]}}, "depth is 3"),
        ({"J": J | {2: J[0]}}, "deeper model"),
        ({"J": {0: J[0]}}, "--sites 0-0"),
        ({"J": J | {1: (J[1].float() * 7e4).half()}}, "non-finite"),
        ({"J": {}}, "holds no J"),
        ({"J": {0: "text"}}, "not a readable lens"),
        ({"weights": J}, "not a lens"),
        (PT | {"provenance": {"capture_point": "block_input"}}, "only block_output"),
        (PT | {"provenance": {"stream_reduce": "mean"}}, "several residual streams"),
        (PT | {"metadata": {"hook_convention": "blocks.{layer}.hook_in"}}, "only a block's output"),
        (PT | {"metadata": {"processing": {"compatibility_mode": True}}}, "compatibility mode"),
        (PT | {"provenance": {"target_layer": 7}}, "targets block 7"),
        (PT | {"provenance": {"target_layer": 1}}, "not the identity"),
        (PT | {"target_layer": 0}, "later block 1"),
        ({f"{i}.weight": J[0] for i in range(4)}, "depth 4"),
    ],
)
def test_a_lens_that_does_not_fit_is_refused(content, cause, adopt, tmp_path):
    with pytest.raises(lensport.LensportError, match=cause):
        adopt(saved(tmp_path / "lens.pt", content))


def test_no_add_bos_overrules_a_reference_file_and_our_own_lens_brings_its_bos(model, tmp_path):
    source = saved(tmp_path / "lens.pt", PT)
    outcome = commands.lensport("export", model, "--lens", source, "--no-add-bos", "--out", tmp_path / "none")
    assert "fitted after a BOS" in outcome.err
    commands.lensport("fit", model, *commands.QUICK_FIT, "--add-bos", "--out", tmp_path / "fit")
    commands.lensport("export", model, "--lens", tmp_path / "fit", "--out", tmp_path / "ours")
    assert [manifest_of(tmp_path / name)["lensport"]["text"]["added_bos_id"] for name in ("none", "ours")] == [None, 0]


def test_what_a_file_says_of_itself_is_believed_and_recorded(adopt, tmp_path):
    config = {"hf_model_name": "owner/qwen3", "num_prompts_trained_on": 64, "relative_end_transport_layer": -2}
    jpp = saved(tmp_path / "a.pt", {"parameters": {"jacobians": {0: J[0]}}, "source_layers": [0], "config": config})
    provenance = {"model_id": "owner/qwen3", "target_layer": 1, "n_prompts": 25, "config_json": '{"estimator": "relp"}'}
    second_last = {"J": {0: J[0], 1: torch.eye(WIDTH)}}
    r_lens = saved(tmp_path / "b.pt", second_last | {"provenance": provenance})
    for path, method, prompts, stated in ((jpp, "jpp", 64, config), (r_lens, "relevance", 25, provenance)):
        lens = adopt(path)
        assert (lens.description.method, lens.description.n_prompts, lens.description.target_block) == (
            method,
            prompts,
            1,
        )
        assert lens.origin.stated == {key: str(value) for key, value in stated.items()}
        assert lens.origin.model_match == "name"
        np.testing.assert_array_equal(lens.transports[0], J[0])
        with pytest.raises(lensport.LensportError, match="allow-other-model"):
            adopt(path, name="owner/qwen3-tuned")
        assert adopt(path, name="owner/qwen3-tuned", allow_other_model=True).origin.model_match == "other"
    unsaid = adopt(saved(tmp_path / "c.pt", second_last))
    assert unsaid.description.target_block == 1 and "is the identity" in unsaid.origin.notes[-1]


@pytest.mark.parametrize(("estimator", "method"), [("relevance_lens", "relevance"), ("jacobian_lens", "jacobian")])
def test_transformer_lens_names_its_model_and_method_under_metadata(estimator, method, adopt, tmp_path):
    metadata = {"model_name": "owner/qwen3", "estimator": estimator, "target_layer": 2, "corpus": "relevance"}
    metadata |= {"hook_convention": "blocks.{layer}.hook_out", "processing": {"compatibility_mode": False}}
    lens = adopt(path := saved(tmp_path / "lens.pt", PT | {"metadata": metadata}))
    assert_is_j(lens)
    assert (lens.description.method, lens.description.model_name) == (method, "owner/qwen3")
    assert lens.origin.stated["estimator"] == estimator
    with pytest.raises(lensport.LensportError, match="fitted on another model"):
        adopt(path, name="owner/other")


def save_arrays(folder):
    """An .npz as jlens-qwen36 saves one, and a folder as jlens-mlx does."""
    (folder / "mlx").mkdir(parents=True)
    np.savez(folder / "fit.npz", **{f"J_{block}": J[block].numpy() for block in J}, n_prompts=20, d_model=WIDTH)
    (folder / "fit.provenance.json").write_text('{"model_id": "owner/qwen3", "host": "a-laptop"}')
    save_file({str(block): J[block].float() for block in J}, folder / "mlx/lens.safetensors")
    (folder / "mlx/lens.sidecar.json").write_text('{"hf_model_name": "owner/qwen3", "n_prompts": 20}')
    return folder


@pytest.mark.parametrize("name", ["fit.npz", "mlx", "mlx/lens.safetensors"])
def test_arrays_by_block_are_read_with_their_sidecars(name, adopt, tmp_path):
    folder = save_arrays(tmp_path / "repo")
    with mock_hub({"owner/lenses": folder}, tmp_path):
        for lens in (adopt(folder / name), adopt(f"owner/lenses@main/{name}")):
            assert_is_j(lens)
            assert (lens.description.n_prompts, lens.origin.model_match) == (20, "name")
            assert "host" not in lens.origin.stated
    with pytest.raises(lensport.LensportError, match="fitted on another model"):
        adopt(folder / name, name="owner/other")


def test_arrays_may_target_an_earlier_block(adopt, tmp_path):
    save_file({"0": J[0], "1": torch.eye(WIDTH)}, tmp_path / "lens.safetensors")
    (tmp_path / "lens.sidecar.json").write_text('{"target_layer": 1}')
    assert adopt(tmp_path).description.target_block == 1


def test_arrays_that_are_unknown_pickled_or_cut_short_are_refused(adopt, tmp_path):
    path, matrices = tmp_path / "lens.npz", {f"J_{block}": J[block].numpy() for block in J}
    for extra, cause in ((np.ones(WIDTH), "'extra' is no block's J"), (Payload(tmp_path / "ran"), "not a readable")):
        np.savez(path, **matrices, extra=extra)
        with pytest.raises(lensport.LensportError, match=cause):
            adopt(path)
    assert not (tmp_path / "ran").exists()
    for size in (100, 0):
        path.write_bytes(path.read_bytes()[:size])
        with pytest.raises(lensport.LensportError, match="not a readable"):
            adopt(path)


def test_a_published_tuned_lens_is_found_in_its_space(adopt, tmp_path):
    for name, scale in (("owner/qwen3", 1), ("owner/other", 2)):
        saved(tmp_path / "space/lens" / name / "params.pt", {f"{i}.weight": scale * J[0] / 9 for i in range(3)})
        (tmp_path / "space/lens" / name / "config.json").write_text(json.dumps({"base_model_name_or_path": name}))
    space = "spaces/AlignmentResearch/tuned-lens"
    with mock_hub({space: tmp_path / "space"}, tmp_path):
        for source, recorded in (
            ("tuned-lens", f"tuned-lens@{COMMIT}"),
            (f"hf://{space}/lens/owner/qwen3", f"hf://{space}@{COMMIT}/lens/owner/qwen3"),
        ):
            lens = adopt(source, name="owner/qwen3")
            assert (lens.description.model_name, lens.origin.source) == ("owner/qwen3", recorded)
            np.testing.assert_array_equal(adopt(recorded).transports[0], torch.eye(WIDTH) + J[0] / 9)
        with pytest.raises(lensport.LensportError, match="no lens for owner/absent"):
            locate_lens("tuned-lens", "owner/absent")
        with pytest.raises(lensport.LensportError, match="no lens at lens/absent"):
            locate_lens(f"hf://{space}/lens/absent", "qwen3")


def test_a_tuned_lens_reads_a_blocks_output_with_the_next_translator(adopt, tmp_path):
    torch.manual_seed(0)
    translators = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(3)).requires_grad_(False)
    saved(tmp_path / "params.pt", translators.state_dict())
    (tmp_path / "config.json").write_text('{"base_model_name_or_path": "qwen3", "d_model": 32}')
    lens, h = adopt(tmp_path), torch.randn(5, WIDTH)
    assert (lens.description.method, lens.origin.model_match) == ("tuned", "name")
    for block, expected in enumerate([h + translators[1](h), h + translators[2](h), h]):
        np.testing.assert_allclose(lens.project(block, h.numpy()), expected, atol=1e-5)


def test_pickled_code_never_runs(adopt, tmp_path):
    with pytest.raises(lensport.LensportError, match="pickled code"):
        adopt(saved(tmp_path / "lens.pt", PT | {"extra": Payload(tmp_path / "ran")}))
    assert not (tmp_path / "ran").exists()


def test_another_models_lens_is_refused_by_fingerprint(adopt, bundle_of):
    with pytest.raises(lensport.LensportError, match="fitted on another model"):
        adopt(bundle_of("olmo2"))


def test_hub_files_and_neuronpedias_layout_are_found_and_pinned(adopt, bundle, tmp_path):
    for name, listed, content in (("base", "owner/qwen3", PT), ("chat", "owner/qwen3-instruct", {"J": {}})):
        folder = tmp_path / "repo" / name / "jlens/Salesforce-wikitext"
        saved(folder / f"{name}_jacobian_lens.pt", content)
        (folder / "config.yaml").write_text(f"hf_model_name: {listed}\n")
    saved(tmp_path / "repo/big/jlens/Salesforce-wikitext/Big_jacobian_lens_n1000.pt", PT)
    saved(tmp_path / "repo/base/jpp/Salesforce-wikitext/base_jpp_lens.pt", {"parameters": {"jacobians": J}})
    inner = "base/jlens/Salesforce-wikitext/base_jacobian_lens.pt"
    with mock_hub({"neuronpedia/jacobian-lens": tmp_path / "repo", "owner/ours": bundle}, tmp_path):
        for source, recorded in (
            ("neuronpedia", f"neuronpedia@{COMMIT}"),
            (f"neuronpedia/jacobian-lens@main/{inner}", f"neuronpedia/jacobian-lens@{COMMIT}/{inner}"),
            (tmp_path / "repo", "repo"),
            ("neuronpedia:jpp", f"neuronpedia:jpp@{COMMIT}"),
        ):
            assert_is_j(lens := adopt(source))
            assert lens.origin.source == recorded
        assert adopt("neuronpedia:jpp").description.method == "jpp"
        assert_is_j(adopt("neuronpedia", name="owner/big"))
        assert adopt("owner/ours@main").origin.model_match == "fingerprint"
        with pytest.raises(lensport.LensportError, match="no lens for owner/other"):
            locate_lens("neuronpedia", "owner/other")


def test_save_pt_writes_the_references_fields(adopt, bundle, tmp_path):
    commands.lensport("save-pt", bundle, "--out", tmp_path / "lens.pt")
    content, ours = torch.load(tmp_path / "lens.pt", weights_only=True), load_file(bundle / "transports.safetensors")
    assert (content["n_prompts"], content["source_layers"], content["d_model"]) == (2, [0, 1], WIDTH)
    assert all(torch.equal(content["J"][block], ours[f"transport.{block:04d}"]) for block in (0, 1))
    assert adopt(tmp_path / "lens.pt").origin.model_match == "fingerprint"


def test_a_released_checkpoint_and_lens_still_open():
    folder = Path(__file__).parents[1] / "fixtures/lens-format-1"
    checkpoint, stored = Checkpoint.load(folder), read_stored(folder)
    assert stored.description.n_prompts == sum(checkpoint.progress.counts) == len(stored.prompts) == 2
    np.testing.assert_array_equal(checkpoint.halves.sum(0)[0] / 2, stored.transports[0])
    assert stored.report.fitting.model == json.loads((folder / "fit-report.json").read_text())["fitting"]["model"]
