"""The "Why?" panel shows the attribution that Python gets, and a link and a figure keep it."""

from xml.etree import ElementTree

import numpy as np
from playwright.sync_api import expect

import lensport
from tests.support.browsing import (
    add_edit,
    copied_link,
    downloaded,
    finished,
    pin,
    run,
    serious_faults,
    tab_to,
    try_again,
    visit,
)
from tests.support.environments import ROOT
from tests.support.hosting import hosting

PROMPT = "Why <b>so?"


def signed(value):
    return f"{value:+.2f}".replace("-", "\N{MINUS SIGN}")


def assert_lists_the_largest(page, named_values):
    largest = sorted(named_values.items(), key=lambda pair: -abs(pair[1]))
    if len(largest) > 9:
        largest[8:] = [(f"{len(largest) - 8} others", sum(value for _, value in largest[8:]))]
    expect(page.locator("#why .entry")).to_have_text([name + signed(value) for name, value in largest])


def source_values(page):
    titles = page.locator("#why .sources span").evaluate_all("all => all.map(span => span.title)")
    return [title.split()[1] for title in titles]


def test_the_keyboard_alone_explains_a_token_and_reads_a_head(page, server, lens):
    press = page.keyboard.press
    grid = lens.analyze(PROMPT, max_new_tokens=12).collect()
    visit(page, server.url)
    tab_to(page, "#prompt")
    page.keyboard.type(PROMPT)
    press("Control+Enter")
    finished(page, len(grid.tokens))
    tab_to(page, "#base .grid")
    for key in ("Home", "ArrowRight"):
        press(key)
    position = grid.meta.prompt_length - 1
    expect(page.locator("#detail h2")).to_contain_text(f"Block 1, position {position}")
    tab_to(page, "#detail li:nth-child(2) .why")
    press("Enter")
    expect(page.locator("#why")).to_be_focused()

    asked = {"site": 1, "token_id": int(grid.top_ids[position, 1, 0, 1])}
    found = lens.attribute(PROMPT, **asked)
    heads = {(part.block, head): value for part in found.parts for head, value in enumerate(part.heads or [])}
    names = {"embedding": "Embedding", "mlp": "MLP {}"}
    whole = {names[part.kind].format(part.block): part.value for part in found.parts if not part.heads}
    expect(page.locator("#why-head")).to_contain_text(f"is {grid.top_logits[position, 1, 0, 1]:.2f}.")
    assert_lists_the_largest(page, whole | {f"Head {block}.{head}": value for (block, head), value in heads.items()})
    expect(page.locator("#why .sources")).to_have_text(PROMPT)
    assert source_values(page) == list(map(signed, np.sum([part.sources for part in found.parts if part.sources], 0)))

    tab_to(page, ".head-map button")
    block, head = max(heads, key=lambda each: abs(heads[each]))
    expect(page.locator(":focus")).to_have_accessible_name(f"Head {block}.{head}: {signed(heads[block, head])}")
    for key in ["ArrowLeft", *["ArrowUp"] * 4, "ArrowRight", "ArrowDown", "Enter"]:
        press(key)
    (reading,) = lens.attribute(PROMPT, **asked, read_heads=[(1, 1)]).head_readings
    expect(page.locator(".head-tokens")).to_contain_text(f"Head 1.1 adds {signed(heads[1, 1])}.")
    expect(page.locator(":focus")).to_have_attribute("aria-pressed", "true")
    assert source_values(page) == list(map(signed, reading.sources))
    keys = page.locator(".head-tokens button").evaluate_all("all => all.map(button => button.dataset.key)")
    assert keys == [f"top-{token.id}" for token in reading.top]
    assert serious_faults(page) == []
    press("Tab")
    press("Enter")
    expect(page.locator("#pins .token")).to_have_text(page.locator(":focus").text_content())
    press("Escape")
    expect(page.locator("#why")).to_be_hidden()
    expect(page.locator("#detail li:nth-child(2) .why")).to_be_focused()


def test_a_link_and_a_figure_keep_it_and_a_new_prompt_closes_it(page, server, lens):
    grid = lens.analyze(PROMPT, max_new_tokens=2).collect()
    run(visit(page, server.url), PROMPT)
    finished(page, len(grid.tokens))
    page.select_option("#lens", "logit")
    page.click("#base-3-1")
    page.route("**/attribute", lambda route: route.abort(), times=1)
    page.locator("#detail .why").first.click()
    expect(page.locator("#why .error")).to_contain_text("can't be reached")
    try_again(page)
    page.locator("#why button.entry").first.click()
    expect(page.locator(".head-tokens button").first).to_be_visible()
    expect(page.locator("#why-head")).to_contain_text(f"is {grid.top_logits[3, 1, 1, 0]:.2f}. Logit lens.")

    opened = visit(page.context.new_page(), copied_link(page))
    expect(opened.locator("#why")).to_have_text(page.locator("#why").text_content())
    opened.set_viewport_size({"width": 390, "height": 800})
    assert opened.evaluate("document.documentElement.scrollWidth <= innerWidth")
    opened.close()

    texts = [each.text for each in ElementTree.fromstring(downloaded(page, "lensport.svg")).findall("{*}text")]
    parts = page.locator("#why .entry span").all_text_contents()
    assert texts[texts.index("Largest parts") + 1 :][: len(parts)] == parts
    assert page.locator(".head-tokens span").text_content() in "".join(texts)
    sources = [text.replace(" ", "\N{NO-BREAK SPACE}") for text in page.locator(".sources span").all_text_contents()]
    assert texts[-4:] == sources

    add_edit(page, "ablate", token="a")
    page.click("#edit-apply")
    page.click("#edited-1-1")
    expect(page.locator("#detail h2")).to_contain_text("Edited")
    expect(page.locator("#detail .why")).to_have_count(0)
    expect(page.locator("#why")).to_be_visible()
    run(page, "Another one")
    expect(page.locator("#why")).to_be_hidden()


def test_an_older_bundle_shows_the_split_by_blocks(page):
    with hosting(ROOT / "tests/fixtures/bundle-format-2") as (server, _, gate), lensport.open(server.url) as lens:
        gate.open()
        grid = lens.analyze(PROMPT, max_new_tokens=0).collect()
        found = lens.attribute(PROMPT, site=1, position=2, token_id="7")
        run(visit(page, server.url), PROMPT, 0)
        finished(page, len(grid.tokens))
        pin(page, "7")
        page.click("#base-2-1")
        page.click("#curves .why")
        assert_lists_the_largest(page, {f"Block {part.block}": part.value for part in found.parts})
        expect(page.locator("#why")).to_contain_text("only by blocks")
        expect(page.locator(".head-map, .sources")).to_have_count(0)
