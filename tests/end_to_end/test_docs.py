"""The examples in the README and docs/ run as they are written, and the links lead somewhere."""

import json
import re
import shlex
import shutil
import subprocess

import numpy as np
import pytest

import lensport as api
from tests.support.commands import lensport, serving
from tests.support.environments import ROOT
from tests.support.hub import mock_hub
from tests.support.protocol import valid_messages

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SMOLLM2, DEMO, ADDRESS = "HuggingFaceTB/SmolLM2-135M-Instruct", "artifacts/smollm2-demo", "http://127.0.0.1:8000"


def examples(language, start=""):
    blocks = [block for page in PAGES for block in re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())]
    lines = [line for block in blocks for line in block.replace("\\\n", "").splitlines() if re.match(start, line)]
    assert blocks and lines
    return lines if start else blocks


def test_reading_examples_run_on_the_real_model(real_bundle_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "artifacts").mkdir()
    (tmp_path / DEMO).symlink_to(real_bundle_of(SMOLLM2))
    with serving(tmp_path / DEMO) as server:
        for line in examples("sh", "lensport (analyze|check)"):
            assert lensport(*shlex.split(line.replace(ADDRESS, server.url))[1:]).out, line
        answers = [subprocess.check_output(shlex.split(c.replace(ADDRESS, server.url))) for c in examples("sh", "curl")]
        for answer in [*answers, *(server.post(body).content for body in examples("json"))]:
            assert valid_messages(answer)[-1]["kind"] == "done"

    names = {}
    for block in examples("python"):
        exec(block, names)
    with api.open(DEMO) as lens:
        grid = lens.analyze(input_token_ids=names["ids"][0], max_new_tokens=0, top_k=3).collect()
    np.testing.assert_array_equal(names["top_ids"], grid.top_ids[-1, :, 0])


def test_building_examples_run_with_a_tiny_model_in_place_of_each_real_one(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "artifacts").mkdir()
    shutil.copy(ROOT / "artifacts/smollm2.toml", "artifacts")
    (tmp_path / "corpus.txt").write_text("One prompt that is long enough to leave some positions after the first.")
    for name in ("typo.json", "multihop.json"):
        (tmp_path / name).write_text(json.dumps({"items": [{"prompt": "One", "intermediates": ["a"]}]}))
    with mock_hub({SMOLLM2: model, "openai-community/gpt2": model}, tmp_path):
        for line in examples("sh", "lensport (export|fit|eval)"):
            assert lensport(*shlex.split(line)[1:], *["--revision", "main"] * (".toml" in line)).out, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\(([^):]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], link
