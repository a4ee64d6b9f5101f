"""The page leads to the cells that matter, and what it captions and saves is whole."""

import re
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect

import lensport
from tests.support import commands
from tests.support.browsing import (
    add_edit,
    answer_with,
    copied_link,
    downloaded,
    finished,
    pin,
    retype,
    run,
    send,
    sent_requests,
    spelled,
    start_chat,
    try_again,
    visit,
)
from tests.support.hosting import hosting, hosting_wsgi
from tests.support.relay import relaying


def test_an_edit_under_the_logit_lens_names_the_lens_of_its_directions(page, server):
    requests = sent_requests(page)
    visit(page, server.url).click("#lens")
    for key in ("End", "Enter"):
        page.keyboard.press(key)
    add_edit(page, "steer", token="q")
    run(page, "Edit")
    expect(page.locator("#edited .caption")).to_contain_text(
        "Logit lens; edited along directions from the Jacobian lens"
    )
    assert requests[-1]["lens"] == "jacobian"


def test_every_result_of_a_download_has_the_pins_or_none_has(page, server, lens):
    with relaying(server) as relay:
        run(visit(page, relay.url), "Pin me")
        expect(page.locator("#base .ending")).not_to_be_empty()
        for count, text in enumerate("qyz", 1):
            pin(page, text)
            expect(page.locator("#pins .best")).to_have_count(count)
        page.get_by_role("button", name="Unpin ·y").click()
        meta, _, *lines, _ = downloaded(page, "lensport.ndjson")
        pin(page, "x")
        expect(page.locator("#pins .best")).to_have_count(3)
        relay.kill()
        assert downloaded(page, "lensport.ndjson")[2:-1] == lines
        expect(page.locator("#pin-error")).to_contain_text("leaves out what could not be read")
    ids = [lens.token_id(" q"), lens.token_id(" z")]
    expected = server.analyze(prompt="Pin me", max_new_tokens=2, logprobs=True, pinned_token_ids=ids)

    def ranks(tokens):
        return [[[(p["id"], p["rank"]) for p in result["pinned"]] for result in line["results"]] for line in tokens]

    assert meta == expected[0] and ranks(lines) == ranks(expected[2:-1])


def test_each_message_has_a_best_cell_that_is_not_the_word_itself_and_a_mark_in_the_overview(page, server, lens):
    requests = sent_requests(page)
    start_chat(page, server.url, 3)
    send(page, "I q u", 2)
    send(page, "And so", 4)
    grid = lens.analyze(chat=requests[-1]["chat"], max_new_tokens=3, pinned_token_ids=[" q"]).collect()
    ranks = grid.pinned_ranks[:, :, 0, 0]
    parts = [[token for token in grid.prompt if token.message == index] for index in range(3)]
    parts.append([token for token in grid.tokens if token.generated])
    assert " q" in [token.text for token in parts[0]]
    pin(page, "q")
    expect(page.locator("#bests b")).to_have_text(["1. user", "2. assistant", "3. user", "answer"])
    for button, tokens in zip(page.locator("#bests button").all(), parts, strict=True):
        rank, site, position = map(int, re.findall(r"\d+", button.inner_text()))
        others = [token.position for token in tokens if token.text.strip() != "q"]
        assert position in others and rank == ranks[position, site] == ranks[others].min()
        button.click()
        expect(page.locator(f"#base-{position}-{site}[aria-selected]")).to_be_in_viewport()
    marks, canvas = page.locator("#base .turn-marks div"), page.locator("#base canvas").bounding_box()
    expect(marks).to_have_text(["user", "assistant", "user", "answer"])
    rows = [(mark.bounding_box()["y"] - canvas["y"]) / canvas["height"] * len(grid.tokens) for mark in marks.all()]
    assert rows == pytest.approx([tokens[0].position for tokens in parts], abs=0.1)


def test_the_sink_is_explained_and_neither_it_nor_the_pinned_word_is_the_best_cell(page, server):
    # Every row has the same readout, and of equals the first is taken.
    ending = {"kind": "done", "completion": ""}
    answer_with(visit(page, server.url), [b"The", b" Rome", b"rome", b" road"], 4, ending, tops=[" Rome"])
    run(page, "a", 0)
    page.click("#base-0-0")
    expect(page.locator("#base .tag")).to_have_text(["sink"])
    expect(page.locator("#detail")).to_contain_text("Position 0 is an attention sink")
    page.dblclick("#base-1-0 .reading")
    expect(page.locator("#pins .best")).to_have_text("best #1: block 0, position 3")
    expect(page.locator("#detail")).not_to_contain_text("sink")


