"""The viewer in headless Chromium, against a real server. Any script error or outside request fails a test."""

import json
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import lensport
from tests.support import commands
from tests.support.bundles import jobs_of
from tests.support.hosting import hosting, hosting_wsgi

CHROMIUM = os.environ.get("CHROMIUM") or next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
MARKUP = "</script><script>window.ran=1</script><!--<img src=x onerror=window.ran=1>"
pytestmark = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="no Chromium on PATH or in CHROMIUM")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser):
    opened, faults = browser.new_page(viewport={"width": 1280, "height": 2400}), []
    opened.on("pageerror", faults.append)
    opened.on("request", lambda r: r.url.startswith(("http://127.0.0.1:", "file:", "blob:")) or faults.append(r.url))
    yield opened
    assert opened.evaluate("window.ran") is None
    opened.close()
    assert not faults


def run(page, prompt, new_tokens=2):
    page.fill("#prompt", prompt)
    page.fill("#new-tokens", str(new_tokens))
    page.click("#run")


def finished(page, positions):
    expect(page.locator("#status")).to_have_text(f"{positions} positions")


def spelled(page, grid="base"):
    return "".join(page.locator(f"#{grid} [role=rowheader] .token").all_text_contents())


def words_of(grid, site, mode=0):
    """The top tokens of a site, by position, where they need no escape."""
    tops = (token.results[2 * site + mode].top[0].text for token in grid.tokens)
    return {position: text for position, text in enumerate(tops) if text.isascii() and text.isalnum()}


def assert_shows(page, name, grid, site=1):
    assert words_of(grid, site)
    for position, text in words_of(grid, site).items():
        expect(page.locator(f"#{name}-{position}-{site} .token").first).to_have_text(text)


def test_the_form_takes_real_keys(page, server):
    page.goto(server.url)
    for field, text in (("#new-tokens", "0"), ("#prompt", "typo")):
        page.click(field)
        page.keyboard.press("Control+A")
        page.keyboard.type(text)
    for key in ("Backspace", "e", "Enter", "x", "Control+Enter"):
        page.keyboard.press(key)
    expect(page.locator("#status")).to_contain_text("positions")
    expect(page.locator("#prompt")).to_have_value("type\nx")
    assert spelled(page) == "type↵x"
    page.keyboard.press("Tab")
    expect(page.locator("#prompt")).not_to_be_focused()


def test_the_grid_fills_as_lines_arrive_and_stop_ends_it(page, bundle):
    with hosting(bundle) as (server, app, gate):
        page.goto(server.url)
        run(page, "a", 200)
        for rows in (1, 2):
            gate.allow_one()
            expect(page.locator("#base [role=rowheader] .token")).to_have_count(rows)
        page.click("#stop")
        expect(page.locator("#status")).to_have_text("2 positions, stopped")
        commands.wait_until(lambda: jobs_of(app)[0].reader_left)


def test_cells_details_and_both_lenses_show_the_streams_values(page, server, lens):
    grid = lens.analyze("a b\né", max_new_tokens=2, logprobs=True).collect()
    page.goto(server.url)
    run(page, "a b\né")
    finished(page, len(grid.tokens))
    assert spelled(page).startswith("a·b↵\u2039C3\u203a\u2039A9\u203a")
    assert_shows(page, "base", grid)
    page.select_option("#lens", "both")
    position, text = next(iter(words_of(grid, 0, mode=1).items()))
    expect(page.locator(f"#base-{position}-0 .token").nth(1)).to_have_text(text)
    page.hover("#base-1-0")
    shares = [f"{100 * 2.718281828**logprob:.1f}%" for logprob in grid.top_logprobs[1, 0].ravel().tolist()]
    expect(page.locator("#detail .entry > :last-child")).to_have_text(shares)
    with page.expect_download() as download:
        page.click("#download")
    lines = [json.loads(line) for line in download.value.path().read_bytes().splitlines()]
    assert lines == server.analyze(prompt="a b\né", max_new_tokens=2, logprobs=True)


