"""The grid, the overview, pins and lenses show the API's numbers, live and saved."""

import re
from xml.etree import ElementTree

import numpy as np
import torch
from playwright.sync_api import expect

import lensport
from tests.support import commands
from tests.support.browsing import (
    add_edit,
    answer_with,
    assert_shows,
    downloaded,
    finished,
    pin,
    run,
    sent_requests,
    spelled,
    visit,
)

MARKUP = "</script><script>window.ran=1</script><img src=x onerror=window.ran=1>"


def test_cells_details_and_the_download_are_the_streams(page, server, lens):
    grid = lens.analyze("a b\né", max_new_tokens=2, logprobs=True).collect()
    expect(visit(page, server.url).locator("#welcome")).to_contain_text("Each cell of the grid")
    run(page, "a b\né")
    finished(page, len(grid.tokens))
    assert spelled(page).startswith("a·b↵\u2039C3\u203a\u2039A9\u203a")
    assert_shows(page, "base", grid)
    page.select_option("#compare", "logit")
    assert_shows(page, "base", grid, site=0, mode=1, line=1)
    page.hover("#base-1-0")
    shares = [f"{100 * share:.1f}%" for share in np.exp(grid.top_logprobs[1, 0]).ravel()]
    expect(page.locator("#detail .entry > :last-child")).to_have_text(shares)
    assert downloaded(page, "lensport.ndjson") == server.analyze(prompt="a b\né", max_new_tokens=2, logprobs=True)


def test_a_pin_labels_its_ranks_names_its_best_cell_and_jumps_there(page, server, lens):
    prompt = "é" * 40
    ranks = lens.analyze(prompt, max_new_tokens=0, pinned_token_ids=[" q"]).collect().pinned_ranks[:, :, 0, 0]
    run(visit(page, server.url), prompt, 0)
    finished(page, 80)
    pin(page, "q ")
    best = page.locator("#pins .best")
    lowest = ranks[1:].min()
    expect(best).to_contain_text(f"best #{lowest}: block")
    site, position = map(int, re.search(r"block (\d+), position (\d+)", best.inner_text()).groups())
    assert ranks[position, site] == lowest
    best.click()
    expect(page.locator(f"#base-{position}-{site}")).to_be_in_viewport(ratio=0.9)
    expect(page.locator("#base [aria-selected] .rank")).to_have_text(f"·q#{lowest}")
    expect(page.locator("#curves li")).to_have_text(f"·q#{lowest}Why?")
    for text in ("\u2039E6\u203a", "↵", "z", "y", "x"):
        pin(page, text)
        expect(page.locator("#pin-text")).to_have_value("")
    expect(page.locator("#pins .token")).to_have_text(["·q", "\u2039E6\u203a", "↵", "·z", "·y", "·x"])
    colours = page.eval_on_selector_all("#pins .dot", "dots => dots.map(dot => getComputedStyle(dot).backgroundColor)")
    assert len(set(colours)) == 6
    pin(page, "?!?")
    expect(page.locator("#pin-error")).to_contain_text("not one token")


def test_the_token_that_is_pointed_at_is_the_one_pinned(page, server, lens):
    grid = lens.analyze("Point", max_new_tokens=0).collect()
    requests = sent_requests(page)
    run(visit(page, server.url), "Point", 0)
    finished(page, len(grid.tokens))
    page.select_option("#compare", "logit")
    position = int(np.flatnonzero(grid.top_ids[:, 0, 0, 0] != grid.top_ids[:, 0, 1, 0])[0])
    add_edit(page, "steer", token="mine")
    page.dblclick(f"#base-{position}-0 [data-lens=logit]")
    expect(page.locator(f"#base-{position}-0 [data-lens=logit] b")).to_have_text("#1")
    assert requests[-1]["pinned_token_ids"] == [grid.top_ids[position, 0, 1, 0]]
    expect(page.locator("[name=token]")).to_have_value("mine")


