"""What the page remembers of a chat, through a server's death, an early Send, a transcript and a reload."""

import json
from urllib.parse import unquote

import pytest
from playwright.sync_api import Error, expect

from tests.support.browsing import (
    add_edit,
    copied_link,
    finished,
    paste_transcript,
    retype,
    run,
    send,
    sent_requests,
    spelled,
    start_chat,
    try_again,
    visit,
)
from tests.support.hosting import hosting
from tests.support.relay import relaying

HELLO = {"role": "user", "content": "Hello"}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
NEW_TOKENS = 10


def stream_a_part(page, gate):
    """Send "Hello", and hold the model in the middle of its answer."""
    page.keyboard.type("Hello\n")
    for _ in range(5):
        gate.allow_one()
    expect(page.locator("#base .generated").nth(2)).to_be_visible()
    expect(page.locator("#incoming")).not_to_have_text("…")


@pytest.fixture(scope="module")
def whole_answer(lens):
    return lens.analyze(chat=[HELLO], max_new_tokens=NEW_TOKENS, sites=[]).collect().completion


def test_try_again_after_the_server_dies_puts_the_whole_answer_in_the_chat(page, bundle, whole_answer):
    requests = sent_requests(page)
    with hosting(bundle) as (server, _, gate), relaying(server) as relay:
        start_chat(page, relay.url, NEW_TOKENS)
        stream_a_part(page, gate)
        relay.kill()
        expect(page.locator(".turn .note").last).to_have_text("by the model, cut off")
        gate.open()
        relay.restart()
        retype(page, "#message", "And")
        try_again(page)
        expect(page.locator(".turn .note")).to_have_text(["", "by the model"])
        page.click("#message")
        send(page, " then", 4)
    answer = {"role": "assistant", "content": whole_answer}
    assert requests[-1]["chat"] == [HELLO, answer, {"role": "user", "content": "And then"}]


def test_sending_while_an_answer_streams_makes_that_answer_a_turn(page, bundle, whole_answer):
    requests = sent_requests(page)
    with hosting(bundle) as (server, _, gate):
        start_chat(page, server.url, NEW_TOKENS)
        stream_a_part(page, gate)
        send(page, "Wait", 3)
        gate.open()
        expect(page.locator(".turn .note")).to_have_text(["", "by the model, stopped", "", "by the model"])
    first, answer, last = requests[-1]["chat"]
    assert (first, answer["role"], last["content"]) == (HELLO, "assistant", "Wait")
    assert 0 < len(answer["content"]) < len(whole_answer) and whole_answer.startswith(answer["content"])


def test_a_transcript_that_ends_with_the_assistant_is_read_at_once_as_it_stands(page, server, lens):
    chat = [HELLO, {"role": "assistant", "content": "Good day"}]
    tokens = lens.tokenize(chat=chat, add_generation_prompt=False, continue_final_message=False)
    requests = sent_requests(page)
    start_chat(page, server.url, 64)
    share_gpt = [{"from": "human", "value": "Hello"}, {"from": "gpt", "value": "Good day"}]
    paste_transcript(page, json.dumps({"conversations": share_gpt, "<b>mood</b>": 1}))
    finished(page, len(tokens))
    expect(page.locator("#ignored")).to_contain_text("were not read: <b>mood</b>")
    with page.expect_request("**/analyze"):
        page.click("#run")
    for shown in (page, visit(page.context.new_page(), copied_link(page))):
        finished(shown, len(tokens))
        expect(shown.locator(".turn textarea").last).to_have_value("Good day")
        expect(shown.locator(".turn")).to_have_count(2)
    assert [(request["chat"], request["max_new_tokens"]) for request in requests] == [(chat, 0)] * 2


def test_a_transcript_and_a_new_chat_each_start_clean(page, server):
    requests = sent_requests(page)
    start_chat(page, server.url, 2)
    retype(page, "#system", "Old rules")
    retype(page, "#message", "Half typed")
    paste_transcript(page, json.dumps({"messages": [HELLO], "tools": TOOLS}))
    expect(page.locator(".turn .note")).to_have_text(["", "by the model"])
    expect(page.locator("#extras")).to_contain_text("1 tool")
    expect(page.locator("#message")).to_have_value("")
    assert (requests[-1]["chat"], requests[-1]["tools"]) == ([HELLO], TOOLS)
    page.click("#restore")
    expect(page.locator("#message")).to_have_value("Half typed")
    page.click("#restore")
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("#base")).to_be_hidden()
    send(page, "Fresh", 2)
    assert requests[-1]["chat"] == [{"role": "user", "content": "Fresh"}] and "tools" not in requests[-1]
    page.go_back()
    expect(page.locator("#extras")).to_contain_text("1 tool")


def test_a_reload_while_the_server_is_down_keeps_all_that_was_typed(page, server):
    with relaying(server) as relay:
        start_chat(page, relay.url, 3)
        send(page, "Hello", 2)
        answer = page.locator(".turn textarea").last.input_value()
        add_edit(page, "steer", token="q")
        retype(page, "#message", "Not sent")
        relay.kill()
        with pytest.raises(Error, match="ERR_CONNECTION_REFUSED"):
            page.reload()
        page.wait_for_url("chrome-error://*/")
        relay.restart()
        page.reload()
        expect(page.locator("#status")).to_contain_text("positions")
        expect(page.locator("#message")).to_have_value("Not sent")
        expect(page.locator("[name=token]")).to_have_value("q")
        expect(page.locator(".turn textarea").last).to_have_value(answer)
        expect(page.locator(".turn")).to_have_count(2)


def test_a_link_holds_only_the_runs_on_screen_after_a_failure(page, server):
    run(visit(page, server.url), "Shown", 0)
    expect(page.locator("#status")).to_contain_text("positions")
    page.route("**/analyze", lambda route: route.abort())
    run(page, "Failed", 0)
    expect(page.locator("#error")).to_contain_text("can't be reached")
    retype(page, "#prompt", "Private")
    link = copied_link(page)
    assert not any(word in unquote(link + page.url) for word in ("Failed", "Private"))
    shared = visit(page.context.new_page(), link)
    expect(shared.locator("#status")).to_contain_text("positions")
    expect(shared.locator("#prompt")).to_have_value("Shown")
    assert spelled(shared) == "Shown"


def test_clear_during_the_unedited_run_drops_the_edit_and_lets_that_run_end(page, bundle):
    requests = sent_requests(page)
    with hosting(bundle) as (server, _, gate):
        add_edit(visit(page, server.url), "steer", token="q")
        run(page, "a", 2)
        gate.allow_one()
        expect(page.locator("#base [role=rowheader]")).to_have_count(1)
        page.click("#edit-clear")
        gate.open()
        finished(page, 3)
    expect(page.locator("#edited")).to_be_hidden()
    assert ["interventions" in request for request in requests] == [False]


def test_try_again_runs_what_the_form_says_by_then(page, server, lens):
    requests = sent_requests(page)
    page.route("**/analyze", lambda route: route.abort(), times=1)
    add_edit(visit(page, server.url), "steer", token="q")
    run(page, "Old")
    expect(page.locator("#error")).to_contain_text("can't be reached")
    retype(page, "#prompt", "New")
    retype(page, "[name=token]", "z")
    try_again(page)
    expect(page.locator("#edited .ending")).not_to_be_empty()
    assert [request["prompt"] for request in requests] == ["Old", "New", "New"]
    assert requests[-1]["interventions"][0]["token_id"] == lens.token_id(" z")
