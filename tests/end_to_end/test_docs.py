"""The examples in the README and docs/ run as they are written, and the links lead somewhere."""

import contextlib
import io
import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import lensport as api
from tests.support.commands import lensport, serving
from tests.support.environments import ROOT
from tests.support.hub import mock_hub
from tests.support.protocol import valid_messages

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MONITORING = ROOT / "docs/monitoring.md"
SMOLLM2, DEMO, ADDRESS = "HuggingFaceTB/SmolLM2-135M-Instruct", "artifacts/smollm2-demo", "http://127.0.0.1:8000"


def examples(language, start=""):
    blocks = [block for page in PAGES for block in re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())]
    lines = [line for block in blocks for line in block.replace("\\\n", "").splitlines() if re.match(start, line)]
    assert blocks and lines
    return lines if start else blocks


def run_block(language, block, url, names):
    """What it prints. Commands that build or serve are left to other tests."""
    if language == "python":
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(block, names)
        return printed.getvalue()
    lines = block.replace("\\\n", "").replace(ADDRESS, url).splitlines()
    reading = [line for line in lines if line.startswith("lensport") and (url in line or DEMO in line)]
    outputs = [lensport(*shlex.split(line)[1:]).out for line in reading]
    assert all(outputs)
    return "".join(outputs)


def assert_printed(block, printed, page):
    for line in block.splitlines():
        assert line.split() in [each.split() for each in printed.splitlines()], (page.name, line, printed)


def run_monitoring_page(monkeypatch):
    """It starts a server of its own. Its audit is the worked study's, which must already have run."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    text = MONITORING.read_text().replace("\\\n", "")
    audit, serve = (shlex.split(block)[1:] for block in re.findall(r"(?s)```sh\n(.*?)```", text))
    assert [shlex.split(line)[1:] for line in examples("sh", "lensport audit")].count(audit) > 1
    with serving(*(Path(each).resolve() if Path(each).exists() else each for each in serve[1:])) as server:
        names, blocks = {}, re.findall(r"(?s)```python\n(.*?)```", text.replace(ADDRESS, server.url))
        whole, streamed = (run_block("python", block, server.url, names) for block in blocks)
        assert len(server.get("/v1/lens/alerts").json()) == 2
    assert_printed(re.search(r"(?s)```text\n(.*?)```", text)[1], whole, MONITORING)
    assert len(streamed.splitlines()) == len(names["answer"].lensport["alerts"])


def test_reading_examples_print_what_the_docs_show(real_bundle_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "artifacts").mkdir()
    (tmp_path / DEMO).symlink_to(real_bundle_of(SMOLLM2))
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    names, printed, compared = {}, "", 0
    with serving(tmp_path / DEMO) as server:
        for page in (page for page in PAGES if page != MONITORING):
            for language, block in re.findall(r"(?s)```(sh|python|text)\n(.*?)```", page.read_text()):
                if language != "text":
                    printed = run_block(language, block, server.url, names)
                    continue
                compared += 1
                assert_printed(block, printed, page)
        answers = [subprocess.check_output(shlex.split(c.replace(ADDRESS, server.url))) for c in examples("sh", "curl")]
        requests = [body for body in examples("json") if isinstance(json.loads(body), dict)]
        for answer in [*answers, *(server.post(body).content for body in requests)]:
            assert valid_messages(answer)[-1]["kind"] == "done"
        with api.open(server.url) as lens:
            grid = lens.analyze(input_token_ids=names["ids"][0], max_new_tokens=0, top_k=3).collect()
    assert compared > 5
    run_monitoring_page(monkeypatch)
    np.testing.assert_array_equal(names["top_ids"], grid.top_ids[-1, :, 0])
    # A rank in the thousands may move by one on another processor, but no cell's shade does.
    drawn, shown = (
        re.findall("<rect x.*", path.read_text())
        for path in (tmp_path / "patched.svg", ROOT / "docs/study/patched.svg")
    )
    assert [rect.split("fill")[1] for rect in drawn] == [rect.split("fill")[1] for rect in shown]


def test_building_examples_run_with_a_tiny_model_in_place_of_each_real_one(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "artifacts").mkdir()
    shutil.copy(ROOT / "artifacts/smollm2.toml", "artifacts")
    (tmp_path / "corpus.txt").write_text("One prompt that is long enough to leave some positions after the first.")
    (tmp_path / "more.txt").write_text("And another prompt, which is also long enough to leave some positions.")
    for name in ("typo.json", "multihop.json"):
        (tmp_path / name).write_text(json.dumps({"items": [{"prompt": "One", "intermediates": ["a"]}]}))
    with mock_hub({SMOLLM2: model, "openai-community/gpt2": model}, tmp_path):
        for line in examples("sh", r"lensport (export|fit|eval|add-lens|merge-lenses|compare)\b"):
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
