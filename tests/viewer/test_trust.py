"""Captions, links and downloads describe the run that is shown, errors give a way on, and nothing typed is lost."""

import json
import re
from urllib.parse import quote

from playwright.sync_api import expect

import lensport
from tests.support import commands
from tests.support.browsing import (
    add_edit,
    assert_shows,
    copied_link,
    downloaded,
    finished,
    pin,
    retype,
    run,
    spelled,
    visit,
)
from tests.support.bundles import jobs_of
from tests.support.hosting import hosting, hosting_wsgi

STEER = {"kind": "steer", "sites": "0-1", "token_id": " q", "strength": 3}
BUSY = {
    "status": 503,
    "body": json.dumps({"kind": "error", "code": "model_unavailable", "message": "the server is full"}),
}


def test_several_edits_at_chosen_positions_and_a_link_to_the_edited_cell(page, server, lens):
    swap = {"kind": "swap", "sites": "0-1", "token_id": " a", "with_token_id": " b", "positions": [1, 2, 4]}
    plain, edited = (
        lens.analyze("Edit it now", max_new_tokens=2, interventions=each).collect() for each in ([], [STEER, swap])
    )
    run(visit(page, server.url), "Old prompt")
    expect(page.locator("#status")).to_contain_text("positions")
    page.click("#base-4-0")
    add_edit(page, "steer", token="q", strength=3)
    add_edit(page, "swap", token="a", other="b", positions="1-2").get_by_text("Add this row").click()
    expect(page.locator("#edit-apply")).to_be_in_viewport(ratio=1)
    retype(page, "#prompt", "Edit it now")
    page.click("#edit-apply")
    caption = "Edited: steer ·q at blocks 0-1, strength 3; swap ·a ↔ ·b at blocks 0-1, strength 1, positions 1-2,4."
    expect(page.locator("#edited .ending")).not_to_be_empty()
    page.click("#edited-3-1")
    link = copied_link(page)
    for shown in (page, visit(page.context.new_page(), link)):
        expect(shown.locator("#edited .caption b")).to_have_text(caption)
        for pane, grid in (("edited", edited), ("base", plain)):
            expect(shown.locator(f"#{pane} .completion .token")).to_have_text(grid.completion)
            assert_shows(shown, pane, grid)
        expect(shown.locator("[aria-selected]")).to_have_id("edited-3-1")
    page.click("#edit-clear")
    expect(page.locator("#edited")).to_be_hidden()


def test_an_edit_that_is_unfinished_or_refused_never_names_another_run(page, server):
    run(visit(page, server.url), "Edit it")
    row = add_edit(page, "steer", token="q", strength="")
    page.click("#edit-apply")
    expect(row.locator("[name=strength]")).to_be_focused()
    expect(page.locator("#edit-clear")).to_be_visible()
    page.keyboard.type("3\n")
    expect(page.locator("#edited .ending")).not_to_be_empty()
    retype(page, "[name=strength]", "10000000\n")
    expect(page.locator("#edit-error")).to_contain_text("over the limit")
    expect(page.locator("#edited .caption")).to_contain_text("strength 3.")
    shared = visit(page.context.new_page(), copied_link(page))
    expect(shared.locator("#edited .caption")).to_contain_text("strength 3.")


def test_a_stopped_edit_says_so_on_screen_in_its_download_and_in_its_link(page, bundle):
    with hosting(bundle) as (server, app, gate):
        run(visit(page, server.url), "a", 2)
        for _ in range(3):
            gate.allow_one()
        finished(page, 3)
        add_edit(page, "steer", token="q")
        page.click("#edit-apply")
        gate.allow_one()
        expect(page.locator("#edited [role=rowheader]")).to_have_count(1)
        page.click("#stop")
        commands.wait_until(lambda: jobs_of(app)[0].reader_left)
        gate.open()
        *_, token, last = downloaded(page, "lensport-edited-partial.ndjson")
        assert (token["position"], last["kind"], last["code"]) == (0, "error", "stopped")
        for shown in (page, visit(page.context.new_page(), copied_link(page))):
            expect(shown.locator("#edited .partial")).to_have_text("Stopped: this run is partial.")
            expect(shown.locator("#status")).to_have_text("1 positions, stopped")


def test_a_pin_during_a_run_or_on_a_full_server_ends_in_ranks_or_a_retry(page, bundle):
    with hosting(bundle) as (server, _, gate):
        run(visit(page, server.url), "a", 200)
        for rows in (1, 2):
            gate.allow_one()
            expect(page.locator("#base [role=rowheader]")).to_have_count(rows)
        pin(page, "q")
        expect(page.locator("#pins .token")).to_have_text("·q")
        page.route("**/analyze", lambda route: route.fulfill(**BUSY), times=1)
        page.click("#stop")
        gate.open()
        expect(page.locator("#pin-error")).to_contain_text("busy")
        expect(page.locator("#legend")).to_contain_text("has not been read")
        page.get_by_role("button", name="Try again").click()
        expect(page.locator("#base .rank b")).to_have_text([re.compile(r"#\d+")] * 6)


