"""Access, settings, logs, metrics and shutdown."""

import http.client
import json
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import falcon.testing
import httpx2
import pytest

import lensport
from lensport.backend.host import usable_cores
from lensport.server import bodies
from tests.support.commands import refusal, serving, wait_until
from tests.support.hosting import FLOOD, hosting, open_stream
from tests.support.protocol import valid_messages

ANALYZE, BODY = "/v1/lens/analyze", '{"prompt": "a", "max_new_tokens": 1}'


@pytest.fixture
def client_with(bundle):
    apps = []

    def make(**options):
        apps.append(lensport.create_app(bundle, **options))
        return falcon.testing.TestClient(apps[-1])

    yield make
    for app in apps:
        app.close()


@pytest.mark.parametrize("source", ["variable", "file"])
def test_a_token_guards_all_but_the_description(source, client_with, tmp_path, monkeypatch):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfs3cret\r\n")
    monkeypatch.setenv(
        *(("LENSPORT_TOKEN", "s3cret") if source == "variable" else ("LENSPORT_TOKEN_FILE", f"{tmp_path}/token"))
    )
    client = client_with()
    for header in ("", "Bearer", "Bearer s3cre", "Bearer s3cret2", "Basic s3cret", "Bearer é"):
        response = client.post(ANALYZE, body=BODY, headers={"Authorization": header})
        assert (response.status_code, valid_messages(response.content)[0]["code"]) == (401, "unauthorized")
    assert client.post(ANALYZE, body=BODY, headers={"Authorization": "bearer s3cret"}).status_code == 200
    assert (client.get("/metrics").status_code, client.post("/v1/lens/tokenize").status_code) == (401, 401)
    assert client.get("/healthz").status_code == 200
    assert client.get("/v1/lens/manifest").json["execution"]["requires_auth"]


def test_cors_is_only_for_named_origins(client_with):
    def allowed(client, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return client.options(ANALYZE, headers=headers).headers.get("Access-Control-Allow-Origin")

    named = client_with(cors_origin="https://a.example")
    assert [allowed(named, f"https://{host}.example") for host in "ab"] == ["https://a.example", None]
    assert allowed(client_with(), "https://a.example") is None


def test_settings_come_from_variables_unless_given(client_with, monkeypatch):
    for name, value in {
        "MAX_TOP_K": "3",
        "MAX_PINS": "1",
        "ERRORS_AS_200": "yes",
        "PUBLIC_URL": "https://a.example/l/",
    }.items():
        monkeypatch.setenv(f"LENSPORT_{name}", value)
    client = client_with(max_pins=2, max_context=50)
    manifest = client.get("/v1/lens/manifest").json
    limits = manifest["lensport"]["serving"]["limits"]
    assert (limits["max_top_k"], limits["max_pins"], limits["max_context"]) == (3, 2, 50)
    assert manifest["execution"]["public_runtime_url"] == "https://a.example/l"
    response = client.post(ANALYZE, body=BODY)
    assert response.status_code == 200
    assert "limit of 3 (max_top_k)" in valid_messages(response.content)[0]["message"]


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("LENSPORT_TOKEN", "", "not empty"),
        ("LENSPORT_MAX_RUNNING", "many", "LENSPORT_MAX_RUNNING"),
        ("LENSPORT_MAX_RUNNING", "0", "max_running"),
        ("LENSPORT_CORS_ORIGIN", "*", "must name an origin"),
        ("LENSPORT_PROVIDER", "cuda", "CUDA provider is not available"),
    ],
)
def test_bad_settings_stop_serve_with_one_line(variable, value, cause, bundle, monkeypatch):
    monkeypatch.setenv(variable, value)
    assert cause in refusal("serve", bundle, "--port", 0)


def test_a_port_in_use_is_named(server, bundle):
    assert f"port {server.address[1]}" in refusal("serve", bundle, "--port", server.address[1])


