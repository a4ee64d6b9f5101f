"""Several lenses in one bundle: each reads by its own matrices, and none disturbs another."""

import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch

import lensport
from lensport.backend.projection import GraphProjector
from tests.support import commands, tiny
from tests.support.bundles import engine_of, manifest_of
from tests.support.commands import messages_of, refusal
from tests.support.hosting import Gate
from tests.support.oracle import Oracle, assert_matches, hook_for, tokens_of
from tests.support.paths import open_on, tolerance_of

GENERATOR = torch.Generator().manual_seed(0)
MATRICES = {
    name: {b: torch.randn(32, 32, generator=GENERATOR) for b in blocks}
    for name, blocks in (("full", (0, 1)), ("late", (1,)))
}
STEER = {"kind": "steer", "sites": ["block.001.post"], "token_id": 90, "strength": 0.6}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lenses")
    for name, matrices in MATRICES.items():
        torch.save({"J": matrices, "n_prompts": 3}, folder / f"{name}.pt")
    return [f"{name}={folder / name}.pt" for name in MATRICES]


@pytest.fixture(scope="module")
def three(bundle, sources, tmp_path_factory):
    out = tmp_path_factory.mktemp("three") / "bundle"
    commands.lensport("add-lens", bundle, *sources, "--out", out)
    return out


@pytest.mark.parametrize("path", ["fused", "portable", "gpu"])
def test_requests_of_one_batch_read_and_steer_through_their_own_lenses(
    path, model, bundle_of, three, sources, tmp_path
):
    if path == "gpu":
        three = tmp_path / "half"
        commands.lensport("add-lens", bundle_of("qwen3", "--dtype", "float16"), *sources, "--out", three)
    oracle, asked = Oracle(model, three), [(name, edits) for edits in ([], [STEER]) for name in (None, "late", "full")]
    with open_on(path, three, max_context=64) as lens:
        assert lens.lenses == ["jacobian", "full", "late"]
        gate = Gate(engine_of(lens))
        analyses = [
            lens.analyze("Which lens?", max_new_tokens=9 - 6 * len(e), lens=name, interventions=e) for name, e in asked
        ]
        gate.open()
        answers = [msgspec.to_builtins(list(each)) for each in analyses]
        answers.append(messages_of(lens, "Alone", max_new_tokens=3, lens="late"))
    for (name, edits), messages in zip([*asked, ("late", [])], answers, strict=True):
        own = oracle.with_lens(MATRICES.get(name, {}))
        assert (messages[0]["lens"], len(messages[0]["sites"])) == (name or "jacobian", 2 if name == "late" else 3)
        edit = hook_for(own, edits, [token["id"] for token in tokens_of(messages)])
        assert_matches(own, messages, max(2e-3, 2 * tolerance_of(three)), edit=edit)


def test_a_further_lens_adds_only_its_matrices_and_no_work_for_other_requests(bundle, three, lens, monkeypatch):
    before, after = (manifest_of(each)["lensport"] for each in (bundle, three))
    for name in set(before["files"]) - {"README.md", "validation.json"}:
        assert (three / name).samefile(bundle / name)
    added = sum(file["size"] for name, file in after["files"].items() if name not in before["files"])
    assert 0 < added - 5 * 32 * 32 * 4 < 2000
    assert [(each["name"], each["method"], each["origin"]["source"]) for each in after["lenses"][1:]] == [
        ("full", "jacobian", "full.pt"),
        ("late", "jacobian", "late.pt"),
    ]
    assert all(each["fingerprint"] == after["files"][each["artifact"]]["fingerprint"] for each in after["lenses"])
    commands.lensport("verify", bundle)
    commands.lensport("verify", three)
    used, project = set(), GraphProjector.project
    monkeypatch.setattr(GraphProjector, "project", lambda *args: used.update(w.lens for w in args[2]) or project(*args))
    with lensport.open(three) as opened:
        assert messages_of(opened, "Same", max_new_tokens=2)[1:] == messages_of(lens, "Same", max_new_tokens=2)[1:]
        assert used == {0}
        for fields, cause in (({"lens": "x"}, "has jacobian, full, late"), ({"lens": "late", "sites": 0}, "has no J")):
            with pytest.raises(lensport.LensportError, match=cause):
                opened.analyze("a", **fields)


def test_export_takes_named_lenses_and_a_manifest_rebuilds_them(model, three, sources, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model, model.name)
    shutil.copytree(three, "three")
    digest = lensport.export(model.name, "out", lens={"a": "three#full", "b": "three"})
    assert commands.lensport("export", "out/lens-manifest.json", "--out", "again").out.strip() == digest
    with lensport.open("out") as lens:
        assert lens.lenses == ["a", "b"]
        oracle = Oracle(model, three)
        for name, matrices in ((None, MATRICES["full"]), ("b", {})):
            assert_matches(oracle.with_lens(matrices), messages_of(lens, "Named", max_new_tokens=1, lens=name))


