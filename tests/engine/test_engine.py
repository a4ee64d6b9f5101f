"""Batching never changes an answer, and a failure stays with its request."""

import gc
from contextlib import nullcontext

import msgspec
import numpy as np
import pytest

import lensport
from tests.support.bundles import backend_of, engine_of
from tests.support.commands import messages_of
from tests.support.hosting import Gate
from tests.support.oracle import Oracle, assert_matches, tokens_of
from tests.support.paths import open_on, tolerance_of


@pytest.mark.parametrize("path", ["fused", "portable", "gpu", "webgpu"])
def test_requests_that_join_and_leave_a_batch_get_their_own_answers(path, model, bundle, bundle_of):
    """Twice over, so that slots are used again. On the GPU's path the batch passes each bucket's edge."""
    bundle = bundle_of("qwen3", "--dtype", "float16") if "gpu" in path else bundle
    oracle = Oracle(model, bundle)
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
    with open_on(path, bundle, max_context=200) as shared:
        gate = Gate(engine_of(shared))
        analyses = [shared.analyze(**request) for request in requests]
        gate.open()
        together = [msgspec.to_builtins(list(analysis)) for analysis in analyses]
        alone = [messages_of(shared, **request) for request in requests]
    assert max(gate.batches) >= 4
    for batched, single in zip(together, alone, strict=True):
        if path != "gpu":
            assert [token["id"] for token in tokens_of(batched)] == [token["id"] for token in tokens_of(single)]
        for messages in (batched, single):
            assert_matches(oracle, messages, tolerance_of(bundle))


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


@pytest.mark.parametrize("path", ["fused", "portable"])
@pytest.mark.parametrize("lasting", [False, True])
def test_a_failure_in_a_shared_step_ends_only_a_request_that_fails_alone_too(path, lasting, bundle, lens):
    """The failure comes after the decoder has written the cache, which the second try must not trust."""
    request = {"max_new_tokens": 9, "temperature": 1, "seed": 2}
    with open_on(path, bundle) as shared:
        readout, failures = backend_of(shared).readout, []
        read = readout.read

        def failing(vectors, queries, **options):
            if gate.batches.count(2) > 2 and any(query.top_k == 5 for query in queries) and (lasting or not failures):
                failures.append(gate.batches[-1])
                raise RuntimeError("out of memory")
            return read(vectors, queries, **options)

        readout.read, gate = failing, Gate(engine_of(shared))
        sound, other = shared.analyze("ok", **request), shared.analyze("no", top_k=5, **request)
        gate.open()
        with pytest.raises(lensport.LensportError, match="out of memory") if lasting else nullcontext():
            assert other.collect().completion == lens.analyze("no", **request).collect().completion
        ours, theirs = sound.collect(), lens.analyze("ok", **request).collect()
    assert failures == ([2, 1] if lasting else [2])
    np.testing.assert_allclose(ours.top_logits, theirs.top_logits, atol=1e-4)


def test_the_portable_cache_grows_with_use(bundle):
    with open_on("portable", bundle) as lens:
        cache, lengths = backend_of(lens).decoder.cache, []
        gather = cache.gather
        cache.gather = lambda *args: lengths.append((found := gather(*args)).length) or found
        lens.analyze("a", max_new_tokens=200, sites=[]).collect()
    assert lengths[0] == 32 and len(lengths) == 200
    assert all(position < length <= 1.25 * position + 34 for position, length in enumerate(lengths))


def test_a_lens_that_is_collected_on_the_engines_thread_stops_it(bundle):
    """The collector runs while the engine holds its lock."""
    held = [lensport.open(bundle)]
    engine = engine_of(held[0])
    request = held[0]._connection.service.prepare({"prompt": "a"}).request
    schedule = engine.scheduler.schedule

    def collecting():
        if engine.waiting:
            held.clear()
            gc.collect()
        return schedule()

    engine.scheduler.schedule = collecting
    job = engine.submit(request)
    engine._thread.join(30)
    assert not engine._thread.is_alive()
    with pytest.raises(lensport.LensportError, match="closed"):
        list(job.results())
