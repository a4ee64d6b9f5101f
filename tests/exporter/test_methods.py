"""The R-lens and J++ against brute force with their rules written out, and lenses that were fitted apart."""

import json
import random

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from lensport_exporter.fit.checkpoint import Checkpoint
from lensport_exporter.fit.tuning import Labels, _best_weights, cluster_jacobians
from tests.support import relevance
from tests.support.commands import QUICK_FIT, lensport, refusal
from tests.support.fits import assert_same, fit, fit_in_two_processes, prompts_of, write_corpus
from tests.support.oracle import Oracle

SKIP = 3
WORDS = random.Random(0)
PROMPTS = ["".join(WORDS.choices("aaaab.,1", k=length)) for length in (90, 60, 80, 70)]


def report_of(folder):
    return json.loads((folder / "fit-report.json").read_text())


@pytest.fixture
def jpp(tmp_path):
    items = [{"prompt": f"Item {number} is", "intermediates": ["abcdefghij"[number % 10]]} for number in range(30)]
    (tmp_path / "set.json").write_text(json.dumps({"items": items}))
    corpus = ("--corpus", write_corpus(tmp_path / "corpus.txt", *PROMPTS), "--skip-first", SKIP)
    return ("--method", "jpp", *corpus, "--tune-on", tmp_path / "set.json")


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "gemma2", "olmo2", "qwen3_5_text", "qwen3_moe", "qwen3_5_moe"])
def test_the_r_lens_is_brute_force_under_its_rules(family, model_of, tmp_path):
    lens, oracle = fit(model_of(family), tmp_path, *QUICK_FIT, "--method", "relevance"), Oracle(model_of(family))
    expected = {
        f"transport.{block:04d}": np.mean(
            [relevance.by_source(oracle, ids, block, SKIP).mean(0) for ids in prompts_of(tmp_path)], 0
        )
        for block in range(3)
    }
    assert_same(lens, expected, 1e-4)
    plain = np.mean([oracle.jacobian(ids, 0, SKIP) for ids in prompts_of(tmp_path)], 0)
    assert np.linalg.norm(lens["transport.0000"] - plain) > 0.05 * np.linalg.norm(plain)


def test_a_target_block_has_the_identity_and_earlier_blocks_lead_to_it(model, tmp_path):
    lens = fit(model, tmp_path, *QUICK_FIT, "--method", "relevance", "--target-block", 1)
    first = np.mean([relevance.by_source(Oracle(model), ids, 0, SKIP, 1).mean(0) for ids in prompts_of(tmp_path)], 0)
    assert_same(lens, {"transport.0000": first, "transport.0001": np.eye(32), "transport.0002": np.eye(32)}, 1e-4)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text", "qwen3_5_moe"])
def test_jpps_experts_are_brute_force_means_over_k_means_clusters(family, model_of, jpp, tmp_path):
    out, oracle = tmp_path / "lens", Oracle(model_of(family))
    lens, checkpoint = fit(model_of(family), out, *jpp), Checkpoint.load(out)
    for block, tuning in enumerate(report_of(out)["tuning"]):
        gradients = np.concatenate([relevance.by_source(oracle, ids, block, SKIP) for ids in prompts_of(out)])
        units = np.concatenate([oracle.residuals(ids)[block][SKIP:-1] for ids in prompts_of(out)])
        units /= np.linalg.norm(units, axis=1, keepdims=True)
        labels = (units @ checkpoint.clusters[block, :, :-1].T + checkpoint.clusters[block, :, -1]).argmax(1)
        # The width is under 64, so all components are kept, and each point is nearest to its own cluster's mean.
        centres = np.stack([units[labels == cluster].mean(0) for cluster in range(8)])
        assert (np.linalg.norm(units[:, None] - centres, axis=2).argmin(1) == labels).mean() > 0.99
        sizes = np.bincount(labels).tolist()
        assert sizes == tuning["cluster_sizes"] and min(sizes) < 50
        sums = np.stack([gradients[labels == cluster].sum(0) for cluster in range(8)])
        experts = np.stack(
            [total / size if size >= 50 else gradients.mean(0) for total, size in zip(sums, sizes, strict=True)]
        )
        found = {
            "sums": checkpoint.cluster_sums[:, block],
            "experts": cluster_jacobians(checkpoint, block),
            "J": lens[f"transport.{block:04d}"],
        }
        assert_same(found, {"sums": sums, "experts": experts, "J": np.tensordot(tuning["weights"], experts, 1)}, 1e-4)
        assert np.linalg.norm(tuning["weights"]) == pytest.approx(1)


