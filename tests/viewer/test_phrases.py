"""A phrase is followed as a pinned token is, by its score."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.browsing import add_edit, copied_link, downloaded, finished, pin, run, visit

PROMPT, PHRASE = "We met in New York at last", "New <b>York"
LEVELS = (2, 3, 4, 6)


def scored(lens, **more):
    return lens.analyze(PROMPT, max_new_tokens=0, concepts=[{"name": PHRASE, "terms": [PHRASE]}], **more).collect()


def assert_scores(page, pane, scores):
    """`scores` are `[positions, sites]`."""
    cells = page.locator(f"#{pane} .rank b")
    expect(cells).to_have_text([re.compile(r"-?\d+\.\d\u03c3")] * scores.size)
    shown = [float(text[:-1]) for text in cells.all_text_contents()]
    assert shown == pytest.approx(scores.ravel(), abs=0.051)


def test_a_phrase_gets_scores_a_heat_map_a_best_cell_a_link_and_a_download(page, server, lens):
    scores = scored(lens).concepts[:, :, 0]
    page.set_viewport_size({"width": 1280, "height": 2000})
    run(visit(page, server.url), PROMPT, 0)
    finished(page, len(scores))
    pin(page, "q")
    expect(page.locator("#pins .best")).to_be_visible()
    pin(page, PHRASE)
    expect(page.locator("#pins .token")).to_have_text(["·q", f"“{PHRASE}”"])
    assert_scores(page, "base", scores)
    pixels = f"canvas => [...canvas.getContext('2d').getImageData(0, 0, 3, {len(scores)}).data]"
    blues = page.eval_on_selector("#base canvas", pixels)[2::4]
    shades = sum(scores >= level for level in LEVELS).ravel()
    assert len(set(zip(shades, blues, strict=True))) == len(set(shades)) == len(set(blues)) > 1

    position, site = np.unravel_index(scores[1:].argmax(), scores[1:].shape)
    page.locator("#pins .best").nth(1).click()
    expect(page.locator("[aria-selected]")).to_have_id(f"base-{position + 1}-{site}")
    expect(page.locator("#curves li b").last).to_have_text(f"{scores[1:].max():.1f}\u03c3")
    meta, _, *lines, _ = downloaded(page, "lensport.ndjson")
    assert meta["concepts"] == [PHRASE] and all(len(result["pinned"]) == 1 for result in lines[0]["results"])
    assert [[site["scores"][0] for site in line["concepts"]] for line in lines] == pytest.approx(scores, abs=1e-3)
    link = copied_link(page)
    shared = page.context.new_page()
    shared.set_viewport_size(page.viewport_size)
    assert_scores(visit(shared, link), "base", scores)

    add_edit(page, "steer", token="q", strength=3)
    page.click("#edit-apply")
    steer = {"kind": "steer", "sites": "0-1", "token_id": " q", "strength": 3}
    page.set_viewport_size({"width": 1280, "height": 2400})
    assert_scores(page, "edited", scored(lens, interventions=[steer]).concepts[:, :, 0])


def test_a_saved_result_shows_its_concepts_and_leaves_the_sink_unshaded(page, lens, tmp_path):
    grid = scored(lens)
    for token in grid.tokens[:2]:
        token.concepts[0].scores[0] = 50.0
    (tmp_path / "saved.html").write_text(grid.html(), encoding="utf-8")
    page.set_viewport_size({"width": 1280, "height": 2000})
    assert_scores(visit(page, (tmp_path / "saved.html").as_uri()), "base", grid.concepts[:, :, 0])
    sink, second = (page.locator(f"#base-{position}-0 .reading").get_attribute("style") for position in (0, 1))
    assert sink is None and "--rank-4" in second


def test_a_refused_phrase_says_why_and_leaves_the_run_whole(page, server):
    run(visit(page, server.url), "Hi", 0)
    finished(page, 1)
    page.click("#pin-text")
    page.keyboard.insert_text("long " * 50)
    page.keyboard.press("Enter")
    expect(page.locator("#pin-error")).to_contain_text("max_term_length")
    finished(page, 1)
    page.get_by_role("button", name="Unpin").click()
    expect(page.locator("#pin-error")).to_be_hidden()
