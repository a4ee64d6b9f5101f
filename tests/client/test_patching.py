"""A patching map equals that of a plain loop with hooks on transformers' model."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import lensport
from lensport.client import patching
from lensport.client.alignment import partners_of
from lensport.client.lens import connection_of
from lensport.errors import InvalidRequest
from lensport_schemas.messages import PromptToken
from tests.support import commands
from tests.support.oracle import Oracle

CLEAN, CORRUPTED = [40, 41, 90, 91, 44, 45], [40, 41, 70, 71, 44, 45]
TARGET, VERSUS = 100, 120


def plain_loop(oracle, clean, corrupted, partners, target=TARGET, versus=VERSUS):
    def value(ids, edit=lambda block, h: h):
        logits = oracle.decode(oracle.residuals(ids, edit)[-1])[-1]
        return float(logits.log_softmax(0)[target] if versus is None else logits[target] - logits[versus])

    donor, high, low = oracle.residuals(clean), value(clean), value(corrupted)
    shares = np.full((len(corrupted), len(donor)), np.nan)
    for position, site in np.ndindex(shares.shape):

        def patch(block, h, position=position, site=site):
            chosen = (torch.arange(len(h)) == position)[:, None] & (block == site)
            return torch.where(chosen, donor[block][partners[position]], h)

        if partners[position] >= 0:
            shares[position, site] = (value(corrupted, patch) - low) / (high - low)
    return shares


def traced(lens, clean=CLEAN, corrupted=CORRUPTED, target=TARGET, versus=VERSUS, **options):
    return lens.trace({"input_token_ids": clean}, {"input_token_ids": corrupted}, target, versus, **options)


@pytest.mark.parametrize("versus", [VERSUS, None])
def test_a_bundle_and_a_server_give_the_plain_loops_map(versus, lens, server, oracle):
    expected = plain_loop(oracle, CLEAN, CORRUPTED, range(6), versus=versus)
    assert (np.abs(expected[2:, :-1]) > 0.005).mean() > 0.7
    with lensport.open(server.url) as remote:
        for each in (lens, remote):
            np.testing.assert_allclose(traced(each, versus=versus).shares, expected, atol=1e-3)


@pytest.mark.parametrize(("family", "decoder"), [("qwen3_5_text", "fused"), ("qwen3", "portable")])
def test_so_do_a_hybrid_and_the_portable_decoder(family, decoder, model_of, bundle_of):
    expected = plain_loop(Oracle(model_of(family)), CLEAN, CORRUPTED, range(6))
    with lensport.open(bundle_of(family), decoder=decoder) as lens:
        np.testing.assert_allclose(traced(lens).shares, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("corrupted", "partners"),
    [
        ([40, 41, 70, 71, 72, 44, 45], [0, 1, -1, -1, 3, 4, 5]),
        ([40, 41, 70, 44, 45], [0, 1, 3, 4, 5]),
        ([*CLEAN, 45], [0, 1, 2, 3, 4, -1, 5]),
        ([45], [5]),
    ],
)
def test_prompts_of_unequal_lengths_are_paired_by_their_start_and_end(corrupted, partners, lens, oracle, monkeypatch):
    monkeypatch.setattr(patching, "_NUMBERS_AT_ONCE", 1)
    found = traced(lens, corrupted=corrupted)
    assert found.partners.tolist() == partners
    np.testing.assert_allclose(found.shares, plain_loop(oracle, CLEAN, corrupted, partners), atol=1e-3)


def test_a_refusal_to_pair_shows_both_prompts_tokens():
    first, second = ([PromptToken(0, ord(each), each) for each in text] for text in ("ab c", "ax\n"))
    with pytest.raises(InvalidRequest, match=r"3 and 4 tokens.*\[a x \\n\] and \[a b · c\]"):
        partners_of(first, second)


def test_only_the_chosen_cells_are_patched(lens, oracle):
    expected = np.full((6, 2), np.nan)
    expected[[3, 5]] = plain_loop(oracle, CLEAN, CORRUPTED, range(6))[[3, 5]][:, [-1, 0]]
    np.testing.assert_allclose(traced(lens, sites=[-1, 0], positions=[-1, 3]).shares, expected, atol=1e-3)


def test_a_patch_computes_only_the_tokens_from_its_position_on(lens):
    engine, start = connection_of(lens).service.engine, list(range(50, 80))
    before = engine.cached_tokens
    traced(lens, start + CLEAN, start + CORRUPTED, cache_salt="counted")
    assert engine.cached_tokens - before >= (len(lens.sites) - 1) * 4 * 32


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"corrupted": CLEAN}, "same tokens"),
        ({"versus": TARGET}, "are both"),
        ({"target": None}, "needs a target"),
        ({"positions": [6]}, "no position 6"),
        ({"sites": 99}, "no site 'block.099.post'"),
        ({"sites": []}, "at least one site"),
    ],
)
def test_a_slip_is_named(arguments, cause, lens):
    with pytest.raises(InvalidRequest, match=cause):
        traced(lens, **arguments)


def test_the_command_prints_and_draws_the_map_between_the_two_answers(server, oracle, tmp_path):
    prompts = ["0123456789<a&", "0123456789\x1bb!"]
    clean, corrupted = (oracle.tokenizer(prompt).input_ids for prompt in prompts)
    answers = [oracle.greedy(ids, 1)[-1] for ids in (clean, corrupted)]
    expected = plain_loop(oracle, clean, corrupted, range(len(clean)), *answers)
    found = json.loads(commands.lensport("trace", server.url, *prompts, "--json").out)
    np.testing.assert_allclose(found["shares"], expected, atol=1e-3)

    printed = commands.lensport("trace", server.url, *prompts, "--svg", tmp_path / "map.svg").out
    last_row = [str(round(100 * share)) for share in expected[-1]]
    assert printed.splitlines()[-1].split() == [str(len(clean) - 1), "&", "→", "!", *last_row]
    assert "(common start)" in printed and "< → \\x1b" in printed
    drawn = [element.text for element in ElementTree.parse(tmp_path / "map.svg").iter()]
    assert [text for text in drawn if text][-len(last_row) - 1 :] == [f"{len(clean) - 1} & → !", *last_row]
