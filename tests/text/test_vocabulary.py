"""Wherever text names one token, it is the token with those very bytes."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.convert_slow_tokenizer import bytes_to_unicode

import lensport
from lensport.text.vocabulary import Vocabulary
from tests.support import tiny
from tests.support.commands import lensport as command

BYTES = {character: byte for byte, character in bytes_to_unicode().items()}
WORDS = st.lists(st.text("ab, \u00e9\u65e5\n", min_size=1, max_size=4), unique=True, max_size=12)


def with_pieces(tokenizer, pieces):
    """No merge leads to them, so encoding their text would not find them."""
    description = json.loads(tokenizer.to_str())
    known = description["model"]["vocab"]
    for piece in pieces:
        known.setdefault(piece, len(known))
    return Vocabulary(json.dumps(description), len(known)), known


@given(WORDS)
def test_any_byte_level_token_is_found_by_its_bytes(words):
    pieces = ["".join(bytes_to_unicode()[byte] for byte in word.encode()) for word in words]
    vocabulary, ids = with_pieces(tiny.byte_level_tokenizer(5), pieces)
    for piece, token_id in ids.items():
        assert vocabulary.id_of(bytes(BYTES[character] for character in piece)) == token_id


@given(WORDS)
def test_any_sentencepiece_token_is_found_by_its_text(words):
    vocabulary, ids = with_pieces(tiny.sentencepiece_tokenizer(), [word.replace(" ", "▁") for word in words])
    for piece, token_id in ids.items():
        if not piece.startswith("<0x"):
            assert vocabulary.id_of(piece.replace("▁", " ").encode()) == token_id
    assert vocabulary.id_of(b"\xe6") == ids["<0xE6>"]


def test_pins_and_edits_get_no_added_space(bundle_of):
    ids = tiny.sentencepiece_tokenizer().get_vocab()
    with lensport.open(bundle_of("llama")) as lens:
        assert [lens.token_id(text) for text in ("a", " a", ",", b"\xe6")] == [
            ids[piece] for piece in ("a", "▁a", "<0x2C>", "<0xE6>")
        ]
        with pytest.raises(lensport.LensportError, match="not one token"):
            lens.token_id("ab")
    lines = command("analyze", bundle_of("llama"), "x", "-n", 0, "--pin", "a", "--json").out.splitlines()
    assert json.loads(lines[2])["results"][0]["pinned"][0]["id"] == ids["a"]
