"""Which positions are read, where generation stops, and what nucleus sampling may draw."""

import numpy as np
import pytest

from tests.support.commands import messages_of
from tests.support.oracle import Oracle, tokens_of
from tests.support.paths import open_on

IDS = list(range(40, 190))


@pytest.mark.parametrize(
    ("fields", "read"),
    [
        ({"read_positions": [152, 0, -1, 77, 77]}, [0, 77, 149, 152]),
        ({"read_from": -2}, range(148, 154)),
        ({"read_positions": []}, []),
    ],
)
def test_only_the_chosen_positions_have_results(fields, read, server):
    whole, some = (tokens_of(server.analyze(input_token_ids=IDS, max_new_tokens=4, **each)) for each in ({}, fields))
    assert [token["id"] for token in some] == [token["id"] for token in whole]
    assert [token["position"] for token in some if token["results"]] == list(read)
    for position in read:
        ours, theirs = (
            [entry["logit"] for result in each[position]["results"] for entry in result["top"]]
            for each in (some, whole)
        )
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_stop_text_ends_the_completion_before_it_even_across_tokens(lens):
    fields = {"max_new_tokens": 40, "temperature": 1, "seed": 3, "sites": []}
    whole = lens.analyze("Go on", **fields).collect()
    texts = [token.text for token in whole.tokens if token.generated]
    at = next(i for i in range(3, len(texts)) if (texts[i - 1] + texts[i]).isascii() and len(texts[i]) == 2)
    stop = texts[at - 1] + texts[at][0]
    cut = lens.analyze("Go on", stop=["Go on", stop], **fields).collect()
    assert (cut.completion, cut.done.finish_reason) == (whole.completion.partition(stop)[0], "stop")
    assert len(cut.tokens) == whole.meta.prompt_length + at + 1


@pytest.mark.parametrize(
    ("family", "path", "options"), [("qwen3", "fused", []), ("gemma2", "gpu", ["--dtype", "bfloat16"])]
)
def test_top_p_draws_all_of_the_nucleus_and_nothing_else(family, path, options, model_of, bundle_of):
    oracle, temperature = Oracle(model_of(family)), 0.1
    logits = oracle.decode(oracle.residuals(IDS[:5])[-1][-1:])[0].double()
    best = (logits / temperature).softmax(0).sort(descending=True)
    top_p = float(best.values[:2].sum() + best.values[2] / 2)
    with open_on(path, bundle_of(family, *options), max_context=16) as lens:
        fields = {
            "input_token_ids": IDS[:5],
            "max_new_tokens": 1,
            "temperature": temperature,
            "top_p": top_p,
            "sites": [],
        }
        drawn = [grid.token_ids[-1] for grid in lens.analyze_many([{"seed": seed} for seed in range(300)], **fields)]
        assert tokens_of(messages_of(lens, seed=7, **fields))[-1]["id"] == drawn[7]
    shares = [drawn.count(token_id) / 300 for token_id in best.indices[:3].tolist()]
    assert sum(shares) == pytest.approx(1)
    np.testing.assert_allclose(shares, best.values[:3] / best.values[:3].sum(), atol=0.1)
