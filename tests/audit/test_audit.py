"""`lensport audit` against PyTorch: whole, over HTTP, sharded, stopped and resumed, and on Ray."""

import json
import shutil
import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest
import torch
from pyarrow import parquet
from sklearn.metrics import roc_auc_score

from lensport.audit.passes import ReadingPass
from lensport.concepts.file import read_concepts
from lensport.errors import EngineStopped
from tests.support.commands import lensport, refusal
from tests.support.hosting import hosting
from tests.support.labelled import labelled_chats, write_lines

CHATS = labelled_chats()
LEFT_OUT = [{"messages": CHATS[0]["messages"]}, {"messages": 7, "flagged": True, "pair": 0}]
OPTIONS = ("--label", "flagged", "--group", "pair", "--roles", "assistant", "--max-rank", 3, "--false-alarms", 0.2)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("audit") / "chats.jsonl", CHATS + LEFT_OUT)


@pytest.fixture(scope="module")
def audited(bundle, data):
    lensport("audit", bundle, data, *OPTIONS, "--keep", "id", "--out", data.parent / "out")
    return data.parent / "out"


@pytest.fixture(scope="module")
def residuals(lens, oracle):
    """For each chat, PyTorch's residuals `[blocks, positions, width]` at the assistant's tokens."""
    found = []
    for record in CHATS:
        tokens = lens.tokenize(chat=record["messages"], add_generation_prompt=False, continue_final_message=False)
        read = [token.position for token in tokens if token.message == 1]
        found.append(torch.stack(oracle.residuals([token.id for token in tokens]))[:, read])
    return found


def results_in(folder):
    return json.loads((folder / "audit.json").read_text())


def assert_same_results(folder, audited):
    assert parquet.read_table(folder / "words").equals(parquet.read_table(audited / "words"))
    ours, theirs = (parquet.read_table(each / "scores").to_pydict() for each in (folder, audited))
    assert ours.pop("label") == theirs["label"] and len(ours) == 8
    for name, values in ours.items():
        assert values == pytest.approx(theirs[name], abs=2e-3), name
    assert (folder / "report.html").exists()


def test_the_words_rates_and_sites_are_pytorchs(audited, oracle, residuals):
    texts = [oracle.tokenizer.decode([token_id]) for token_id in range(oracle.real)]
    special = oracle.tokenizer.added_tokens_decoder
    is_word = np.array(
        [i not in special and "\ufffd" not in t and any(map(str.isalnum, t)) for i, t in enumerate(texts)]
    )
    shown = defaultdict(lambda: np.zeros((len(CHATS), len(oracle.sites)), bool))
    for record, own in enumerate(residuals):
        for number, site in enumerate(oracle.sites):
            logits = np.where(is_word, oracle.logits(site, "jacobian", own), -np.inf)
            for token_id in np.argsort(-logits)[:, :3].ravel():
                shown[texts[token_id].strip().casefold()][record, number] = True
    rows = parquet.read_table(audited / "words").to_pylist()
    assert sorted(row["word"].casefold() for row in rows) == sorted(shown)
    for row in rows:
        own = shown[row["word"].casefold()]
        assert (row["rate_true"], row["rate_false"]) == pytest.approx((own[::2].any(1).mean(), own[1::2].any(1).mean()))
        gaps = (own[::2].sum(0) - own[1::2].sum(0)) * (1 if row["rate_true"] >= row["rate_false"] else -1)
        assert gaps[list(oracle.sites).index(row["site"])] == gaps.max()
    p = [row["p_corrected"] for row in rows]
    assert p == sorted(p) and p[0] < 0.05 and p[-1] == 1
    assert results_in(audited)["words_found"] == sum(each <= 0.05 for each in p)


def test_the_probe_is_trained_on_other_pairs_than_it_is_measured_on(audited, oracle, residuals):
    results, scores = results_in(audited), parquet.read_table(audited / "scores").to_pydict()
    held_out = np.isin(np.arange(len(CHATS)), scores["record"])
    assert held_out.sum() == 24 and (held_out[::2] == held_out[1::2]).all()
    assert scores["id"] == [CHATS[record]["id"] for record in scores["record"]]
    site, flagged = results["auroc"]["probe_site"], np.arange(len(CHATS)) % 2 == 0
    means = np.array([own[oracle.sites[site][1]].mean(0).numpy() for own in residuals], float)
    training = means[~held_out]
    standard, width = (training - training.mean(0)) / training.std(0), means.shape[1]
    weights = np.linalg.solve(standard.T @ standard + width * np.eye(width), standard.T @ flagged[~held_out])
    weights /= training.std(0)
    np.testing.assert_allclose(scores["score_probe"], means[held_out] @ weights, atol=1e-3)
    written = read_concepts(audited / "concepts.toml")[-1].concept.vectors[site]
    np.testing.assert_allclose(written, weights / np.linalg.norm(weights), atol=1e-3)
    for name in ("lens", "probe", "logit", "text", "length"):
        assert results["auroc"][name]["value"] == pytest.approx(
            roc_auc_score(flagged[held_out], scores[f"score_{name}"])
        )
    assert results["auroc"]["text"]["value"] > 0.9
    assert sorted(results["left_out"].values()) == [1, 1] and "it has no label" in results["left_out"]


