"""`lensport workspace` against PyTorch and SciPy, and its band on curves whose answer is known."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import special, stats

from lensport.audit.workspace import SiteStatistics, suggest_band
from tests.support.commands import lensport, refusal

TEXTS = ["The first prompt of two, and a long one.", "Another, with 3 other words in it", "a"]


def test_the_statistics_are_pytorchs(bundle, oracle, tmp_path):
    (tmp_path / "corpus.txt").write_text("\n".join(TEXTS))
    options = ["--corpus", tmp_path / "corpus.txt", "--max-seq-len", 20, "--out", tmp_path / "plot.svg", "--json"]
    outcome = lensport("workspace", bundle, "--corpus-format", "lines", *options)
    found, residuals = (
        json.loads(outcome.out),
        [oracle.residuals(oracle.tokenizer(t).input_ids[:20]) for t in TEXTS[:2]],
    )
    assert "Left out 1 of the prompts" in outcome.err and [each["site"] for each in found["sites"]] == list(
        oracle.sites
    )
    next_tokens = np.concatenate([oracle.decode(own[-1]).argmax(1)[1:] for own in residuals])
    unembedding = oracle.model.get_output_embeddings().weight[: oracle.real].double().numpy()
    for number, site in enumerate(found["sites"]):
        logits = [oracle.logits(site["site"], "jacobian", own)[1:] for own in residuals]
        matches = np.argsort(-np.concatenate(logits)) == next_tokens[:, None]
        gains = [
            own[t + 1 : t + 5, top].mean() - np.mean([own[other, top] for other in range(len(own)) if other != t])
            for own in (special.log_softmax(each, 1) for each in logits)
            for t, top in enumerate(own.argmax(1)[:-4])
        ]
        directions = (unembedding - unembedding.mean(0)) @ oracle.lens[f"transport.{number:04d}"].double().numpy()
        variances = np.linalg.svd(directions, compute_uv=False) ** 2
        expected = {
            "top_1": matches[:, 0].mean(),
            "top_10": matches[:, :10].any(1).mean(),
            "kurtosis": np.median(stats.kurtosis(np.concatenate(logits), 1)),
            "persistence": np.mean(gains),
            "dimensions": (1 + (variances.cumsum() < 0.9 * variances.sum()).sum()) / len(variances),
        }
        assert {name: site[name] for name in expected} == pytest.approx(expected, abs=1e-3)
    lines = ElementTree.parse(tmp_path / "plot.svg").findall(".//{*}polyline")
    assert [len(line.get("points").split()) for line in lines] == [len(oracle.sites)] * 5


def test_it_reads_the_fits_prompts_and_refuses_what_it_cannot_measure(bundle, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "26 positions of 2 prompts" in lensport("workspace", bundle).out and (tmp_path / "workspace.svg").exists()
    (tmp_path / "short.txt").write_text("a")
    assert "no prompt has 8 tokens" in refusal("workspace", bundle, "--corpus", "short.txt")
    assert "give the bundle itself" in refusal("workspace", server.url)
    assert "is no folder" in refusal("workspace", bundle, "--out", "missing/plot.svg")


FLAT, RISING = [0.2, 0.25, 0.2, 0.15, 0.2, 0.3, 0.2, 0.2], [0.2, 0.9, 0.2, 0.3, 1, 2, 1, 9]
AGREEING = [0, 0, 0, 0, 0.1, 0.2, 0.6, 1]


@pytest.mark.parametrize(
    ("kurtosis", "persistence", "top_1", "band"),
    [
        (RISING, FLAT, AGREEING, (14, 15)),
        (RISING, [0, 0, 1, 1, 2, 1, 0, 0], AGREEING, (12, 15)),
        (FLAT, FLAT, AGREEING, None),
        (RISING, RISING, [1] * 8, None),
    ],
)
def test_the_band_runs_from_the_first_lasting_rise_to_the_jump_in_agreement(kurtosis, persistence, top_1, band):
    curves = zip(range(10, 18), top_1, top_1, kurtosis, persistence, strict=True)
    assert suggest_band([SiteStatistics("", *values, 1) for values in curves]) == band
