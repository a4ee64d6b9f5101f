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


def strip_bytes(token):
    token["bytes_base64"] = "!"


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
    "bytes": on_tokens(strip_bytes),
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


def verdicts_through(rewrite, app):
    def rewriting(environ, start_response):
        def start(status, headers):
            return start_response(status, [header for header in headers if header[0].lower() != "content-length"])

        body = app(environ, start)
        if environ["REQUEST_METHOD"] != "POST":
            return body
        rewritten = rewrite(json.loads(line) for part in body for line in part.splitlines())
        lines = (json.dumps(message).encode() + b"\n" for message in rewritten)
        return [b"".join(lines)] if isinstance(rewritten, list) else lines

    with hosting_wsgi(rewriting) as server:
        return verdicts(server.url)


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_found(fault, app):
    status, found = verdicts_through(FAULTS[fault], app)
    assert (status, found["health"], found[fault]) == (1, "PASS", "FAIL")


def test_a_server_may_spell_tokens_as_its_vocabulary_does(app):
    def respell(messages):
        return (json.loads(json.dumps(message).replace('"text": " ', '"text": "Ġ')) for message in messages)

    assert verdicts_through(respell, app)[0] == 0
