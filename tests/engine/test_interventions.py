"""Each intervention against PyTorch with hooks, written out as the protocol defines it."""

import msgspec
import numpy as np
import pytest

from tests.support.bundles import engine_of
from tests.support.commands import messages_of
from tests.support.hosting import Gate
from tests.support.oracle import Oracle, assert_matches, hook_for, tokens_of
from tests.support.paths import open_on, tolerance_of

PROMPT, NEW = "Edit this stream, please.", 6
FIRST, SECOND, LAST = "block.000.post", "block.001.post", "block.002.post"
STEER = {"kind": "steer", "sites": [FIRST, SECOND], "token_id": 400, "strength": 0.6}
ABLATE = {"kind": "ablate", "sites": [SECOND, LAST], "token_id": 90}
SWAP = {"kind": "swap", "sites": [FIRST, SECOND], "token_id": 500, "with_token_id": 61}
CASES = {
    "steer": [STEER],
    "ablate": [ABLATE],
    "swap": [SWAP],
    "at positions": [STEER | {"positions": [0, 7, 17]}, SWAP | {"positions": [3, 16, 900]}],
    "in order": [STEER, ABLATE | {"token_id": 400}, SWAP, STEER | {"strength": -0.2}],
}


def assert_edited(oracle, messages, interventions):
    ids = oracle.greedy(oracle.tokenizer(PROMPT).input_ids, NEW, lambda ids: hook_for(oracle, interventions, ids))
    assert [token["id"] for token in tokens_of(messages)] == ids
    assert_matches(oracle, messages, edit=hook_for(oracle, interventions, ids))


@pytest.mark.parametrize("case", CASES)
def test_an_intervention_matches_hooks_through_prompt_and_generation(case, server, oracle):
    messages = server.analyze(prompt=PROMPT, max_new_tokens=NEW, interventions=CASES[case])
    assert_edited(oracle, messages, CASES[case])
    with pytest.raises(AssertionError):
        assert_matches(oracle, messages)


@pytest.mark.parametrize("path", ["fused", "portable"])
def test_edited_and_unedited_requests_share_a_batch(path, bundle, oracle):
    cases = [[], *CASES.values(), []]
    with open_on(path, bundle) as lens:
        gate = Gate(engine_of(lens))
        analyses = [lens.analyze(PROMPT, max_new_tokens=NEW, interventions=case) for case in cases]
        gate.open()
        for case, analysis in zip(cases, analyses, strict=True):
            assert_edited(oracle, msgspec.to_builtins(list(analysis)), case)
        assert max(gate.batches) >= 7
        assert_edited(oracle, messages_of(lens, PROMPT, max_new_tokens=NEW), [])


def test_edits_on_the_gpus_path_match_hooks(model, bundle_of):
    bundle, case = bundle_of("qwen3", "--dtype", "float16"), CASES["in order"]
    with open_on("gpu", bundle) as lens:
        messages = messages_of(lens, PROMPT, max_new_tokens=NEW, interventions=case)
    oracle = Oracle(model, bundle)
    edit = hook_for(oracle, case, [token["id"] for token in tokens_of(messages)])
    assert_matches(oracle, messages, tolerance_of(bundle), edit=edit)


def test_activations_show_the_edited_stream(lens, oracle):
    found = lens.activations(PROMPT, interventions=[SWAP])
    ids = oracle.tokenizer(PROMPT).input_ids
    residuals = oracle.residuals(ids, hook_for(oracle, [SWAP], ids))
    np.testing.assert_allclose(found.residuals, np.stack(residuals, 1), atol=1e-4)
    np.testing.assert_allclose(
        found.projections, np.stack([oracle.project(s, residuals) for s in found.sites], 1), atol=1e-4
    )
