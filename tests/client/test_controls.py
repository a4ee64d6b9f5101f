"""A control moves the residuals as far as the real edit does, in a seeded random direction."""

import json

import numpy as np
import pytest
import torch

import lensport
from lensport.engine.rotation import rotated
from lensport.errors import InvalidRequest
from tests.support import commands
from tests.support.oracle import hook_for

IDS = [40, 41, 90, 91, 44, 45]
FIRST, BOTH = ["block.000.post"], ["block.000.post", "block.001.post"]
VECTORS = np.random.default_rng(0).normal(size=(2, 32)).tolist()
EDITS = {
    "steer": {"kind": "steer", "sites": BOTH, "token_id": 90, "strength": 0.6},
    "ablate": {"kind": "ablate", "sites": BOTH, "token_id": 90},
    "swap": {"kind": "swap", "sites": BOTH, "token_id": 200, "with_token_id": 61, "positions": [2, 5]},
    "add": {"kind": "add", "sites": BOTH, "vector": VECTORS[0], "strength": 0.5},
    "patch": {"kind": "patch", "sites": FIRST, "positions": [5, 2], "vectors": VECTORS},
}


def logprobs(oracle, ids, edit=lambda block, h: h):
    return oracle.decode(oracle.residuals(ids, edit)[-1])[-1].log_softmax(0).numpy()


def control_hook(oracle, edit, seed):
    """Turn the residual back about the unedited run, apply the real edit, and turn it forward again."""
    turn = torch.tensor(rotated(np.eye(32), seed)).float()
    real, unedited = hook_for(oracle, [edit], IDS), oracle.residuals(IDS)

    def hook(block, h):
        back = unedited[block] + (h - unedited[block]) @ turn.T
        change = real(block, h) - h if edit["kind"] == "steer" else real(block, back) - back
        return h + change @ turn

    return hook


@pytest.mark.parametrize("width", [32, 33])
def test_a_rotation_is_orthogonal_and_has_no_favourite_direction(width):
    turns = np.stack([rotated(np.eye(width), seed) for seed in range(400)])
    np.testing.assert_allclose(turns[0] @ turns[0].T, np.eye(width), atol=1e-12)
    # An entry of a uniform rotation has a mean of 0 and a variance of 1 / width.
    assert np.abs(turns.mean(0)).max() < 5 / np.sqrt(400 * width)
    np.testing.assert_allclose(turns.var(0) * width, 1, atol=0.35)


@pytest.mark.parametrize("kind", EDITS)
def test_the_effects_are_those_of_hooks_on_the_model(kind, lens, oracle):
    edit = EDITS[kind]
    found = lens.controls(input_token_ids=IDS, interventions=[edit], count=4)
    unedited = logprobs(oracle, IDS)
    answer = unedited.argmax()
    runs = [logprobs(oracle, IDS, control_hook(oracle, edit, seed)) for seed in found.control_seeds]
    effects = np.array([run[answer] for run in runs]) - unedited[answer]
    effect = logprobs(oracle, IDS, hook_for(oracle, [edit], IDS))[answer] - unedited[answer]
    assert np.ptp(effects) > 0.01
    assert (found.unedited_value, found.effect) == pytest.approx((unedited[answer], effect), abs=1e-3)
    np.testing.assert_allclose(found.control_effects, effects, atol=1e-3)
    assert [token.id for token in found.control_tokens] == [run.argmax() for run in runs]
    assert found.p_value == (1 + (np.abs(effects) >= abs(effect)).sum()) / 5


@pytest.mark.parametrize("kind", ["steer", "ablate", "swap", "add"])
def test_a_control_is_as_large_as_the_edit_at_each_position(kind, lens):
    unedited, edited, control = (
        lens.activations(input_token_ids=IDS, sites=0, interventions=edits).residuals[:, 0]
        for edits in ([], [EDITS[kind]], [EDITS[kind] | {"control": 7}])
    )
    sizes = np.linalg.norm(edited - unedited, axis=1)
    np.testing.assert_allclose(np.linalg.norm(control - unedited, axis=1), sizes, atol=1e-4)
    assert np.linalg.norm(control - edited, axis=1)[-1] > sizes[-1] / 2 > 0


def test_the_seed_decides_the_controls_on_a_server_too(lens, server):
    request = {"input_token_ids": IDS, "interventions": [EDITS["ablate"], EDITS["patch"]], "count": 3}
    with lensport.open(server.url) as remote:
        same = remote.controls(**request, seed=1).control_effects
    np.testing.assert_allclose(lens.controls(**request, seed=1).control_effects, same, atol=1e-3)
    assert np.abs(lens.controls(**request, seed=2).control_effects - same).max() > 0.01


def test_an_edit_that_cannot_reach_the_answer_is_no_finding(lens):
    idle = EDITS["ablate"] | {"sites": -1, "positions": [2]}
    assert lens.controls(input_token_ids=IDS, interventions=[idle], count=5).p_value == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"count": 0}, "from 1 to"),
        ({"interventions": []}, "at least one"),
        ({"interventions": [EDITS["add"] | {"control": 1}]}, "already a control"),
        ({"max_new_tokens": 3}, "take no 'max_new_tokens'"),
    ],
)
def test_a_slip_is_named(arguments, cause, lens):
    with pytest.raises(InvalidRequest, match=cause):
        lens.controls("a", **{"interventions": [EDITS["add"]]} | arguments)


def test_the_command_patches_adds_and_compares(server, oracle, tmp_path):
    np.save(tmp_path / "v.npy", [VECTORS[0]])
    edits = ["--patch-from", "0?23", "--add", tmp_path / "v.npy", "--edit-sites", 0, "--edit-positions", "1,-1"]
    command = ["analyze", server.url, "0123", "-n", 0, *edits, "--controls", 3, "--target", "a", "--versus", "b"]
    ids, donor = (oracle.tokenizer(text).input_ids for text in ("0123", "0?23"))
    where = {"sites": FIRST, "positions": [1, len(ids) - 1]}
    patch = {"kind": "patch", "vectors": oracle.residuals(donor)[0][where["positions"]].tolist()}
    hook = hook_for(oracle, [patch | where, {"kind": "add", "vector": VECTORS[0]} | where], ids)
    a, b = (logprobs(oracle, ids, hook) - logprobs(oracle, ids))[oracle.tokenizer.convert_tokens_to_ids(["a", "b"])]

    found = json.loads(commands.lensport(*command, "--json").out.splitlines()[-1])
    assert found["effect"] == pytest.approx(a - b, abs=1e-3)
    as_large = sum(abs(effect) >= abs(a - b) for effect in found["control_effects"])
    printed = commands.lensport(*command).out
    assert f"The edit changes it by {a - b:+.2f}" in printed and f"{as_large} of 3 (p = " in printed


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--controls", 2], "needs an edit"),
        (["--ablate", "a", "--edit-sites", 0, "--target", "a"], "together with --controls"),
        (["--add", __file__, "--edit-sites", 0], "no array from numpy.save"),
        (["--patch-from", "b", "--edit-sites", 0, "--edit-positions", 5], "position 5 has no partner"),
    ],
)
def test_the_command_names_a_slip(flags, cause, server):
    assert cause in commands.refusal("analyze", server.url, "a", *flags)
