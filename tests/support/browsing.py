"""What a person does in the viewer, with real clicks and key presses, and what they then see."""

import base64
import json

from playwright.sync_api import expect

from tests.support.environments import ROOT


def visit(page, url):
    page.goto(url)
    expect(page.locator("#model")).not_to_be_empty()
    return page


def retype(page, control, text):
    (page.locator(control) if isinstance(control, str) else control).click()
    page.keyboard.press("Control+A")
    page.keyboard.press("Backspace")
    page.keyboard.type(str(text))


def tab_to(page, selector):
    for _ in range(80):
        page.keyboard.press("Tab")
        if page.evaluate("selector => document.activeElement.matches(selector)", selector):
            return
    raise AssertionError(selector)


def serious_faults(page):
    """What axe finds wrong with the page's accessibility."""
    page.evaluate((ROOT / "node_modules/axe-core/axe.min.js").read_text())
    found = page.evaluate("axe.run()")["violations"]
    return [(each["id"], each["nodes"][0]["html"]) for each in found if each["impact"] in ("serious", "critical")]


def run(page, prompt, new_tokens=2):
    retype(page, "#new-tokens", new_tokens)
    retype(page, "#prompt", prompt)
    page.click("#run")


def start_chat(page, url, new_tokens):
    visit(page, url).click("#as-chat")
    retype(page, "#new-tokens", new_tokens)
    page.click("#message")


def send(page, text, turns):
    page.keyboard.type(f"{text}\n")
    expect(page.locator(".turn")).to_have_count(turns)
    expect(page.locator("#message")).to_be_focused()


def paste_transcript(page, text):
    page.evaluate("text => navigator.clipboard.writeText(text)", text)
    if not page.locator("#transcript").is_visible():
        page.get_by_text("Paste a transcript").click()
    retype(page, "#transcript", "")
    page.keyboard.press("Control+V")
    page.get_by_role("button", name="Load transcript").click()


def try_again(page):
    page.get_by_role("button", name="Try again").click()


def finished(page, positions):
    expect(page.locator("#status")).to_have_text(f"{positions} positions")


def pin(page, text):
    retype(page, "#pin-text", text)
    page.keyboard.press("Enter")


def add_edit(page, kind, **typed):
    page.click("#edit-add")
    row = page.locator(".edit").last
    row.locator("[name=kind]").select_option(kind)
    for name, text in typed.items():
        retype(page, row.locator(f"[name={name}]"), text)
    return row


def spelled(page, pane="base"):
    return "".join(page.locator(f"#{pane} [role=rowheader] .token").all_text_contents())


def assert_shows(page, pane, grid, site=1, mode=0, line=0):
    """The top tokens of a site, wherever they need no escape and their row is in view."""
    tops = {token.position: token.results[2 * site + mode].top[0].text for token in grid.tokens}
    words = {at: text for at, text in tops.items() if text.isascii() and text.isalnum()}
    shown = [at for at in words if page.locator(f"#{pane}-{at}-{site}").count()]
    assert shown
    for position in shown:
        expect(page.locator(f"#{pane}-{position}-{site} .reading > .token").nth(line)).to_have_text(words[position])


def copied_link(page):
    page.click("#link")
    expect(page.locator("#notice")).to_contain_text("Link copied.")
    return page.evaluate("navigator.clipboard.readText()")


def downloaded(page, name):
    with page.expect_download(lambda download: download.suggested_filename == name) as download:
        page.click("#figure" if name.endswith(".svg") else "#download")
    content = download.value.path().read_text()
    return content if name.endswith(".svg") else [json.loads(line) for line in content.splitlines()]


def sent_requests(page):
    """A list that grows by each analyze request's body."""
    bodies = []
    page.on("request", lambda request: request.url.endswith("/analyze") and bodies.append(request.post_data_json))
    return bodies


def answer_with(page, texts, prompt_length=1, ending=None, tops=("a",)):
    """A stream whose tokens have these bytes, in place of the model's. With no `ending`, it is cut short.

    `tops` has each block's top token, which is the same at every position.
    """
    tokens = [
        {
            "position": at,
            "id": 10 + at,
            "text": text.decode(errors="replace"),
            "bytes_base64": base64.b64encode(text).decode(),
        }
        for at, text in enumerate(texts)
    ]
    sites = [f"block.{block:03}.post" for block in range(len(tops))]
    results = [
        {"mode": "jacobian", "site": site, "top": [{"id": 1000 + tops.index(top), "text": top, "logit": 1, "rank": 1}]}
        for site, top in zip(sites, tops, strict=True)
    ]
    meta = {"kind": "meta", "model_repo": "m", "model_revision": "r", "modes": ["jacobian"], "sites": sites}
    lines = [meta | {"prompt_length": prompt_length, "max_new_tokens": len(texts) - prompt_length}]
    lines += [{"kind": "prompt", "tokens": tokens[:prompt_length]}]
    lines += [{"kind": "token", **t, "generated": t["position"] >= prompt_length, "results": results} for t in tokens]
    body = "".join(json.dumps(line) + "\n" for line in [*lines, *[ending] * bool(ending)])
    page.route("**/analyze", lambda route: route.fulfill(body=body))