def test_the_overview_shows_every_cell_and_steers_a_grid_of_only_the_rows_in_view(page, server, lens):
    ranks = lens.analyze("é" * 120, max_new_tokens=0, pinned_token_ids=[" q"]).collect().pinned_ranks[:, :, 0, 0]
    run(visit(page, server.url), "é" * 120, 0)
    finished(page, 240)
    expect(page.locator("#base-239-0")).to_be_in_viewport()
    assert page.locator("#base .row").count() < 45
    pin(page, "q")
    expect(page.locator("#pins .best")).to_be_visible()
    blues = page.eval_on_selector("#base canvas", "c => [...c.getContext('2d').getImageData(0, 0, 3, 240).data]")[2::4]
    shades = sum(ranks <= step for step in (1000, 100, 10, 1)).ravel()
    assert len(set(zip(shades, blues, strict=True))) == len(set(shades)) == len(set(blues)) > 1
    box = page.locator("#base canvas").bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] * 60.5 / 240)
    expect(page.locator("#base [aria-selected]")).to_have_id("base-60-1")
    expect(page.locator("#base-60-1")).to_be_in_viewport()


def test_two_lenses_a_decomposition_and_a_figure(page, bundle, tmp_path):
    torch.save(
        {"J": dict(enumerate(torch.randn(2, 32, 32, generator=torch.Generator().manual_seed(0))))}, tmp_path / "l.pt"
    )
    commands.lensport("add-lens", bundle, f"other={tmp_path / 'l.pt'}", "--out", tmp_path / "two")
    with commands.serving(tmp_path / "two") as server, lensport.open(server.url) as lens:
        first, second = (lens.analyze("Two lenses", max_new_tokens=2, lens=name).collect() for name in lens.lenses)
        run(visit(page, server.url), "Two lenses")
        finished(page, len(first.tokens))
        page.select_option("#compare", "other")
        assert_shows(page, "base", second, line=1)
        assert_shows(page, "base", first)
        expect(page.locator("#base .caption")).to_contain_text("Jacobian lens above Lens other")
        page.click("#base-2-1")
        page.get_by_role("button", name="Decompose this cell").click()
        found = lens.decompose("Two lenses", site=1, position=2)
        expect(page.locator("#decomposition h3")).to_contain_text(f"{100 * found.share:.1f}%")
        expect(page.locator("#decomposition .entry")).to_have_count(len(found.tokens))
    texts = [each.text for each in ElementTree.fromstring(downloaded(page, "lensport.svg")).findall("{*}text")]
    cells = [
        page.locator(f"#base-0-{site} .reading > .token").nth(line).text_content()
        for line in (0, 1)
        for site in range(3)
    ]
    assert texts[texts.index(f"0 {first.tokens[0].text}") + 1 :][:6] == cells and "Lens other" in "".join(texts)


def test_split_characters_and_long_completions_are_whole_and_say_why_they_ended(page, server):
    answer_with(visit(page, server.url), [b"a", b"\xe5\x89", b"\x8d\xe6", b"\x8f", b"\x90", b"\xe5"])
    run(page, "a")
    expect(page.locator("#base .completion .token")).to_have_text("前提")
    expect(page.locator("#base .piece")).to_have_text(["of 前", "of 前提", "of 提", "of 提"])
    expect(page.locator("#base .partial")).to_contain_text("partial")
    answer_with(
        page, [b"a", *[b" word"] * 60], ending={"kind": "done", "completion": " word" * 60, "finish_reason": "length"}
    )
    run(page, "b")
    expect(page.locator("#base .ending")).to_have_text("(cut at the limit of 60 new tokens)")
    assert page.eval_on_selector(
        "#base .completion", "p => p.scrollHeight <= p.clientHeight && p.scrollWidth <= p.clientWidth"
    )


def test_markup_stays_text_live_saved_and_in_a_notebook(page, server, lens, tmp_path):
    grid, shown = lens.analyze(MARKUP, max_new_tokens=0).collect(), MARKUP.replace(" ", "·")
    page.set_viewport_size({"width": 1280, "height": 2400})
    run(visit(page, server.url), MARKUP, 0)
    finished(page, len(grid.tokens))
    assert spelled(page) == shown and page.evaluate("window.ran") is None

    commands.lensport("analyze", server.url, MARKUP, "-n", 0, "--pin", " q", "--html", tmp_path / "saved.html")
    finished(visit(page, (tmp_path / "saved.html").as_uri()), len(grid.tokens))
    assert spelled(page) == shown and page.evaluate("window.ran") is None
    assert_shows(page, "base", grid)
    expect(page.locator("#pins .token")).to_have_text("·q")
    pin(page, "<")
    expect(page.locator("#legend")).to_contain_text("is not in this saved result")

    page.goto("about:blank")
    page.set_content(grid._repr_html_())
    finished(page.frame_locator("iframe"), len(grid.tokens))
    assert page.frames[1].evaluate("window.ran") is None