def test_a_released_bundle_takes_a_lens(tmp_path):
    old = Path(__file__).parents[1] / "fixtures/bundle-format-1"
    *sites, last = manifest_of(old)["sites"]
    matrices = {site["order"]: torch.randn(last["width"], last["width"], generator=GENERATOR) for site in sites}
    torch.save({"J": matrices}, tmp_path / "lens.pt")
    commands.lensport(
        "add-lens", shutil.copytree(old, tmp_path / "old"), f"new={tmp_path / 'lens.pt'}", "--out", tmp_path / "old"
    )
    with lensport.open(tmp_path / "old") as lens:
        found = lens.activations("Old", lens="new")
    np.testing.assert_allclose(found.projections[:, 0], found.residuals[:, 0] @ matrices[0].numpy().T, atol=1e-3)


def test_a_base_models_lens_goes_on_a_fine_tune_only_when_allowed(model, bundle, tmp_path):
    tuned = shutil.copytree(model, tmp_path / "tuned")
    tiny.scale_weight(tuned, "model.layers.1.mlp.up_proj.weight", 1.1)
    assert "--allow-other-model" in refusal("export", tuned, "--lens", bundle, "--out", tmp_path / "out")
    commands.lensport("export", tuned, "--lens", bundle, "--allow-other-model", "--out", tmp_path / "out")
    assert manifest_of(tmp_path / "out")["lensport"]["lenses"][0]["origin"]["model_match"] == "other"
    assert "fitted on another model" in commands.lensport("inspect", tmp_path / "out").out
    found = json.loads(commands.lensport("compare", bundle, tmp_path / "out", "Two checkpoints", "--json").out)
    assert found["overlap"][0]["top_10"] == 1 > found["overlap"][1]["top_10"]


@pytest.mark.parametrize(
    ("name", "cause"), [("jacobian", "two lenses"), ("logit", "can't be named"), ("a b", "can't be named")]
)
def test_a_bad_name_leaves_nothing(name, cause, bundle, sources, tmp_path):
    assert cause in refusal("add-lens", bundle, sources[0].replace("full=", f"{name}="), "--out", tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_eval_scores_every_lens_under_one_filter_from_a_bundle_or_a_url(model, three, tmp_path):
    oracle, path = Oracle(model, three), tmp_path / "set.json"
    items = [{"prompt": f"Item {n} is", "intermediates": ["abcdefgh"[n], "."]} for n in range(8)]
    path.write_text(json.dumps(items))
    texts = [oracle.tokenizer.decode([i]) for i in range(oracle.real)]
    words = np.array(
        [i > 1 and "\ufffd" not in text and any(c.isalnum() for c in text) for i, text in enumerate(texts)]
    )
    with commands.serving(three) as server:
        runs = [(three,), (server.url, "--words")]
        plain, filtered = (json.loads(commands.lensport("eval", *run, path, "--json").out) for run in runs)
    assert (plain["intermediates_left_out"], filtered["intermediates_left_out"]) == (0, 8)
    assert list(plain["by_site"]) == ["block.001.post", "block.002.post"]
    for number, item in enumerate(items):
        word, residuals = item["intermediates"][0], oracle.residuals(oracle.tokenizer(item["prompt"]).input_ids)
        for name in ("jacobian", "full", "late", "logit"):
            own = oracle.with_lens(MATRICES.get(name, {}))
            rows = np.array(
                [own.logits(s, "logit" if name == "logit" else "jacobian", residuals)[-1] for s in plain["by_site"]]
            )
            best = rows[:, [texts.index(word), texts.index(f" {word}")]].max(1, keepdims=True)
            for scores, ranks, most in (
                (plain, (rows >= best).sum(1), np.inf),
                (filtered, (rows >= best)[:, words].sum(1), 100),
            ):
                expected = {"site": list(plain["by_site"])[ranks.argmin()], "rank": ranks.min()}
                assert scores["by_item"][number]["best"][name][word] == (
                    expected if ranks.min() <= most else dict.fromkeys(expected)
                )
    assert "late - jacobian" in commands.lensport("eval", three, path).out


def test_compare_gives_the_overlap_and_the_tokens_that_move_most(model, three):
    oracle = Oracle(model, three)
    residuals = oracle.residuals(oracle.tokenizer("Compare").input_ids)
    first, second = (
        np.array([own.logits(s, "jacobian", residuals) for s in oracle.sites])
        for own in (oracle, oracle.with_lens(MATRICES["full"]))
    )
    found = json.loads(commands.lensport("compare", three, "#full", "Compare", "--json").out)
    for overlap, ours, theirs in zip(found["overlap"], np.argsort(-first), np.argsort(-second), strict=True):
        assert overlap["top_1"] == pytest.approx(np.mean(ours[:, 0] == theirs[:, 0]))
        assert overlap["top_10"] == pytest.approx(
            np.mean([len({*a[:10]} & {*b[:10]}) / 10 for a, b in zip(ours, theirs, strict=True)])
        )
    before, after = (torch.tensor(rows).softmax(-1).mean((0, 1)).numpy() for rows in (first, second))
    for mover, token_id in (
        (found["rising"][0], (after - before).argmax()),
        (found["falling"][0], (after - before).argmin()),
    ):
        assert [mover[key] for key in ("id", "first", "second")] == pytest.approx(
            [token_id, before[token_id], after[token_id]], rel=1e-3
        )
    assert "Rise in mean probability" in commands.lensport("compare", f"{three}#late", f"{three}#logit", "Compare").out