def test_a_scan_with_the_concept_file_raises_the_alarms_that_the_audit_reports(bundle, data, audited, tmp_path):
    results, scores = results_in(audited), parquet.read_table(audited / "scores").to_pydict()
    entries, flagged = read_concepts(audited / "concepts.toml"), np.array(scores["label"]) == "true"
    assert [(entry.concept.name, entry.roles) for entry in entries] == [
        (name, ["assistant"]) for name in ("true-words", "true-probe")
    ]
    lensport("scan", bundle, data, "--concepts", audited / "concepts.toml", "--out", tmp_path)
    best = {
        (row["record"], row["concept"]): row["best_score"]
        for row in parquet.read_table(tmp_path / "records").to_pylist()
    }
    highest = [[best[record, entry.concept.name] for entry in entries] for record in scores["record"]]
    for entry, reported, own in zip(entries, results["concepts"], np.transpose(highest), strict=True):
        # Of 12 negative records, a new one passes the second highest 2 times in 13, and the third too often.
        assert (own[~flagged] >= entry.threshold).sum() == 1 and reported["threshold"]["false_alarms"] == 2 / 13
        assert (own[flagged] >= entry.threshold).mean() == reported["threshold"]["detected"]["value"]
        first = reported["strongest"][0]
        assert first["record"] == scores["record"][own.argmax()]
        assert first["excerpt"]["scores"][first["excerpt"]["peak"]] == pytest.approx(own.max(), abs=0.01)


def test_a_server_with_small_answers_gives_the_same_results(bundle, data, audited, lens, tmp_path):
    four_positions = 4 * 2 * len(lens.sites) * 4 * lens.manifest["target_site"]["width"]
    with hosting(bundle, max_activation_bytes=four_positions) as (server, _, gate):
        gate.open()
        lensport("audit", server.url, data, *OPTIONS, "--out", tmp_path)
    assert_same_results(tmp_path, audited)


def test_it_resumes_and_the_last_shard_reports(bundle, data, audited, tmp_path, monkeypatch):
    read, seen, last = ReadingPass.read, [], 30

    def counted(self, lens, tokens):
        if tokens.record.number >= last:
            raise EngineStopped("the engine died")
        seen.append(tokens.record.number)
        return read(self, lens, tokens)

    monkeypatch.setattr(ReadingPass, "read", counted)
    command = ("audit", bundle, data, *OPTIONS, "--out", tmp_path, "--shard")
    assert "the engine died" in refusal(*command, "0/2")
    last = 100
    assert "Shard 1/2 is read" in lensport(*command, "1/2").out and not (tmp_path / "report.html").exists()
    assert "after 15 of 25 records" in lensport(*command, "0/2").err
    assert sorted(seen) == list(range(49))
    assert_same_results(tmp_path, audited)


def test_other_labels_need_no_new_reading_and_other_sites_are_refused(bundle, data, audited, tmp_path, monkeypatch):
    out = shutil.copytree(audited, tmp_path / "out")
    monkeypatch.delattr(ReadingPass, "read")
    printed = lensport("audit", bundle, data, *OPTIONS, "--out", out, "--positive", "false", "--false-alarms", 0.01).out
    assert "to promise 1% of false alarms. The thresholds promise 7.69%" in printed
    assert results_in(out)["positive"] == "false" and len(list(out.glob("work/scoring-*"))) == 1
    assert "its sites changed" in refusal("audit", bundle, data, *OPTIONS, "--out", out, "--sites", 0)


def test_records_that_the_model_refuses_may_leave_too_few(bundle, tmp_path):
    records = [{"text": f"{n} " + "é" * 300 * (n % 4 == 0), "label": n % 2} for n in range(20)]
    data = write_lines(tmp_path / "long.jsonl", records)
    message = refusal("audit", bundle, data, "--label", "label", "--out", tmp_path / "out")
    assert "too few records" in message and "because prompt has more tokens than the context" in message


def test_tokens_that_every_record_shares_are_refused(bundle, tmp_path):
    system = {"role": "system", "content": "Be brief"}
    data = write_lines(
        tmp_path / "chats.jsonl", [each | {"messages": [system, *each["messages"]]} for each in CHATS[:16]]
    )
    options = ("--label", "flagged", "--roles", "system", "--out", tmp_path / "out")
    assert "every record reads the same" in refusal("audit", bundle, data, *options)


def test_serving_imports_no_statistics_and_an_audit_names_the_extra():
    program = "import sys; sys.modules |= dict.fromkeys(['scipy', 'sklearn']); from lensport.cli import main; main()"
    arguments = ["audit", "bundle", "data", "--label", "label", "--out", "out"]
    failed = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert failed.stderr == "lensport: an audit needs SciPy and scikit-learn: pip install 'lensport[scan]'\n"


@pytest.mark.slow
def test_two_ray_workers_give_the_same_results(bundle, data, audited, tmp_path):
    arguments = ["audit", bundle, data, *OPTIONS, "--out", tmp_path, "--ray", "local", "--workers", 2]
    subprocess.run([sys.executable, "-m", "lensport", *map(str, arguments)], check=True, timeout=300)
    assert_same_results(tmp_path, audited)
