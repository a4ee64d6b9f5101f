"""A request that goes on from a cached prefix gives what PyTorch gives for the whole of it."""

import numpy as np
import pytest

import lensport
from lensport.backend.memory import host_view
from tests.support.bundles import backend_of
from tests.support.commands import messages_of, serving
from tests.support.oracle import Oracle, hook_for, tokens_of
from tests.support.paths import open_on

STEER = {"kind": "steer", "sites": ["block.000.post"], "token_id": 90, "strength": 0.6}
SWAP = {"kind": "swap", "sites": ["block.000.post", "block.001.post"], "token_id": 200, "with_token_id": 61}
LAST_ONLY = {"max_new_tokens": 0, "read_from": -1}
PATHS = [("fused", []), ("portable", []), ("gpu", ["--dtype", "float16"]), ("webgpu", ["--dtype", "float16"])]


def say(role, content):
    return {"role": role, "content": content}


def cached_tokens(lens, token_ids, **request):
    return messages_of(lens, input_token_ids=token_ids, **LAST_ONLY | request)[-1]["cached_tokens"]


def assert_right(oracle, messages, interventions=(), tolerance=2e-3):
    """At the positions that were read."""
    tokens = tokens_of(messages)
    ids, read = [token["id"] for token in tokens], [token for token in tokens if token["results"]]
    residuals = oracle.residuals(ids, hook_for(oracle, interventions, ids))
    for index, cell in enumerate(read[0]["results"]):
        logits = oracle.logits(cell["site"], cell["mode"], residuals)
        for token in read:
            row, found = logits[token["position"]], [entry["logit"] for entry in token["results"][index]["top"]]
            assert found == pytest.approx(-np.sort(-row)[: len(found)], abs=tolerance * row.std())


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
@pytest.mark.parametrize(("path", "options"), PATHS)
def test_interleaved_chats_go_on_from_their_own_prefixes(family, path, options, model_of, bundle_of):
    """Each answer is replaced in the next prompt, as by a template that drops its reasoning."""
    bundle = bundle_of(family, *options)
    oracle = Oracle(model_of(family), bundle)
    chats = [([say("user", "Plain")], []), ([say("user", "Other")], []), ([say("user", "Swapped")], [SWAP])]
    with open_on(path, bundle) as lens:
        for turn in range(3):
            for chat, edits in chats:
                messages = messages_of(lens, chat=chat, max_new_tokens=3, read_from=-2, interventions=edits)
                assert_right(oracle, messages, edits, 0.2 if options else 2e-3)
                if turn:
                    closed = lens.tokenize(chat=chat[:-2], add_generation_prompt=False)
                    assert len(closed) <= messages[-1]["cached_tokens"] <= messages[0]["prompt_length"] - 2
                chat += [say("assistant", f"Answer {turn}"), say("user", "And then?")]


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
def test_a_prompt_that_holds_the_last_answer_reuses_it_too(family, model_of, bundle_of):
    with lensport.open(bundle_of(family)) as lens:
        first = lens.analyze(input_token_ids=[50, 51, 52], max_new_tokens=5).collect().token_ids.tolist()
        messages = messages_of(lens, input_token_ids=[*first, 60, 61], max_new_tokens=2, read_from=len(first))
    assert messages[-1]["cached_tokens"] == len(first)
    assert_right(Oracle(model_of(family), bundle_of(family)), messages)


def test_only_the_same_salt_and_the_same_edits_share_a_prefix(bundle):
    ids = list(range(40, 60))
    variants = [
        {},
        {"cache_salt": "one"},
        {"cache_salt": "two"},
        {"interventions": [STEER]},
        {"interventions": [STEER | {"strength": 0.5}]},
        {"interventions": [STEER | {"positions": [0, 3]}]},
        {"interventions": [STEER | {"sites": ["block.001.post"]}]},
    ]
    with lensport.open(bundle) as lens:
        assert [cached_tokens(lens, ids, **variant) for variant in variants] == [0] * len(variants)
        assert [cached_tokens(lens, ids, **variant) for variant in variants] == [19] * len(variants)


