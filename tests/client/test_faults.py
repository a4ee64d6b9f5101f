"""Every failure between a client and a server has the right kind, and `analyze_many` acts on it."""

import contextlib
import http.server
import json
import socket
import threading

import httpx2
import pytest

import lensport
from lensport.client import batches
from lensport.client.remote import Remote
from tests.support.commands import wait_until
from tests.support.hosting import hosting, open_stream

BODY = b'{"prompt": "ab", "max_new_tokens": 1, "sites": ["block.000.post"], "top_k": 1}'
PAGE = b"<html><title>Bad Gateway</title></html>"


class Scripted(http.server.BaseHTTPRequestHandler):
    """Gives its server's next answer, and closes the connection to end it, as a simple proxy does."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        status, body = self.server.answers.pop(0)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def answering():
    """`answering(*answers)` gives a client of a server that will send these statuses and bodies."""
    with http.server.HTTPServer(("127.0.0.1", 0), Scripted) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        with contextlib.closing(Remote(f"http://127.0.0.1:{proxy.server_port}", None)) as remote:

            def script(*answers):
                proxy.answers = list(answers)
                return remote

            yield script
        proxy.shutdown()


def fault_of(call):
    with pytest.raises(lensport.LensportError) as raised:
        call()
    return raised.value.fault


def line(code, **more):
    return json.dumps({"kind": "error", "code": code, "message": "No."} | more).encode()


@pytest.mark.parametrize(
    ("status", "body", "fault"),
    [
        *((status, PAGE, "transient") for status in (408, 429, 500, 502, 503, 504, 524)),
        (502, b"", "transient"),
        (502, b'{"code": "NO_UPSTREAM", "message": "No."}', "transient"),
        (504, line("invalid_request"), "transient"),
        (503, line("model_unavailable"), "transient"),
        (200, line("model_unavailable"), "transient"),
        (503, line("model_unavailable", fault="fatal"), "fatal"),
        (503, line("fingerprint_mismatch"), "fatal"),
        (400, line("invalid_request"), "request"),
        (500, line("internal_error", fault="request"), "request"),
        (413, PAGE, "request"),
        *((status, PAGE, "fatal") for status in (200, 400, 401, 404, 501)),
    ],
)
def test_an_answer_has_its_kind(status, body, fault, answering):
    assert fault_of(lambda: list(answering((status, body)).messages(BODY))) == fault


@pytest.mark.parametrize("route", ["analyze", "activations", "tokenize"])
def test_an_answer_that_is_cut_anywhere_is_worth_retrying(route, server, answering):
    whole = httpx2.post(f"{server.url}/v1/lens/{route}", content=BODY, trust_env=False).content

    def read(body):
        remote = answering((200, body))
        return list(remote.messages(BODY)) if route == "analyze" else getattr(remote, route)(BODY)

    assert read(whole)
    cuts = [*range(0, len(whole) - 2, len(whole) // 20), len(whole) - 2]
    assert {fault_of(lambda cut=cut: read(whole[:cut])) for cut in cuts} == {"transient"}
    if route == "analyze":
        first = whole.splitlines(keepends=True)[0]
        assert {fault_of(lambda rest=rest: read(first + rest)) for rest in (b"", PAGE)} == {"transient"}


def test_a_refused_connection_is_worth_retrying_and_a_bad_address_is_not():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert fault_of(lambda: lensport.open(f"http://127.0.0.1:{unused.getsockname()[1]}")) == "transient"
    assert fault_of(lambda: lensport.open("http://127.0.0.1:port")) == "fatal"


def test_many_inputs_get_past_a_gateway_and_a_cut_stream(server, answering):
    whole = server.post(BODY).content
    lens = lensport.Lens(answering((502, PAGE), (200, whole[:-30]), (200, whole)))
    (grid,) = lens.analyze_many(["ab"])
    assert grid.completion == json.loads(whole.splitlines()[-1])["completion"]


def test_a_long_wait_for_a_server_is_announced(server, answering, monkeypatch):
    monkeypatch.setattr(batches, "_BRIEF_PAUSES", (0,))
    monkeypatch.setattr(batches, "_LONG_PAUSES", (0, 0))
    lens = lensport.Lens(answering(*[(503, line("model_unavailable"))] * 2, (200, server.post(BODY).content)))
    with pytest.warns(RuntimeWarning, match="trying again"):
        assert len(list(lens.analyze_many(["ab"]))) == 1


@pytest.mark.parametrize("errors_as_200", [False, True])
def test_a_full_server_is_waited_for_and_a_dead_engine_is_not(errors_as_200, bundle):
    options = {"max_running": 1, "max_waiting": 0, "errors_as_200": errors_as_200}
    with hosting(bundle, **options) as (server, app, gate), lensport.open(server.url) as lens:
        take, tries = app.admission.take, []

        def counted(*held):
            tries.append(1)
            if len(tries) == 3:
                gate.open()
            take(*held)

        app.admission.take = counted
        with open_stream(server, prompt="a", max_new_tokens=1):
            assert len(list(lens.analyze_many(["a"], max_new_tokens=1))) == 1
        assert len(tries) >= 3
        wait_until(lambda: not app.admission.taken)
        app.service.engine.scheduler.schedule = None
        for _ in range(2):
            with pytest.raises(lensport.LensportError, match="engine died") as raised:
                list(lens.analyze_many(["a"]))
            assert raised.value.fault == "fatal"
