"""A chat that goes on, and the whole page by keyboard, on a phone and in the dark."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support import commands, tiny
from tests.support.browsing import (
    add_edit,
    assert_shows,
    downloaded,
    finished,
    paste_transcript,
    pin,
    retype,
    send,
    sent_requests,
    serious_faults,
    spelled,
    tab_to,
    visit,
)

THINKS = tiny.TEMPLATE.replace("<assistant>", "<assistant>{% if enable_thinking is false %}<quick>{% endif %}")
# JavaScript's own numbers would change both of these.
ADD = {"name": "add", "arguments": {"a": 100.0, "b": 2**60 + 1}}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": ADD}]}


def test_a_chat_goes_on_from_the_answer_and_reads_only_what_is_new(page, server, lens):
    requests = sent_requests(page)
    page.set_viewport_size({"width": 1280, "height": 2400})
    visit(page, server.url).click("#as-chat")
    retype(page, "#new-tokens", 2)
    retype(page, "#system", "Be")
    page.click("#message")
    chat = [{"role": "system", "content": "Be"}]
    for text in ("One", "Two", "Three"):
        chat.append({"role": "user", "content": text})
        grid = lens.analyze(chat=chat, max_new_tokens=2).collect()
        send(page, text, len(chat))
        assert requests[-1]["chat"] == chat
        chat.append({"role": "assistant", "content": grid.completion})
    assert requests[1]["read_from"] >= len(lens.tokenize(chat=chat[:2]))
    assert requests[2]["read_from"] >= len(lens.tokenize(chat=chat[:4])) and len(requests) == 3
    expect(page.locator("#base .role")).to_have_text([*(turn["role"] for turn in chat[:-1]), "answer"])
    assert_shows(page, "base", grid)
    *lines, done = downloaded(page, "lensport.ndjson")[2:]
    assert all(line["results"] for line in lines)
    assert done["cached_tokens"] >= len(lens.tokenize(chat=chat[:4]))
    assert len({request["cache_salt"] for request in requests}) == 1

    page.get_by_role("button", name="Code").click()
    expect(page.locator("#base .caption")).to_contain_text("A prompt")
    page.click("#as-chat")
    expect(page.locator(".turn")).to_have_count(6)
    before = page.locator("#message").bounding_box()["height"]
    retype(page, "#message", "A long message. " * 15)
    assert page.locator("#message").bounding_box()["height"] > before


def test_a_pasted_transcript_and_the_thinking_switch_reach_the_template(page, tmp_path):
    model = tiny.save_model(tmp_path / "model", "gpt2", template=THINKS)
    commands.lensport("export", model, *commands.QUICK_FIT, "--out", tmp_path / "bundle")
    transcript = [
        {"role": "system", "content": "S"},
        {"role": "user", "content": "U"},
        CALL,
        {"role": "tool", "content": "2"},
    ]
    requests = sent_requests(page)
    with commands.serving(tmp_path / "bundle") as server:
        visit(page, server.url).click("#as-chat")
        retype(page, "#new-tokens", 0)
        paste_transcript(page, "{oops")
        expect(page.locator("#paste-error")).to_contain_text("JSON")
        paste_transcript(page, json.dumps({"messages": transcript}))
        expect(page.locator("#status")).to_contain_text("positions")
        assert spelled(page).endswith("<assistant>")
        page.click("#thinking")
        page.click("#run")
        commands.wait_until(lambda: spelled(page).endswith("<assistant><quick>"))
    assert [message["role"] for message in requests[0]["chat"]] == ["system", "user", "assistant", "tool"]
    assert json.dumps(requests[-1]["chat"][2]["tool_calls"][0]["function"]["arguments"]) == json.dumps(ADD["arguments"])


def test_tab_reaches_every_control_and_the_keyboard_does_the_work(page, server, lens):
    grid = lens.analyze("type\nx", max_new_tokens=12).collect()
    requests, press = sent_requests(page), page.keyboard.press

    visit(page, server.url)
    tab_to(page, "#prompt")
    page.keyboard.type("typo")
    for key in ("Backspace", "e", "Enter", "x", "Control+Enter"):
        press(key)
    finished(page, len(grid.tokens))
    tab_to(page, "#examples button")
    press("ArrowDown")
    tab_to(page, "#base .grid")
    _, position, site = page.locator("[aria-selected]").get_attribute("id").split("-")
    assert int(position) == grid.meta.prompt_length - 1 and len(requests) == 1
    press("Enter")
    expect(page.locator("[aria-selected] b")).to_have_text("#1")
    assert requests[-1]["pinned_token_ids"] == [grid.top_ids[int(position), int(site), 0, 0]]
    for key in ("Home", "ArrowUp", "ArrowRight"):
        press(key)
    expect(page.locator("[aria-selected]")).to_have_id(f"base-{int(position) - 1}-1")
    tab_to(page, "#pins button")
    for pressed in ("false", "true"):
        press("Enter")
        expect(page.locator(":focus")).to_have_attribute("aria-pressed", pressed)
    tab_to(page, "#edit-add")
    press("Enter")
    page.keyboard.type("q\n")
    expect(page.locator("#edited .ending")).not_to_be_empty()

    page.evaluate(
        "addEventListener('focusin', ({target}) => (window.reached ??= new Set()).add(target.dataset.key ?? target))"
    )
    for _ in range(90):
        press("Tab")
    controls = "button:enabled, input:enabled:not([type=radio]), select, textarea, summary, [tabindex]"
    missed = "all => all.filter(e => e.checkVisibility() && !reached.has(e.dataset.key ?? e)).map(e => e.outerHTML)"
    assert page.eval_on_selector_all(controls, missed) == []


@pytest.mark.parametrize(("width", "theme"), [(1280, "light"), (390, "dark")])
def test_axe_finds_nothing_serious_and_nothing_spills_over(width, theme, page, server):
    page.set_viewport_size({"width": width, "height": 800})
    visit(page, server.url)
    if theme == "dark":
        page.click("#theme")
        page.reload()
        expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    assert serious_faults(page) == []
    page.get_by_role("button", name="A silent correction").click()
    expect(page.locator("#base .ending")).not_to_be_empty()
    expect(page.locator("[aria-selected]")).to_be_in_viewport(ratio=0.9)
    page.click("#as-chat")
    page.click("#message")
    send(page, "Hello", 2)
    add_edit(page, "swap", token="a", other="b")
    page.click("#edit-apply")
    expect(page.locator("#edited .ending")).not_to_be_empty()
    page.select_option("#compare", "logit")
    page.locator("#detail .entry").first.click()
    pin(page, "?!?")
    expect(page.locator("#pin-error")).to_be_visible()
    assert serious_faults(page) == []
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_every_shade_has_enough_contrast_in_both_themes(page, server):
    def luminance(colour):
        parts = [int(part) / 255 for part in re.findall(r"\d+", colour)]
        linear = [part / 12.92 if part <= 0.04045 else ((part + 0.055) / 1.055) ** 2.4 for part in parts]
        return 0.05 + 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    resolve = "async name => (await import('/viewer/shading.js')).resolved(`var(--${name})`)"
    visit(page, server.url)
    for _ in range(2):
        page.click("#theme")
        for name in (f"{kind}-{shade}" for kind in ("probability", "rank") for shade in range(5)):
            darker, lighter = sorted(luminance(page.evaluate(resolve, each)) for each in ("ink", name))
            assert lighter / darker >= 4.5, name
