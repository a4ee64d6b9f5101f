"""`lensport eval` against ranks counted in PyTorch."""

import json

import numpy as np
import pytest

from tests.support import commands
from tests.support.commands import lensport, refusal


def scores_of(bundle, path, items):
    path.write_text(json.dumps({"items": items}))
    return json.loads(lensport("eval", bundle, path, "--json").out)


def test_pass_at_k_is_the_mean_share_of_intermediates_ranked_within_k(bundle, oracle, tmp_path):
    tokenizer, items, ranks = oracle.tokenizer, [], []
    for number in range(12):
        prompt = f"Item {number} is"
        residuals = oracle.residuals(tokenizer(prompt).input_ids)
        rows = np.array([[oracle.logits(s, m, residuals)[-1] for m in ("jacobian", "logit")] for s in oracle.sites])
        best = (tokenizer.decode([i]) for i in np.argsort(-rows[number % 2, number % 3 % 2]))
        pairs = [word for word in best if len(word) == 2 and word.isascii() and word.isalpha()]
        words = [pairs[0], pairs[number * 9]][: 1 + number % 2]
        # The space belongs to the target's first token, so the read is before it.
        items.append({"prompt": f"{prompt} ", "target": "b", "intermediates": words})
        ranks.append(np.stack([(rows >= rows[..., tokenizer(word).input_ids]).sum(-1) for word in words]))
    scores = scores_of(bundle, tmp_path / "set.json", items)
    for column, mode in enumerate(("jacobian", "logit")):
        for k in (1, 10, 100):
            found = scores["passes"][mode][str(k)]
            assert found["mean"] == pytest.approx(np.mean([(r[:, :, column].min(1) <= k).mean() for r in ranks]))
            assert found["low"] <= found["mean"] <= found["high"]
            at_first = np.mean([(r[:, 0, column] <= k).mean() for r in ranks])
            assert scores["by_site"]["block.000.post"][mode][str(k)] == pytest.approx(at_first)
    assert 0 < scores["passes"]["jacobian"]["1"]["mean"] < scores["passes"]["jacobian"]["100"]["mean"]


def test_unscored_items_are_counted_by_reason(bundle, tmp_path):
    items = [
        {"prompt": "Fine", "intermediates": ["a", "too long"]},
        *[{"prompt": "Fine", "intermediates": ["too long"]}] * 2,
        {"prompt": "é" * 200, "intermediates": ["a"]},
        {"prompt": "Fine"},
    ]
    scores_of(bundle, tmp_path / "set.json", items)
    printed = lensport("eval", bundle, tmp_path / "set.json").out
    for line in (
        "1 of 5 items scored",
        "2 not scored: no intermediate is a single token",
        "1 not scored: the prompt is longer than the context",
        "1 not scored: malformed",
        "1 intermediates of scored items left out",
    ):
        assert line in printed


@pytest.mark.parametrize(("text", "cause"), [("{", "not JSON"), ("{}", "no items"), ("[1]", "no item could be scored")])
def test_a_bad_set_gets_one_line(text, cause, bundle, tmp_path):
    (tmp_path / "set.json").write_text(text)
    assert cause in refusal("eval", bundle, tmp_path / "set.json")


def test_a_mistyped_key_is_warned_of(bundle, tmp_path):
    (tmp_path / "set.json").write_text('{"items": [{"prompt": "a b", "intermediates": ["a"], "Target": "b"}]}')
    assert "did you mean 'target'" in commands.lensport("eval", bundle, tmp_path / "set.json").err
