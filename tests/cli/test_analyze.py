"""The terminal's input and output, in any encoding, and flags that repeat."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.commands import lensport, messages_of, refusal


def test_a_byte_order_mark_and_a_narrow_terminal_change_nothing(server, lens):
    command = [sys.executable, "-m", "lensport", "analyze", server.url, "-", "-n", "0"]
    options = {"input": "a → b".encode("utf-8-sig"), "env": os.environ | {"PYTHONIOENCODING": "cp1252"}}
    assert subprocess.run(command, capture_output=True, **options).returncode == 0
    prompt = json.loads(subprocess.check_output([*command, "--json"], **options).splitlines()[1])
    assert [token["id"] for token in prompt["tokens"]] == [token.id for token in lens.tokenize("a → b")]


def test_each_steer_counts(server, lens):
    flags = ["--steer", "a", "--strength", 0.5, "--steer", "b", "--strength", -1, "--edit-sites", 0]
    lines = lensport("analyze", server.url, "xyz", "-n", 0, "--json", *flags).out.splitlines()
    edits = [
        {"kind": "steer", "sites": ["block.000.post"], "token_id": lens.token_id(text), "strength": strength}
        for text, strength in (("a", 0.5), ("b", -1))
    ]
    expected = messages_of(lens, "xyz", max_new_tokens=0, interventions=edits)
    assert json.loads(lines[-2])["results"] == expected[-2]["results"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--temperature", "nan"], "temperature must be finite"),
        (["--swap", "a", "b", "--swap", "c", "d", "--edit-sites", 0], "--swap once"),
        (["--ablate", "a", "--edit-sites", 0, "--edit-sites", 1], "--edit-sites once"),
    ],
)
def test_a_slip_is_named(flags, cause, server):
    assert cause in refusal("analyze", server.url, "a", *flags)


def test_help_shows_whole_flags_with_no_value():
    text = lensport("analyze", "--help").out
    assert "--filter-non-word-tokens" in text
    assert "<bool>" not in text