def test_start_up_names_the_provider_and_the_log_has_a_line_a_request_but_no_prompt(server):
    assert "Provider CPUExecutionProvider" in server.log
    wait_until(lambda: server.metric("lensport_admitted") == 0)
    before, positions = server.log.count(ANALYZE), server.metric("lensport_positions_total")
    done = server.analyze(prompt="my secret plan", max_new_tokens=2)[-1]
    server.analyze(prompt="my secret plan", sites=["my secret site"])
    server.get("/%0Aforged%1B")
    wait_until(lambda: server.log.count(ANALYZE) == before + 2)
    entries = [json.loads(line[line.index("{") :]) for line in server.log.splitlines() if ANALYZE in line][-2:]
    assert sorted((entry["status"], entry["outcome"]) for entry in entries) == [
        (200, "done"),
        (400, "unsupported_site"),
    ]
    assert not any(text in server.log for text in ("secret", "\nforged", "\x1b"))
    assert server.metric("lensport_positions_total") == positions + done["sequence_length"]


@pytest.mark.parametrize(("grace", "ending"), [(60, "done"), (0.2, "error")])
def test_sigterm_stops_admission_then_lets_streams_finish_or_ends_them(grace, ending, bundle):
    with serving(bundle, "--drain-timeout", grace) as server, open_stream(server, **FLOOD) as stream:
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.get("/healthz").status_code == 503)
        assert server.post(BODY).status_code == 503
        if ending == "error":
            wait_until(lambda: "ending them" in server.log)
        assert json.loads(stream.read().splitlines()[-1])["kind"] == ending
        assert server.process.wait(30) == 0


def test_sigterm_waits_for_a_finished_answer_that_is_still_being_sent(bundle):
    request = {"input_token_ids": [70] * 250}
    with serving(bundle) as server, closing(http.client.HTTPConnection(*server.address)) as connection:
        connection.sock = socket.socket()
        # With small buffers at both ends, most of the answer has to wait in the server.
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
        connection.sock.connect(server.address)
        connection.request("POST", "/v1/lens/activations", json.dumps(request))
        response = connection.getresponse()
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(3)
        assert len(response.read()) > 2 * 250 * 3 * 32 * 4
        assert server.process.wait(20) == 0


def test_idle_connections_make_way(bundle):
    with serving(bundle, "--max-connections", 4) as server, ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection(server.address, 30)) for _ in range(100)]
        assert server.get("/healthz").status_code == 200
        assert idle[0].recv(1) == b""
        assert "max_connections" in server.log


def test_only_a_few_large_bodies_wait_to_be_tokenized(bundle, monkeypatch):
    body, held = json.dumps({"text": "a" + " " * 2**14}), threading.Event()
    monkeypatch.setattr(bodies, "parse_body", lambda *_: held.wait(60) and {"text": "a"})
    with hosting(bundle) as (server, _, _), ThreadPoolExecutor(9) as pool:
        post = lambda: httpx2.post(f"{server.url}/v1/lens/tokenize", content=body, trust_env=False, timeout=60)  # noqa: E731
        calls = [pool.submit(post) for _ in range(9)]
        wait_until(lambda: sum(call.done() for call in calls) == 5)
        assert server.get("/healthz").status_code == 200
        held.set()
        assert sorted(call.result().status_code for call in calls) == [200] * 4 + [503] * 5


def test_a_forked_app_fails_at_once_by_name(bundle):
    script = """
import os, sys, falcon.testing, lensport
client = falcon.testing.TestClient(lensport.create_app(sys.argv[1]))
if not os.fork():
    for answer in (client.get("/healthz"), client.post("/v1/lens/analyze", body='{"prompt": "a"}')):
        print(answer.status_code, "fork" in answer.text, flush=True)
    os._exit(0)
os.wait()
"""
    assert subprocess.check_output([sys.executable, "-c", script, bundle], text=True, timeout=120) == "503 True\n" * 2


def test_sigterm_during_start_up_has_a_handler(bundle):
    """A container's first process gets no signal that it has no handler for."""
    script = "import signal, lensport.cli as c, sys; sys.modules['lensport.cli.serve'].App = "
    script += "lambda *_: signal.raise_signal(15); c.main()"
    assert subprocess.run([sys.executable, "-c", script, "serve", bundle, "--port", "0"]).returncode == 128 + 15


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
    ],
)
def test_threads_follow_the_containers_quota(files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    (tmp_path / "fs/cgroup/cpu").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / "fs/cgroup" / name).write_text(text + "\n")
    monkeypatch.setattr("lensport.backend.host._SYSFS", tmp_path)
    assert usable_cores() == expected
