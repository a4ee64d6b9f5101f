"""Recurrent state, experts and sinks, through chunks, ragged batches, slot reuse, edits and a swap's twin."""

from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from tests.support.bundles import engine_of, jobs_of
from tests.support.commands import messages_of, wait_until
from tests.support.hosting import Gate, hosting
from tests.support.oracle import Oracle, assert_matches, hook_for, tokens_of
from tests.support.paths import open_on, tolerance_of

SWAP = {"kind": "swap", "sites": ["block.000.post", "block.001.post"], "token_id": 200, "with_token_id": 61}
STEER = {"kind": "steer", "sites": ["block.000.post"], "token_id": 90, "strength": 0.6}
REQUESTS = [
    {"input_token_ids": list(range(40, 40 + length)), "max_new_tokens": new, "interventions": edits}
    for length, new, edits in [(1, 30, []), (2, 2, []), (170, 6, []), (9, 12, [SWAP]), (20, 0, []), (3, 9, [STEER])]
]


def assert_right(oracle, messages, request, tolerance=2e-3):
    edit = hook_for(oracle, request["interventions"], [token["id"] for token in tokens_of(messages)])
    assert_matches(oracle, messages, tolerance, edit=edit)


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe", "qwen3_moe", "mixtral", "gpt_oss"])
def test_requests_over_http_match_pytorch_batched_and_alone(family, model_of, bundle_of):
    oracle = Oracle(model_of(family), bundle_of(family))
    with hosting(bundle_of(family)) as (server, app, gate), ThreadPoolExecutor(len(REQUESTS)) as pool:
        together = pool.map(lambda request: server.analyze(**request), REQUESTS)
        wait_until(lambda: len(jobs_of(app)) == len(REQUESTS))
        gate.open()
        answers = [*together, *(server.analyze(**request) for request in REQUESTS)]
    assert max(gate.batches) >= 4
    for messages, request in zip(answers, REQUESTS * 2, strict=True):
        assert_right(oracle, messages, request)


@pytest.mark.parametrize(
    ("family", "path", "options"),
    [
        ("qwen3_5_moe", "portable", []),
        ("gpt_oss", "portable", []),
        ("qwen3_5_text", "portable", ["--dtype", "float16"]),
        ("qwen3_5_text", "gpu", ["--dtype", "float16"]),
        ("qwen3_5_text", "webgpu", ["--dtype", "float16"]),
    ],
)
def test_the_other_decoders_keep_each_sequences_state(family, path, options, model_of, bundle_of):
    bundle = bundle_of(family, *options)
    oracle, tolerance = Oracle(model_of(family), bundle), 0.2 if options else 2e-3
    with open_on(path, bundle, max_context=200) as lens:
        gate = Gate(engine_of(lens))
        analyses = [lens.analyze(**request) for request in REQUESTS]
        gate.open()
        answers = [*(msgspec.to_builtins(list(each)) for each in analyses), messages_of(lens, **REQUESTS[0])]
    for messages, request in zip(answers, [*REQUESTS, REQUESTS[0]], strict=True):
        assert_right(oracle, messages, request, tolerance)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "mixtral", "gpt_oss"])
def test_near_ties_between_experts_do_not_loosen_the_replay(family, bundle_of):
    assert tolerance_of(bundle_of(family, "--dtype", "bfloat16")) < 1