def test_pins_by_typing_and_by_keyboard_and_a_link_that_restores_them(page, server, lens):
    grid = lens.analyze("Pin it", max_new_tokens=2, pinned_token_ids=[lens.token_id(" q")]).collect()
    ranks = [str(r) if r < 1000 else f"{int(r / 1000 + 0.5)}k" for r in grid.pinned_ranks[:, :, 0, 0].ravel()]
    page.goto(server.url)
    run(page, "Pin it")
    finished(page, len(grid.tokens))
    page.fill("#pin-text", "q")
    page.press("#pin-text", "Enter")
    expect(page.locator("#base small")).to_have_text(ranks)
    expect(page.locator("#curves path")).to_have_count(2)

    page.wait_for_url(lambda url: "%20q" in url)
    page.reload()
    expect(page.locator("#base small")).to_have_text(ranks)
    for key in ("ArrowDown", "ArrowLeft", "Enter"):
        page.press("#base .grid", key)
    expect(page.locator("#base-1-1 small")).to_have_text("1")
    expect(page.locator("#curves path")).to_have_count(4)


def test_an_edit_is_shown_beside_the_unedited_run(page, server, lens):
    steer = {"kind": "steer", "sites": lens.sites[:2], "token_id": lens.token_id(" q"), "strength": 3}
    plain, edited = (lens.analyze("Edit it", max_new_tokens=2, interventions=i).collect() for i in ([], [steer]))
    assert plain.completion != edited.completion
    page.set_viewport_size({"width": 900, "height": 900})
    page.goto(server.url)
    run(page, "Edit it")
    finished(page, len(plain.tokens))
    page.fill("#edit-token", "q")
    page.fill("#edit-strength", "3")
    page.click("#edit-apply")
    for name, grid in (("edited", edited), ("base", plain)):
        expect(page.locator(f"#{name} .caption .token")).to_have_text(grid.completion)
    assert_shows(page, "base", plain)
    assert len(set(page.eval_on_selector_all(".grid", "grids => grids.map(grid => grid.scrollLeft)"))) == 1
    page.click("#edit-clear")
    expect(page.locator("#edited")).to_be_hidden()


def test_errors_the_token_and_chat_work_under_a_path_prefix(page, bundle):
    app = lensport.create_app(bundle, token="s3cret")
    with hosting_wsgi(app, url_prefix="/lens") as server:
        page.goto(f"{server.url}/lens")
        run(page, "Hi", 0)
        expect(page.locator("#error")).to_contain_text("Authorization")
        page.fill("#token", "s3cret")
        run(page, "é" * 200)
        expect(page.locator("#error")).to_contain_text("max_context")
        run(page, "Hi", 0)
        page.check("#as-chat")
        page.click("#run")
        expect(page.locator("#base [role=rowheader] .token").first).to_have_text("<s>")
        expect(page.locator("#status")).to_contain_text("positions")
        assert spelled(page) == "<s><user>Hi</s>↵<assistant>"
        expect(page.locator("#error")).to_be_hidden()
        assert "s3cret" not in page.url
    app.close()


def test_markup_stays_text_live_saved_and_in_a_notebook(page, server, lens, tmp_path):
    grid, shown = lens.analyze(MARKUP, max_new_tokens=0).collect(), MARKUP.replace(" ", "·")
    page.goto(server.url)
    run(page, MARKUP, 0)
    finished(page, len(grid.tokens))
    assert spelled(page) == shown and page.evaluate("window.ran") is None

    commands.lensport("analyze", server.url, MARKUP, "-n", 0, "--pin", " q", "--html", tmp_path / "saved.html")
    page.goto((tmp_path / "saved.html").as_uri())
    finished(page, len(grid.tokens))
    assert spelled(page) == shown and page.evaluate("window.ran") is None
    assert_shows(page, "base", grid)
    expect(page.locator("#pins .token")).to_have_text("·q")

    page.set_content(grid._repr_html_())
    finished(page.frame_locator("iframe"), len(grid.tokens))
    assert page.frames[1].evaluate("window.ran") is None


def test_only_the_rows_in_view_exist(page, server):
    page.set_viewport_size({"width": 1280, "height": 700})
    page.goto(server.url)
    run(page, "é" * 125, 0)
    finished(page, 250)
    expect(page.locator("#base-249-0")).to_be_visible()
    assert page.locator("#base .row").count() < 40
