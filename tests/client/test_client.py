"""The Python interface, and `lensport analyze`, which is built on it."""

import json
import re

import numpy as np
import pytest

import lensport
from lensport_schemas.messages import Done, Meta, Prompt, Token
from tests.support import commands
from tests.support.bundles import engine_of
from tests.support.commands import attempt, refusal, wait_until
from tests.support.oracle import Oracle
from tests.support.protocol import valid_messages

PROMPT = "Read me\u2028aloud"


def test_a_bundle_and_a_server_give_the_same_typed_messages(lens, server):
    request = {"max_new_tokens": 2, "pinned_token_ids": np.array([7]), "logprobs": True}
    with lensport.open(server.url) as remote:
        messages = list(remote.analyze(PROMPT, **request))
        assert remote.tokenize(PROMPT) == lens.tokenize(PROMPT) == messages[1].tokens
        for each in (lens, remote):
            with pytest.raises(lensport.LensportError, match="no site 'x'") as refused:
                each.analyze("a", sites=["x"])
            assert refused.value.code == "unsupported_site"
    assert [type(message) for message in messages] == [Meta, Prompt, *[Token] * (len(messages) - 3), Done]
    assert messages == list(lens.analyze(PROMPT, **request))


def test_a_grids_arrays_are_by_position_site_and_mode(lens, oracle):
    grid = lens.analyze(PROMPT, max_new_tokens=1, top_k=3, pinned_token_ids=[7, 900], logprobs=True).collect()
    residuals = oracle.residuals(grid.token_ids.tolist())
    logits = np.array([[oracle.logits(s, m, residuals) for m in grid.meta.modes] for s in lens.sites])
    logits = logits.transpose(2, 0, 1, 3)
    np.testing.assert_array_equal(grid.top_ids, np.argsort(-logits)[..., :3])
    np.testing.assert_allclose(grid.pinned_logits, logits[..., [7, 900]], atol=1e-4)
    np.testing.assert_allclose(grid.pinned_ranks[..., 1], (logits >= logits[..., 900:901]).sum(-1), atol=1)
    np.testing.assert_allclose(grid.top_logprobs[..., 0], logits.max(-1) - np.logaddexp.reduce(logits, -1), atol=1e-4)


def test_closing_an_analysis_frees_the_model(lens):
    engine = engine_of(lens)
    with lens.analyze(input_token_ids=[70] * 250, top_k=256):
        wait_until(lambda: engine.running)
    wait_until(lambda: not engine.running)


@pytest.mark.parametrize("family", ["qwen3", "llama"])
def test_tokens_are_named_by_their_text(family, model_of, bundle_of):
    vocabulary = Oracle(model_of(family)).tokenizer.get_vocab()
    with lensport.open(bundle_of(family)) as lens:
        assert lens.token_id(" a") == vocabulary["▁a" if family == "llama" else "Ġa"]
        with pytest.raises(lensport.LensportError, match="not one token"):
            lens.token_id(" several words")


def test_sentencepiece_tokens_keep_their_space_and_their_bytes(bundle_of):
    with lensport.open(bundle_of("llama")) as lens:
        tokens = lens.analyze("a aé", max_new_tokens=0).collect().tokens
    assert [token.text for token in tokens] == ["<s>", " a", " a", "\ufffd", "\ufffd"]
    assert [token.bytes_base64 for token in tokens[-2:]] == ["ww==", "qQ=="]


def test_chat_without_a_template_says_so(bundle_of):
    assert "no chat template" in refusal("analyze", bundle_of("gpt2"), "Hi", "--chat")


def test_json_prints_the_servers_stream(bundle, server):
    options = ("-n", 2, "--sites", "0,2", "--pin", " a", "--steer", " b", "--strength", 2, "--edit-sites", "0-1")
    pin, token = (server.analyze(prompt=text, max_new_tokens=0)[2]["id"] for text in (" a", " b"))
    steer = {"kind": "steer", "token_id": token, "strength": 2, "sites": ["block.000.post", "block.001.post"]}
    request = {"max_new_tokens": 2, "sites": ["block.000.post", "block.002.post"], "pinned_token_ids": [pin]}
    for source in (bundle, server.url):
        printed = commands.lensport("analyze", source, PROMPT, "--json", *options).out
        assert valid_messages(printed.encode()) == server.analyze(prompt=PROMPT, interventions=[steer], **request)
    outcome = attempt("analyze", bundle, "", "--json")
    assert (outcome.status, json.loads(outcome.out)["kind"]) == (1, "error")


@pytest.mark.parametrize("columns", [40, 100])
def test_the_grid_fits_the_terminal_and_tokens_cannot_drive_it(columns, bundle, lens, monkeypatch):
    for name, value in {"COLUMNS": str(columns), "FORCE_COLOR": "1", "TERM": "xterm-256color"}.items():
        monkeypatch.setenv(name, value)
    prompt = "\x1b]0;x\x07\r[red]\n"
    printed = commands.lensport("analyze", bundle, prompt, "-n", 0, "--pin", " a", "--mode", "jacobian").out
    plain = re.sub(r"\x1b\[[\d;]*m", "", printed)
    assert plain != printed and r"\x1b" in plain
    assert all(line.isprintable() and len(line) <= columns for line in plain.split("\n"))
    ranks = lens.analyze(prompt, max_new_tokens=0, pinned_token_ids=[lens.token_id(" a")]).collect().pinned_ranks
    shown = [int(line.split()[-1]) for line in plain.strip().split("\n")[-len(ranks) :]]
    assert shown == ranks[:, -1, 0, 0].tolist()
