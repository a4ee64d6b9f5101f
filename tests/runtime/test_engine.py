"""Batching never changes an answer, the screen never changes a top token, and a failure stays with its request."""

import msgspec
import numpy as np
import pytest

import lensport
from lensport.backend.sampling import sample
from tests.support.bundles import engine_of
from tests.support.commands import messages_of
from tests.support.hosting import Gate
from tests.support.oracle import assert_matches, tokens_of


def test_requests_that_join_and_leave_a_batch_get_their_own_answers(bundle, lens, oracle):
    requests = [
        {"input_token_ids": list(range(300, 300 + length)), "max_new_tokens": new, **options}
        for length, new, options in [
            (1, 70, {}),
            (150, 9, {"top_k": 3}),
            (30, 0, {"pinned_token_ids": [9, 8]}),
            (5, 40, {"temperature": 1, "seed": 3, "logprobs": True}),
            (9, 3, {"sites": ["block.001.post"], "modes": ["logit"], "top_k": 100}),
            (12, 25, {"temperature": 2, "seed": 4, "pinned_token_ids": [7]}),
        ]
    ]
    with lensport.open(bundle) as shared:
        gate = Gate(engine_of(shared))
        analyses = [shared.analyze(**request) for request in requests]
        gate.open()
        together = [msgspec.to_builtins(list(analysis)) for analysis in analyses]
    assert max(gate.batches) >= 4
    for request, messages in zip(requests, together, strict=True):
        alone = messages_of(lens, **request)
        assert [token["id"] for token in tokens_of(messages)] == [token["id"] for token in tokens_of(alone)]
        assert_matches(oracle, messages)


def test_a_request_that_overflows_fails_alone(bundle, lens):
    blow_up = [{"kind": "steer", "sites": lens.sites, "token_id": 5, "strength": 1e6, "positions": [3]}] * 8
    with lensport.open(bundle) as shared:
        gate = Gate(engine_of(shared))
        sound, broken = shared.analyze("ok", max_new_tokens=9), shared.analyze("no", interventions=blow_up)
        gate.open()
        with pytest.raises(lensport.LensportError, match=r"non-finite values .* at position 3"):
            broken.collect()
        grids = [sound.collect(), shared.analyze("ok", max_new_tokens=9).collect()]
    assert max(gate.batches) == 2
    for grid in grids:
        np.testing.assert_allclose(
            grid.top_logits, lens.analyze("ok", max_new_tokens=9).collect().top_logits, atol=1e-4
        )


def test_a_failure_in_a_shared_step_ends_only_the_request_at_fault(bundle, lens):
    with lensport.open(bundle) as shared:
        readout = engine_of(shared).graphs.readout
        read = readout.read

        def failing(states, queries):
            if gate.batches.count(2) and any(query.top_k == 5 for query in queries):
                raise RuntimeError("out of memory")
            return read(states, queries)

        readout.read, gate = failing, Gate(engine_of(shared))
        sound, broken = shared.analyze("ok", max_new_tokens=9), shared.analyze("no", top_k=5)
        gate.open()
        with pytest.raises(lensport.LensportError, match="out of memory"):
            broken.collect()
        assert sound.collect().completion == lens.analyze("ok", max_new_tokens=9).collect().completion


def test_the_cache_grows_with_use(bundle):
    with lensport.open(bundle) as lens:
        caches, lengths = engine_of(lens).graphs.caches, []
        gather = caches.gather
        caches.gather = lambda *args: lengths.append((cache := gather(*args)).length) or cache
        lens.analyze("a", max_new_tokens=200, sites=[]).collect()
    assert lengths[0] == 32 and len(lengths) == 200
    assert all(position < length <= 1.25 * position + 34 for position, length in enumerate(lengths))


@pytest.mark.parametrize("family", ["qwen3", "phi"])
@pytest.mark.parametrize(("top_k", "words"), [(1, False), (8, True), (40, False)])
def test_the_screen_gives_the_dense_top_tokens(family, top_k, words, bundle_of):
    ids = np.random.default_rng(top_k).integers(0, 3058, 200)
    request = {"input_token_ids": ids, "max_new_tokens": 0, "top_k": top_k, "filter_non_word_tokens": words}
    with lensport.open(bundle_of(family)) as fast, lensport.open(bundle_of(family), screening=False) as dense:
        ours, theirs = (lens.analyze(**request).collect() for lens in (fast, dense))
        screened, unscreened = (engine_of(lens).graphs.readout for lens in (fast, dense))
    assert screened.screened_rows - screened.redone_rows > 900 and unscreened.screened_rows == 0
    np.testing.assert_allclose(ours.top_logits, theirs.top_logits, atol=1e-5)
    assert (ours.top_ids != theirs.top_ids).mean() < 1e-3


def test_rows_with_too_thin_a_margin_are_redone_densely(bundle, oracle, monkeypatch):
    monkeypatch.setattr("lensport.backend.readout._candidates", lambda top_k: top_k)
    monkeypatch.setattr("lensport.backend.readout._WIDER_SCREEN", 1)
    with lensport.open(bundle) as lens:
        assert_matches(oracle, messages_of(lens, "No spare candidates here.", max_new_tokens=3))
        assert engine_of(lens).graphs.readout.redone_rows > 20


def test_sampling_follows_the_softmax():
    logits, generator = np.array([2.0, 0.0, -np.inf, 1.0], np.float32), np.random.default_rng(0)
    counts = np.bincount([sample(logits, 2.0, generator) for _ in range(8000)], minlength=4)
    np.testing.assert_allclose(counts / 8000, [0.5065, 0.1863, 0, 0.3072], atol=0.015)