def test_two_hops_opens_on_the_hop(page, server, lens):
    visit(page, server.url).get_by_role("button", name="Two hops").click()
    expect(page.locator("#base .ending")).not_to_be_empty()
    last = len(lens.tokenize("People who live near the Louvre")) - 1
    expect(page.locator("#base [aria-selected]")).to_have_id(re.compile(rf"base-{last}-\d"))
    expect(page.locator("#base [aria-selected]")).to_be_in_viewport()


def test_an_examples_pins_wait_for_the_access_token(page, bundle):
    def as_one_token(route):
        """The tiny vocabulary has no " len", so " q" stands in for it."""
        route.continue_(post_data=route.request.post_data.replace("IGxlbg==", "IHE="))

    app = lensport.create_app(bundle, token="s3cret")
    with hosting_wsgi(app) as server:
        page.route("**/tokenize", as_one_token)
        visit(page, server.url).get_by_role("button", name="Code").click()
        expect(page.locator("#error")).to_contain_text("needs an access token")
        retype(page, "#token", "s3cret")
        try_again(page)
        expect(page.locator("#pins .token")).to_have_text("·q")
        expect(page.locator("#pins .best")).to_be_visible()
    app.close()


@pytest.mark.parametrize("width", [1280, 1024])
def test_all_thirty_blocks_fit_a_laptops_window(width, page, server):
    tops = ["low"] * 8 + [f"w{block}" for block in range(8, 18)] + ["Paris"] * 12
    page.set_viewport_size({"width": width, "height": 768})
    answer_with(visit(page, server.url), [b"a", b"b"], 2, {"kind": "done", "completion": ""}, tops)
    run(page, "a", 0)
    cells = page.locator("#base .row:last-child [role=gridcell]")
    expect(cells).to_have_count(30)
    for cell in (cells.first, cells.last):
        expect(cell).to_be_in_viewport(ratio=0.9)
    word = cells.locator(".token", has_text="Paris")
    expect(word).to_have_count(1)
    assert word.bounding_box()["width"] == pytest.approx(12 * cells.first.bounding_box()["width"], abs=4)
    cells.nth(12).click()
    page.keyboard.press("ArrowRight")
    expect(page.locator("#detail .entry .token")).to_have_text(["w13"])
    page.get_by_label("All blocks").click()
    expect(page.locator("#base-1-13 .token")).to_have_text("w13")
    expect(page.locator("#base-1-13")).to_be_in_viewport(ratio=0.9)


def test_blank_characters_and_lone_marks_can_be_seen(page, server):
    answer_with(
        visit(page, server.url), [text.encode() for text in ("\xa0", "\u0301", " \u093e", "e\u0301", "\ufe0f")], 5
    )
    run(page, "a", 0)
    shown = ["\u2039U+00A0\u203a", "◌\u0301", "·◌\u093e", "e\u0301", "\u2039U+FE0F\u203a"]
    expect(page.locator("#base [role=rowheader] .token")).to_have_text(shown)
    spell = "async text => (await import('/viewer/text.js')).spellings(text)[0]"
    assert [bytes(page.evaluate(spell, text)).decode() for text in shown[:3]] == ["\xa0", "\u0301", " \u093e"]


def test_a_link_keeps_the_scroll_position(page, server):
    run(visit(page, server.url), "é" * 60, 0)
    finished(page, 120)
    page.hover("#base-110-0")
    page.mouse.wheel(0, -1100)
    expect(page.locator("#base-50-0")).to_be_in_viewport()
    page.wait_for_function("new Promise(done => setTimeout(done, 300, true))")
    top = page.eval_on_selector("#base .grid", "grid => grid.scrollTop")
    shared = visit(page.context.new_page(), copied_link(page))
    finished(shared, 120)
    assert shared.eval_on_selector("#base .grid", "grid => grid.scrollTop") == pytest.approx(top, abs=1)


