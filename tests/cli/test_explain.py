"""`lensport explain`"""

import json
from pathlib import Path

import pytest

from tests.support.commands import lensport, refusal

PROMPT = "Why \x1b[31m is it so?"


def test_each_list_adds_up_and_the_token_is_the_top_one(server, lens):
    printed = lensport("explain", server.url, PROMPT, "--site", 1, "--top", 2, "--head", "0.3").out
    top = lens.analyze(PROMPT, sites=1, modes="jacobian", max_new_tokens=0).collect().tokens[-1].results[0].top[0]
    heading, parts, heads, sources = (section.splitlines() for section in printed.split("\n\n"))
    assert heading[0].endswith(f"has a logit of {top.logit:.2f}")
    assert sum(float(line.split()[0]) for line in parts[1:]) == pytest.approx(top.logit, abs=0.02)
    assert (len(heads), heads[1].split()[1]) == (4, "0.3")
    found = json.loads(lensport("explain", server.url, PROMPT, "--site", 1, "--json").out)
    attention = sum(part["value"] for part in found["parts"] if part["kind"] == "attention")
    assert sum(float(line.split()[0]) for line in sources[1:]) == pytest.approx(attention, abs=0.02)


def test_a_control_character_is_spelled_out(server):
    printed = lensport("explain", server.url, PROMPT, "--site", 1, "--token", "\x1b", "--top", 30).out
    assert "\x1b" not in printed
    assert r"\x1b has a logit" in printed


def test_an_older_bundle_gives_blocks_and_a_hint():
    outcome = lensport("explain", Path(__file__).parents[1] / "fixtures/bundle-format-2", "Why?", "--site", 1)
    assert "block 1" in outcome.out
    assert "Export it again" in outcome.err


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["--head", "4"], "such as 23.4"),
        (["--position", 99], "outside this input"),
        (["--token", "two words"], "not one token"),
    ],
)
def test_a_bad_option_is_refused_with_its_reason(options, reason, server):
    assert reason in refusal("explain", server.url, "Why?", "--site", 1, *options)