def test_tuning_finds_a_mix_that_no_start_has():
    """Experts 2 and 5 share loud noise, and only their difference shows the intermediate."""
    generator, items = torch.Generator().manual_seed(0), torch.arange(40)
    logits = torch.randn(40, 8, 500, generator=generator)
    logits[:, [2, 5]] += 6 * torch.randn(40, 1, 500, generator=generator)
    logits[items, 2, items] += 6
    weights, hit_rate = _best_weights(logits, Labels(items, items[:, None].expand(-1, 2), torch.full([40], 1 / 40)))
    mixed = torch.einsum("e,nev->nv", weights, logits)
    assert hit_rate == pytest.approx(((mixed > mixed[items, items, None]).sum(1) < 10).float().mean().item())
    assert hit_rate > 0.9 and weights[2] > 0.5 and weights[5] < -0.5


def test_tuning_never_cancels_copies_of_one_expert_to_nothing():
    generator, items = torch.Generator().manual_seed(0), torch.arange(40)
    logits = torch.randn(40, 1, 500, generator=generator).repeat(1, 8, 1)
    logits[:, 0] += 0.01 * torch.randn(40, 500, generator=generator)
    weights, _ = _best_weights(logits, Labels(items, items[:, None].expand(-1, 2), torch.full([40], 1 / 40)))
    assert torch.einsum("e,nev->nv", weights, logits).std() > 0.04


def test_jpp_extends_runs_under_torchrun_and_is_never_scored_on_what_tuned_it(model, jpp, tmp_path):
    whole = fit(model, tmp_path / "whole", *jpp)
    fit(model, tmp_path / "grown", *jpp, "--prompts", 2)
    assert_same(fit(model, tmp_path / "grown", *jpp), whole, 0)
    fit_in_two_processes(model, tmp_path / "shared", *jpp, "--batch-size", 5)
    assert_same(*({"sums": Checkpoint.load(tmp_path / name).sums} for name in ("shared", "whole")))

    lensport("export", model, "--lens", tmp_path / "whole", "--out", tmp_path / "bundle")
    items = json.loads((tmp_path / "set.json").read_text())["items"]
    (tmp_path / "renamed.json").write_text(json.dumps(items[::-1]))
    scores = json.loads(lensport("eval", tmp_path / "bundle", tmp_path / "renamed.json", "--json").out)
    assert (scores["scored"], scores["unscored"]) == (24, {"a lens was tuned on it": 6})


@pytest.mark.parametrize("options", [("--centering", "affine"), ("--method", "relevance", "--target-block", 1)])
def test_a_merge_equals_one_fit_over_both_corpora(options, model, tmp_path):
    for name, prompts in (
        ("a", PROMPTS[:1]),
        ("b", ["No.", *PROMPTS[1:]]),
        ("both", [PROMPTS[0], "No.", *PROMPTS[1:]]),
    ):
        whole = fit(model, tmp_path / name, "--corpus", write_corpus(tmp_path / f"{name}.txt", *prompts), *options)
    lensport("merge-lenses", tmp_path / "a", tmp_path / "b", "--out", tmp_path / "merged")
    assert_same(load_file(tmp_path / "merged/transports.safetensors"), whole)
    ours, theirs = report_of(tmp_path / "merged"), report_of(tmp_path / "both")
    assert ours["fitting"] == theirs["fitting"] and ours["skipped_prompts"] == theirs["skipped_prompts"]
    assert ours["corpus"] == theirs["corpus"] | {"source": "a.txt + b.txt"}
    assert "share prompts" in refusal("merge-lenses", tmp_path / "a", tmp_path / "both", "--out", tmp_path / "twice")
    assert "not empty" in refusal("merge-lenses", tmp_path / "a", tmp_path / "b", "--out", tmp_path / "a")


def test_unlike_lenses_are_not_merged(model, model_of, tmp_path):
    fit(model, tmp_path / "a", *QUICK_FIT)
    for other, options, named in ((model, ("--method", "relevance"), "method"), (model_of("olmo2"), (), "model")):
        fit(other, tmp_path / named, *QUICK_FIT, "--seed", 1, *options)
        assert f"the {named} is" in refusal("merge-lenses", tmp_path / "a", tmp_path / named, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()
