"""A scan by URL, through a proxy that fails as real ones do. Only a record's own fault may skip it."""

import http.server
import json
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx2
import pytest

from lensport.datasets import reading
from tests.datasets.test_scan import SEARCH, assert_rows, rows_in
from tests.support import commands
from tests.support.commands import lensport, refusal

RECORDS = 40
OTHER_BUNDLE = Path(__file__).parents[1] / "fixtures/bundle-format-2-hybrid"
BAD_GATEWAY = (502, b"<html>502 Bad Gateway</html>")


@contextmanager
def proxy(answer):
    """`answer(path, body)` gives a status and bytes, and perhaps a longer length to announce."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            status, content, *length = answer(self.path, self.rfile.read(int(self.headers.get("Content-Length", 0))))
            self.send_response(status)
            self.send_header("Content-Length", str(length[0] if length else len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 64

        def handle_error(self, *_):
            """A scan that has stopped leaves its last answers unread."""

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def forward(server, path, body):
    try:
        response = server.post_to(path, **json.loads(body)) if body else server.get(path)
    except httpx2.HTTPError:
        return BAD_GATEWAY
    return response.status_code, response.content


def record_in(body):
    """Record n has 10 + n tokens."""
    request = json.loads(body or "{}")
    return len(request.get("input_token_ids") or request.get("prompt") or "") - 10


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "records.jsonl"
    path.write_text("".join(json.dumps({"text": "~" * (10 + n)}) + "\n" for n in range(RECORDS)))
    return path


@pytest.fixture(scope="module")
def undisturbed(server, data):
    lensport("scan", server.url, data, "--out", data.with_name("undisturbed"), *SEARCH)
    return rows_in(data.with_name("undisturbed"))


def test_bad_gateways_cut_streams_and_a_restart_change_no_row(bundle, data, undisturbed, tmp_path):
    full = json.dumps({"kind": "error", "code": "internal_error", "message": "no memory", "fault": "transient"})
    faults = {
        3: lambda whole: BAD_GATEWAY,
        5: lambda whole: (504, b"Gateway Timeout"),
        7: lambda whole: (200, whole[: len(whole) // 2], len(whole)),
        9: lambda whole: (200, whole[: len(whole) // 2]),
        11: lambda whole: (200, b"".join(whole.splitlines(keepends=True)[:-1])),
        13: lambda whole: (200, b"".join(whole.splitlines(keepends=True)[:3]) + full.encode() + b"\n"),
    }
    with ExitStack() as stack:
        servers = [stack.enter_context(commands.serving(bundle))]

        def restart(whole):
            servers[0].process.kill()
            servers.append(stack.enter_context(commands.serving(bundle)))
            return BAD_GATEWAY

        def answer(path, body):
            status, whole = forward(servers[-1], path, body)
            fault = faults.pop(record_in(body), None) if path.endswith("analyze") and status == 200 else None
            return fault(whole) if fault else (status, whole)

        faults[25] = restart
        with proxy(answer) as url:
            lensport("scan", url, data, "--out", tmp_path, *SEARCH)
    assert not faults and len(servers) == 2
    assert_rows(rows_in(tmp_path), undisturbed)


def test_a_lasting_outage_stops_the_scan_and_a_second_run_finishes_it(server, data, undisturbed, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "RETRY_PAUSES", (0, 0))
    with proxy(lambda path, body: BAD_GATEWAY if record_in(body) >= 30 else forward(server, path, body)) as url:
        assert "502" in refusal("scan", url, data, "--out", tmp_path, *SEARCH)
    assert not any(row["skipped"] for row in rows_in(tmp_path)[1])
    assert "Resuming" in lensport("scan", server.url, data, "--out", tmp_path, *SEARCH).err
    assert_rows(rows_in(tmp_path), undisturbed)


@pytest.fixture(scope="module")
def other_server():
    with commands.serving(OTHER_BUNDLE, "--max-context", 44) as running:
        yield running


@pytest.mark.parametrize(
    ("route", "first"), [("analyze", 20), ("tokenize", 20), ("", 36)], ids=["reads", "tokenizes", "refuses"]
)
def test_no_answer_of_another_bundle_is_saved(route, first, server, other_server, data, undisturbed, tmp_path):
    changed = threading.Event()

    def answer(path, body):
        if record_in(body) >= first and path.endswith(route):
            changed.set()
            # The earlier records are given time to finish, so that there are rows to look at.
            time.sleep(0.3)
            return forward(other_server, path, body)
        return forward(other_server if changed.is_set() and not body else server, path, body)

    with proxy(answer) as url:
        assert "bundle changed" in refusal("scan", url, data, "--out", tmp_path, *SEARCH)
    assert all(row["record"] < first for row in rows_in(tmp_path)[1])
    lensport("scan", server.url, data, "--out", tmp_path, *SEARCH)
    assert_rows(rows_in(tmp_path), undisturbed)


def test_a_scan_that_skips_everything_fails_and_can_be_run_again(other_server, tmp_path):
    data = tmp_path / "long.jsonl"
    data.write_text(json.dumps({"messages": [{"role": "assistant", "content": "~" * 60}]}))
    scan = (data, "--out", tmp_path / "out", "--concept", "q")
    assert "its roles are ['assistant']" in refusal("scan", other_server.url, *scan, "--roles", "asistant")
    assert "all 1 records" in (line := refusal("scan", other_server.url, *scan)) and "max_context" in line
    assert "1 records read, 0 skipped" in lensport("scan", OTHER_BUNDLE, *scan).out