def test_a_figure_has_its_texts_and_a_decomposition_lands_in_sight(page, server):
    page.set_viewport_size({"width": 1280, "height": 600})
    run(visit(page, server.url), "A <b>\nfigure")
    expect(page.locator("#base .ending")).not_to_be_empty()
    texts = [each.text for each in ElementTree.fromstring(downloaded(page, "lensport.svg")).findall("{*}text")]
    assert "Prompt: A <b>↵figure" in texts
    assert f"Completion: {page.locator('#base .completion .token').text_content()}" in texts
    pin(page, "q")
    expect(page.locator("#pins .best")).to_be_visible()
    page.get_by_role("button", name="Decompose this cell").click()
    expect(page.locator("#decomposition .entry").nth(2)).to_be_in_viewport(ratio=1)


def test_a_saved_page_names_its_edited_and_pinned_tokens(page, lens, tmp_path):
    swap = {"kind": "swap", "sites": "0-1", "token_id": " a", "with_token_id": lens.token_id(b"\xe6")}
    grid = lens.analyze("Hi", max_new_tokens=0, top_k=1, pinned_token_ids=[" q"], interventions=[swap]).collect()
    (tmp_path / "saved.html").write_text(grid.html(), encoding="utf-8")
    visit(page, (tmp_path / "saved.html").as_uri())
    expect(page.locator("#base .caption")).to_contain_text("swap ·a ↔ \u2039E6\u203a at blocks 0-1")
    expect(page.locator("#pins .token")).to_have_text("·q")


def test_a_steers_usual_strength_is_shared_among_its_blocks_until_one_is_typed(page, server):
    row = add_edit(visit(page, server.url), "steer")
    strength = row.locator("[name=strength]")
    row.locator("[name=last]").press("Home")
    expect(strength).to_have_value("0.4")
    row.locator("[name=last]").press("End")
    expect(strength).to_have_value("0.1")
    retype(page, strength, "3")
    row.locator("[name=last]").press("Home")
    expect(strength).to_have_value("3")


def test_the_answers_boxes_follow_the_stream(page, server):
    at_end = "box => box.scrollTop > 0 && box.scrollHeight - box.scrollTop - box.clientHeight < 2"
    start_chat(page, server.url, 60)
    answer_with(page, [b"a", *[b"line\n"] * 60], ending={"kind": "done", "completion": "line\n" * 60})
    send(page, "Hi", 2)
    expect(page.locator("#base .ending")).to_be_in_viewport()
    assert page.eval_on_selector("#base .completion", at_end)
    expect(page.locator("#message")).to_be_in_viewport(ratio=0.9)


def test_on_a_phone_stop_and_the_chosen_cells_list_are_on_the_screen(page, bundle):
    page.set_viewport_size({"width": 390, "height": 700})
    with hosting(bundle) as (server, _, gate):
        run(visit(page, server.url), "On a phone", 50)
        gate.allow_one()
        expect(page.locator("#base-2-1")).to_be_in_viewport(ratio=1)
        expect(page.locator("#run")).not_to_be_in_viewport()
        expect(page.locator("#stop")).to_be_in_viewport(ratio=1)
        page.click("#stop")
        commands.wait_until(lambda: "stopped" in page.locator("#status").text_content())
    page.click("#base-2-1")
    expect(page.locator("#detail h2")).to_contain_text("Block 1, position 2")
    for part in ("#base-2-1", "#detail h2", "#detail .entry >> nth=7"):
        expect(page.locator(part)).to_be_in_viewport(ratio=0.9)
    assert spelled(page) == "On·a·phone"


def test_a_mean_field_lens_is_named_as_an_approximation_live_and_saved(page, bundle_of, tmp_path):
    name = "Mean-field lens (approximation)"
    with commands.serving(bundle_of("gpt2", "--method", "mean-field")) as server:
        run(visit(page, server.url), "Rough", 0)
        expect(page.locator("#lens option")).to_have_text([name, "Logit lens"])
        expect(page.locator("#base .caption")).to_contain_text(name)
        expect(page.locator("#status")).to_contain_text("positions")
        assert name in downloaded(page, "lensport.svg") and downloaded(page, "lensport.ndjson")[0]["approximate"]
        commands.lensport("analyze", server.url, "Rough", "-n", 0, "--html", tmp_path / "saved.html")
    expect(visit(page, (tmp_path / "saved.html").as_uri()).locator("#base .caption")).to_contain_text(name)
