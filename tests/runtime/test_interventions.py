"""Each intervention against PyTorch with hooks, written out as the protocol defines it."""

import msgspec
import numpy as np
import pytest
import torch

import lensport
from tests.support.bundles import engine_of
from tests.support.commands import messages_of
from tests.support.hosting import Gate
from tests.support.oracle import assert_matches, tokens_of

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


def hook_for(oracle, interventions, ids):
    head, clean = oracle.model.get_output_embeddings().weight[: oracle.real], oracle.residuals(ids)

    def direction(block, token_id):
        v = oracle.lens[f"transport.{block:04d}"].T @ (head[token_id] - head.mean(0))
        return v / v.norm()

    def edit(block, h):
        for each in (each for each in interventions if f"block.{block:03d}.post" in each["sites"]):
            v = direction(block, each["token_id"])
            if each["kind"] == "steer":
                edited = h + each["strength"] * h.norm(dim=1, keepdim=True) * v
            elif each["kind"] == "ablate":
                edited = h - torch.outer(h @ v, v)
            else:
                pair = torch.stack([v, direction(block, each["with_token_id"])], 1)
                read = torch.linalg.pinv(pair).T
                edited = h + ((clean[block] @ read).flip(1) - h @ read) @ pair.T
            where = torch.tensor([p in each.get("positions", range(1, len(h))) for p in range(len(h))])
            h = torch.where(where[:, None], edited, h)
        return h

    return edit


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


def test_edited_and_unedited_requests_share_a_batch(bundle, oracle):
    cases = [[], *CASES.values(), []]
    with lensport.open(bundle) as lens:
        gate = Gate(engine_of(lens))
        analyses = [lens.analyze(PROMPT, max_new_tokens=NEW, interventions=case) for case in cases]
        gate.open()
        for case, analysis in zip(cases, analyses, strict=True):
            assert_edited(oracle, msgspec.to_builtins(list(analysis)), case)
        assert max(gate.batches) >= 7
        assert_edited(oracle, messages_of(lens, PROMPT, max_new_tokens=NEW), [])


def test_activations_show_the_edited_stream(lens, oracle):
    found = lens.activations(PROMPT, interventions=[SWAP])
    ids = oracle.tokenizer(PROMPT).input_ids
    residuals = oracle.residuals(ids, hook_for(oracle, [SWAP], ids))
    np.testing.assert_allclose(found.residuals, np.stack(residuals, 1), atol=1e-4)
    np.testing.assert_allclose(
        found.projections, np.stack([oracle.project(s, residuals) for s in found.sites], 1), atol=1e-4
    )
