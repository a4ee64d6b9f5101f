"""The CPU's screen never changes a top token, and sampling follows the softmax."""

import numpy as np
import pytest

import lensport
from lensport.backend.readouts.readout import UNRANKED, Query
from lensport.backend.sampling import SamplingParams, sample
from tests.support import tiny
from tests.support.bundles import backend_of
from tests.support.commands import messages_of
from tests.support.oracle import Oracle, assert_matches


@pytest.mark.parametrize("family", ["qwen3", "phi"])
@pytest.mark.parametrize(("top_k", "words"), [(1, False), (8, True), (40, False)])
def test_the_screen_gives_the_dense_top_tokens(family, top_k, words, bundle_of):
    ids = np.random.default_rng(top_k).integers(0, 3058, 200)
    request = {"input_token_ids": ids, "max_new_tokens": 0, "top_k": top_k, "filter_non_word_tokens": words}
    with lensport.open(bundle_of(family)) as fast, lensport.open(bundle_of(family), screening=False) as dense:
        ours, theirs = (lens.analyze(**request).collect() for lens in (fast, dense))
        screened, unscreened = (backend_of(lens).readout.counts for lens in (fast, dense))
    assert screened.screened - screened.redone > 900 and unscreened.screened == 0
    np.testing.assert_allclose(ours.top_logits, theirs.top_logits, atol=1e-5)
    assert (ours.top_ids != theirs.top_ids).mean() < 1e-3


@pytest.mark.parametrize("family", ["qwen3", "phi"])
@pytest.mark.parametrize("words", [False, True])
def test_screened_log_probabilities_are_within_their_tolerance(family, words, model_of, bundle_of):
    ids, oracle = np.random.default_rng(0).integers(0, 3058, 200).tolist(), Oracle(model_of(family), bundle_of(family))
    request = {"input_token_ids": ids, "max_new_tokens": 0, "logprobs": True, "filter_non_word_tokens": words}
    logits = oracle.logits("block.001.post", "jacobian", oracle.residuals(ids))
    exact = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
    for screening, tolerance in ((True, 0.005), (False, 5e-5)):
        with lensport.open(bundle_of(family), screening=screening) as lens:
            grid = lens.analyze(**request, sites=1, modes=["jacobian"]).collect()
            counts = backend_of(lens).readout.counts
        assert (counts.screened - counts.redone > 100) == screening
        expected = np.take_along_axis(exact, grid.top_ids[:, 0, 0], 1)
        np.testing.assert_allclose(grid.top_logprobs[:, 0, 0], expected, rtol=0, atol=tolerance)


def test_rows_with_too_thin_a_margin_are_redone_densely(bundle, oracle, monkeypatch):
    monkeypatch.setattr("lensport.backend.readouts.int8._candidates", lambda top_k: top_k)
    monkeypatch.setattr("lensport.backend.readouts.int8._WIDER_SCREEN", 1)
    with lensport.open(bundle) as lens:
        assert_matches(oracle, messages_of(lens, "No spare candidates here.", max_new_tokens=3))
        assert backend_of(lens).readout.counts.redone > 20


def test_each_group_of_pins_has_its_best_ranked_beside_queries_without_groups(lens):
    backend, generator = backend_of(lens), np.random.default_rng(0)
    states = generator.standard_normal((6, tiny.WIDTH)).astype("f")
    # A row of zeros ties every token.
    states[0] = 0
    vectors, rows, pins = backend.memory.upload(states), np.arange(6), (90, 7, 300, 41, 8, 1200)
    grouped = Query(rows, 0, pinned_ids=pins, pin_groups=(5, 2, 5, 5, 2, 0))
    ours, few, whole = backend.readout.read(vectors, [grouped, Query(rows, 1, pinned_ids=pins[:2]), Query(rows, 3058)])
    expected = np.stack([1 + (whole.ids == pin).argmax(1) for pin in pins], 1)
    assert few.pinned_ranks.tolist() == expected[:, :2].tolist()
    assert (ours.pinned_ranks == UNRANKED).sum() == 3 * len(rows)
    for group in ([0, 2, 3], [1, 4], [5]):
        assert ours.pinned_ranks[:, group].min(1).tolist() == expected[:, group].min(1).tolist()


def test_sampling_follows_the_softmax():
    logits, generator = np.array([2.0, 0.0, -np.inf, 1.0], np.float32), np.random.default_rng(0)
    counts = np.bincount([sample(logits, 2.0, generator) for _ in range(8000)], minlength=4)
    np.testing.assert_allclose(counts / 8000, [0.5065, 0.1863, 0, 0.3072], atol=0.015)


def test_a_seeds_draws_are_one_stream_however_often_each_is_taken():
    logits, generator = np.random.default_rng(0).standard_normal(50).astype("f"), np.random.default_rng(7)
    expected = [sample(logits, 3.0, generator) for _ in range(20)]
    assert [SamplingParams(3.0, 7, index).on_host(logits) for index in reversed(range(20))] == expected[::-1]
