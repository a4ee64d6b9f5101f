"""`lensport check` passes our server, and names the fault in one that is broken on purpose."""

import json
import time

import pytest

import lensport
from tests.support.commands import attempt
from tests.support.hosting import hosting_wsgi


def on_tokens(change):
    def rewrite(messages):
        for message in messages:
            if message["kind"] == "token":
                change(message)
            yield message

    return rewrite


def strip_text(token):
    token["text"] = token["text"].strip()


def shift_pins(token):
    for result in token["results"]:
        for pin in result.get("pinned", []):
            pin["rank"] += 1


def shift_generated_logits(token):
    for entry in token["results"][0]["top"] * token["generated"]:
        entry["logit"] += 5


def held_back(messages):
    """As a slow model behind a buffering proxy."""
    whole = list(messages)
    time.sleep(0.5 * (len(whole) > 1))
    return whole


FAULTS = {
    "schemas": on_tokens(lambda token: token.pop("generated")),
    "order": lambda messages: (message for message in messages if message["kind"] != "done"),
    "positions": on_tokens(lambda token: token.update(position=token["position"] + 1)),
    "results": on_tokens(lambda token: token["results"].reverse()),
    "ranks": on_tokens(shift_pins),
    "bytes": on_tokens(strip_text),
    "replay": on_tokens(shift_generated_logits),
    "errors": lambda messages: (message | {"code": "internal_error"} for message in messages),
    "incremental": held_back,
}


@pytest.fixture(scope="module")
def app(bundle):
    application = lensport.create_app(bundle)
    yield application
    application.close()


def verdicts(url):
    outcome = attempt("check", url)
    return outcome.status, dict(reversed(line.split()[:2]) for line in outcome.out.splitlines())


def test_our_server_passes(server):
    status, found = verdicts(server.url)
    assert (status, set(found.values())) == (0, {"PASS"})
    assert set(found) > set(FAULTS)


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_found(fault, app):
    def broken(environ, start_response):
        def start(status, headers):
            return start_response(status, [header for header in headers if header[0].lower() != "content-length"])

        body = app(environ, start)
        if environ["REQUEST_METHOD"] != "POST":
            return body
        rewritten = FAULTS[fault](map(json.loads, body))
        lines = (json.dumps(message).encode() + b"\n" for message in rewritten)
        return [b"".join(lines)] if isinstance(rewritten, list) else lines

    with hosting_wsgi(broken) as server:
        status, found = verdicts(server.url)
    assert (status, found["health"], found[fault]) == (1, "PASS", "FAIL")