def test_nothing_typed_is_lost_to_an_example_a_reload_or_back(page, server):
    # Timers are held back, so that the reload comes before the page has stored anything of its own accord.
    page.add_init_script("const timer = setTimeout; setTimeout = (call, ms) => timer(call, 20 * ms)")
    run(visit(page, server.url), "First", 0)
    expect(page.locator("#base .caption")).to_contain_text("3 tokens")
    run(page, "The second", 0)
    expect(page.locator("#base .caption")).not_to_contain_text("3 tokens")
    retype(page, "#prompt", "Not run yet")
    page.reload()
    expect(page.locator("#prompt")).to_have_value("Not run yet")
    expect(page.locator("#status")).to_contain_text("positions")
    assert spelled(page) == "The·second"
    page.go_back()
    expect(page.locator("#prompt")).to_have_value("First")
    page.go_forward()
    expect(page.locator("#prompt")).to_have_value("Not run yet")
    for name in ("Two hops", "Code"):
        page.get_by_role("button", name=name).click()
    expect(page.locator("#prompt")).to_have_value(re.compile("^def mean"))
    page.click("#restore")
    expect(page.locator("#prompt")).to_have_value("Not run yet")


def test_a_sampled_runs_link_repeats_it_and_old_and_damaged_links_are_handled(page, server, lens):
    visit(page, server.url).get_by_text("Sampling and readout").click()
    retype(page, "#temperature", 1)
    run(page, "Sample", 8)
    expect(page.locator("#base .ending")).not_to_be_empty()
    shared = visit(page.context.new_page(), copied_link(page))
    expect(shared.locator("#base .completion")).to_have_text(page.locator("#base .completion").text_content())
    token = {"id": lens.token_id(" q"), "text": " q"}
    old = {
        "request": {"prompt": "Old", "max_new_tokens": 1, "temperature": 0, "top_k": 8},
        "lens": "both",
        "pins": [token],
    }
    old |= {"edit": {"kind": "steer", "token": token, "strength": 3, "first": 0, "last": 1}, "cell": [1, 2]}
    shared = visit(page.context.new_page(), f"{server.url}/#{quote(json.dumps(old))}")
    expect(shared.locator("#edited .caption")).to_contain_text(
        "steer ·q at blocks 0-1, strength 3. Jacobian lens above Logit"
    )
    shared = visit(page.context.new_page(), f"{server.url}/#{quote(json.dumps(old))[:-9]}")
    expect(shared.locator("#load-error")).to_contain_text("damaged")


def test_a_token_a_long_prompt_and_a_killed_server_under_a_path_prefix(page, bundle):
    app = lensport.create_app(bundle, token="s3cret")
    with hosting_wsgi(app, url_prefix="/lens") as server:
        run(visit(page, f"{server.url}/lens"), "Hi", 0)
        expect(page.locator("#error")).to_contain_text("needs an access token")
        assert copied_link(page) == f"{server.url}/lens"
        retype(page, "#token", "wrong\n")
        expect(page.locator("#error")).to_contain_text("did not accept")
        retype(page, "#token", "s3cret\n")
        finished(page, 1)
        assert "s3cret" not in copied_link(page)
        run(page, "é" * 130)
        expect(page.locator("#error")).to_contain_text("too long")
    app.close()
    run(page, "Gone")
    expect(page.locator("#error")).to_contain_text("can't be reached")
    assert spelled(page) == "Hi"


def test_what_is_typed_before_the_scripts_come_is_kept(page, server):
    held = []
    page.route("**/viewer/app.js", lambda route: held.append(route))
    page.goto(server.url)
    retype(page, "#prompt", "Early")
    retype(page, "#pin-text", "a\n")
    held[0].continue_()
    expect(page.locator("#model")).not_to_be_empty()
    expect(page.locator("#prompt")).to_have_value("Early")
    expect(page.locator("#new-tokens")).to_have_value("12")


def test_a_502_at_load_and_a_frozen_server(page, server):
    page.clock.install()
    page.route("**/manifest", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"), times=1)
    page.goto(server.url)
    expect(page.locator("#load-error")).to_contain_text("may be starting or down")
    retype(page, "#prompt", "Typed meanwhile")
    page.get_by_role("button", name="Try again").click()
    expect(page.locator("#model")).not_to_be_empty()
    expect(page.locator("#prompt")).to_have_value("Typed meanwhile")
    page.route(re.compile("analyze|healthz"), lambda _: None)
    page.click("#run")
    page.clock.run_for(20_000)
    expect(page.locator("#error")).to_contain_text("stopped answering")
    expect(page.locator("#status")).to_be_empty()
