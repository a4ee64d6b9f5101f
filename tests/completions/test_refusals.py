"""Bad bodies, a full server and clients that leave, as on the lens's routes but with OpenAI's error bodies."""

import http.client
import json
import logging
from contextlib import closing

import openai
import pytest

from tests.support.bundles import jobs_of
from tests.support.commands import wait_until
from tests.support.hosting import hosting
from tests.support.openai_client import HELLO, chat, client_of, complete, connected

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.fixture(scope="module")
def served(bundle):
    with connected(bundle, max_body_bytes=20_000, max_choices=4, max_logprobs=500, max_chat_messages=3) as running:
        yield running


def send(server, path, body):
    connection = http.client.HTTPConnection(*server.address, timeout=60)
    connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body))
    return connection


@pytest.mark.parametrize(
    ("path", "fields", "param", "cause"),
    [
        (CHAT, {"frequency_penalty": 0.5}, "frequency_penalty", "can't honour frequency_penalty = 0.5"),
        (CHAT, {"logit_bias": {"5": 1}}, "logit_bias", "can't honour"),
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format", "can't honour"),
        (CHAT, {"guided_regex": "a+"}, "guided_regex", "might change the answer"),
        (CHAT, {"\ud800": 1}, "\\ud800", "might change the answer"),
        (CHAT, {"tools": [TOOL]}, "tools", "does not read tools"),
        (CHAT, {"tools": [TOOL], "tool_choice": "required"}, "tool_choice", "can't force"),
        (CHAT, {"reasoning_effort": "high"}, "reasoning_effort", "no setting"),
        (CHAT, {"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens", "differ"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        (CHAT, {"temperature": -1}, "temperature", ">= 0"),
        (CHAT, {"stop": list("abcdefghijklmnopq")}, "stop", "limit of 16"),
        (CHAT, {"n": 5}, "n", "(max_choices)"),
        (CHAT, {"logprobs": True, "top_logprobs": 5}, "logprobs", "(max_logprobs)"),
        (CHAT, {"messages": None}, "messages", "missing"),
        (CHAT, {"messages": HELLO * 4}, "messages", "messages has 4 entries"),
        (CHAT, {"messages": [{"content": "a"}]}, "messages", "needs a role"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages", "messages[0].content"),
        (CHAT, {"messages": [{"role": "user", "content": "\ud800"}]}, "messages", "surrogate"),
        (TEXT, {"suffix": "x"}, "suffix", "can't honour"),
        (TEXT, {"best_of": 2}, "best_of", "can't honour"),
        (TEXT, {"prompt": []}, "prompt", "prompt is empty"),
        (TEXT, {"prompt": [1, "a"]}, "prompt", "mixes"),
        (TEXT, {"prompt": [[10**6]]}, "prompt", "prompt has id 1000000"),
        (TEXT, {"prompt": ["a"] * 5}, "n", "(max_choices)"),
        (TEXT, {"logprobs": 257}, "logprobs", "(max_top_k)"),
    ],
)
def test_a_bad_field_is_refused_by_name(served, path, fields, param, cause):
    body = ({"messages": HELLO} if path == CHAT else {"prompt": "a"}) | fields
    with closing(send(served[0], path, body)) as connection:
        response = connection.getresponse()
        error = json.load(response)["error"]
    assert (response.status, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert cause in error["message"]


def test_fields_that_are_null_or_change_nothing_are_accepted(served):
    client = served[2]
    defaults = {"frequency_penalty": 0.0, "logit_bias": {}, "response_format": {"type": "text"}, "tools": [], "n": None}
    harmless = {"user": "me", "store": False, "metadata": {"a": "b"}, "stop": [], "reasoning_effort": "medium"}
    extra = {"top_k": -1, "unheard_of": None, "max_tokens": 3.0, "chat_template_kwargs": {"enable_thinking": False}}
    answer = chat(client, temperature=0, **defaults, **harmless, extra_body=extra)
    assert answer.choices[0].message == chat(client, temperature=0, max_tokens=3).choices[0].message
    assert answer.lensport == {"alerts": [], "ignored": ["model", "chat_template_kwargs.enable_thinking"]}


def test_a_prompt_that_leaves_no_room_has_the_code_that_harnesses_look_for(served):
    client = served[2]
    for prompt in ([5] * 256, [5] * 257, "a " * 5000):
        with pytest.raises(openai.BadRequestError) as refused:
            complete(client, prompt)
        assert (refused.value.code, refused.value.param) == ("context_length_exceeded", "prompt")
    answer = complete(client, [5] * 254, max_tokens=100, temperature=0)
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (256, "length")


def test_broken_bodies_and_unknown_routes_get_openais_error_body(served):
    server, app, client = served
    cases = [(CHAT, b"{", 400), (CHAT, b"[]", 400), (TEXT, b" " * 20_001, 413), ("/v1/responses", b"{}", 404)]
    for path, body, status in cases:
        with closing(send(server, path, body)) as connection:
            response = connection.getresponse()
            assert (response.status, json.load(response)["error"]["code"]) == (status, "invalid_request")
    with closing(http.client.HTTPConnection(*server.address)) as connection:
        connection.request("POST", CHAT, headers={"Content-Length": str(2**30)})
        assert "max_body_bytes" in json.load(connection.getresponse())["error"]["message"]
    with pytest.raises(openai.NotFoundError, match="no model 'some/other'"):
        client.models.retrieve("some/other")
    assert app.admission.taken == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_server_refuses_at_once_and_a_disconnect_frees_it_by_the_next_step(bundle, stream, caplog):
    caplog.set_level(logging.INFO, "lensport")
    with hosting(bundle, max_running=2, max_waiting=0) as (server, app, gate), client_of(server) as client:
        with closing(send(server, CHAT, {"messages": HELLO, "n": 5, "stream": stream})):
            jobs = wait_until(lambda: gate.batches and len(jobs_of(app)) == 2 and jobs_of(app))
            with pytest.raises(openai.InternalServerError, match="the server is full") as refused:
                chat(client)
            assert (refused.value.status_code, refused.value.response.headers["Retry-After"]) == (503, "1")
        wait_until(lambda: jobs[0].reader_left)
        gate.open()
        wait_until(lambda: app.admission.taken == app.service.engine.running == 0)
        assert len(gate.batches) == 1
        wait_until(lambda: '"outcome": "disconnected", "prompt_tokens"' in caplog.text)
        assert chat(client, max_tokens=1).usage.completion_tokens == 1


def test_a_batch_takes_only_idle_slots_so_that_others_can_still_wait(bundle):
    with (
        hosting(bundle, max_running=2, max_waiting=1, heartbeat=0.01) as (server, app, gate),
        closing(send(server, TEXT, {"prompt": ["a"] * 6, "max_tokens": 2})) as batch,
    ):
        wait_until(lambda: len(jobs_of(app)) == 2)
        with closing(send(server, TEXT, {"prompt": "a", "stream": True})) as later:
            events = later.getresponse()
            assert [events.readline()[:5] for _ in range(3)] == [b"data:", b"\n", b": wai"]
            gate.open()
            assert events.read().endswith(b"data: [DONE]\n\n")
        assert [choice["index"] for choice in json.load(batch.getresponse())["choices"]] == list(range(6))


def test_the_token_is_the_api_key_and_a_failure_ends_a_stream_with_an_error(bundle):
    with connected(bundle, token="s3cret") as (server, app, client), client_of(server, "wrong") as stranger:
        for ask in (stranger.models.list, lambda: chat(stranger)):
            with pytest.raises(openai.AuthenticationError, match="needs the header"):
                ask()
        app.service.engine.scheduler.schedule = None
        with pytest.raises(openai.APIError, match="engine died"):
            list(chat(client, stream=True))