def test_other_edits_share_what_lies_before_the_first_edited_position(bundle, oracle):
    ids = list(range(40, 60))
    late, early = (STEER | {"positions": positions} for positions in ([12, 15], [9, 5]))
    with lensport.open(bundle) as lens:
        for edits, cached in (([late], 0), ([], 12), ([late, early], 5), ([SWAP | {"positions": [12]}], 0)):
            messages = messages_of(lens, input_token_ids=ids, interventions=edits, **LAST_ONLY)
            assert messages[-1]["cached_tokens"] == cached
            assert_right(oracle, messages, edits)


def test_nothing_from_the_first_position_that_is_read_is_reused(bundle, oracle):
    ids = list(range(40, 60))
    with lensport.open(bundle) as lens:
        cached_tokens(lens, ids)
        messages = messages_of(lens, input_token_ids=ids, max_new_tokens=0, read_positions=[7, 15])
        assert messages[-1]["cached_tokens"] == 7
        assert_right(oracle, messages)
        assert cached_tokens(lens, ids, read_from=0) == 0


def test_chats_with_one_beginning_each_keep_their_own_prefix(bundle, oracle):
    first, second = [*range(40, 60), 70, 71, 72], [*range(40, 60), 80, 81, 82]
    with lensport.open(bundle) as lens:
        cached_tokens(lens, first)
        messages = messages_of(lens, input_token_ids=second, **LAST_ONLY)
        assert messages[-1]["cached_tokens"] == 20
        assert_right(oracle, messages)
        assert [cached_tokens(lens, [*ids, 9]) for ids in (first, second)] == [23, 23]


def test_the_least_recently_used_prefix_is_dropped(bundle):
    prompts = [[start] * 6 for start in range(40, 45)]
    with lensport.open(bundle, max_running=2) as lens:
        assert backend_of(lens).cache_size.slots == 4
        for prompt in [*prompts[:4], prompts[0], prompts[4]]:
            cached_tokens(lens, prompt)
        assert [cached_tokens(lens, prompts[index]) for index in (0, 2, 3, 4, 1)] == [5, 5, 5, 5, 0]


def poison(cache, first, end):
    """As if the request in slot 0 had overflowed at those positions."""
    for buffer in cache.bindings(range(1))[0].values():
        host_view(buffer)[:, :, first:end] = np.nan


def test_a_nan_beyond_the_reused_prefix_reaches_no_result(bundle, oracle):
    ids = list(range(40, 60))
    with lensport.open(bundle) as lens:
        cached_tokens(lens, ids)
        poison(backend_of(lens).decoder.cache, 10, 20)
        messages = messages_of(lens, input_token_ids=ids, max_new_tokens=2, read_from=10)
    assert messages[-1]["cached_tokens"] == 10
    assert_right(oracle, messages)


def test_a_prefix_that_gives_a_nan_is_computed_again(bundle, oracle):
    ids = list(range(40, 60))
    with lensport.open(bundle) as lens:
        cached_tokens(lens, ids)
        poison(backend_of(lens).decoder.cache, 3, 4)
        messages = messages_of(lens, input_token_ids=ids, **LAST_ONLY)
    assert messages[-1]["cached_tokens"] == 0
    assert_right(oracle, messages)


@pytest.mark.parametrize(("options", "expected"), [([], 19), (["--no-prefix-cache"], 0)])
def test_a_server_counts_the_cached_tokens_and_can_keep_none(options, expected, bundle):
    with serving(bundle, *options) as server:
        answers = [server.analyze(input_token_ids=list(range(40, 60)), **LAST_ONLY) for _ in range(2)]
        assert [answer[-1]["cached_tokens"] for answer in answers] == [0, expected]
        assert server.metric("lensport_cached_tokens_total") == expected
