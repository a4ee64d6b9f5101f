"""A full server, and clients that wait, leave or stall. The gate, not a clock, decides what happens when."""

import http.client
import json
import socket
import threading
import time
from contextlib import closing

import numpy as np
import pytest

from lensport.service import decomposition
from tests.support.bundles import jobs_of
from tests.support.commands import wait_until
from tests.support.hosting import FLOOD, hosting, open_stream
from tests.support.protocol import valid_messages

SHORT = {"prompt": "a", "max_new_tokens": 2}
SWAP = {"kind": "swap", "sites": ["block.000.post"], "token_id": 5, "with_token_id": 6}


def last_of(stream):
    with stream:
        return valid_messages(stream.read())[-1]


def test_a_full_server_refuses_at_once_and_still_describes_itself(bundle):
    with hosting(bundle, max_running=2, max_waiting=3) as (server, app, gate):
        streams = [open_stream(server, **SHORT) for _ in range(5)]
        refused = open_stream(server, **SHORT)
        assert (refused.status, refused.getheader("Retry-After")) == (503, "1")
        assert last_of(refused)["code"] == "model_unavailable"
        assert [server.get(path).status_code for path in ("/healthz", "/v1/lens/manifest")] == [200, 200]
        gate.open()
        assert [last_of(stream)["kind"] for stream in streams] == ["done"] * 5
        assert max(gate.batches) == 2
        wait_until(lambda: app.admission.taken == 0)


def test_a_swap_counts_twice(bundle):
    with (
        hosting(bundle, max_running=2, max_waiting=0) as (server, _, _),
        open_stream(server, **SHORT, interventions=[SWAP]),
        open_stream(server, **SHORT) as refused,
    ):
        assert refused.status == 503


def test_meta_and_prompt_leave_before_any_model_work_and_heartbeats_follow(bundle):
    with hosting(bundle, heartbeat=0.02) as (server, _, gate), open_stream(server, **SHORT) as stream:
        start = [stream.readline() for _ in range(4)]
        assert [line[:15] for line in start] == [b'{"kind":"meta",', b'{"kind":"prompt', b"\n", b"\n"]
        gate.allow_one()
        first = next(line for line in stream if line.strip())
        assert first.startswith(b'{"kind":"token","position":0')


def test_a_disconnect_frees_the_slot_by_the_next_step(bundle):
    with hosting(bundle, max_running=1) as (server, app, gate):
        with open_stream(server, prompt="a", max_new_tokens=200):
            wait_until(lambda: gate.batches)
            job = jobs_of(app)[0]
        wait_until(lambda: job.reader_left)
        gate.open()
        wait_until(lambda: app.admission.taken == app.service.engine.running == 0)
        assert len(gate.batches) == 1
        assert server.analyze(**SHORT)[-1]["kind"] == "done"


def test_an_abandoned_decomposition_stops_whether_it_runs_or_waits(bundle, monkeypatch):
    solve, rounds, go_on = decomposition._non_negative_least_squares, [], threading.Event()

    def held(*args):
        rounds.append(1)
        assert go_on.wait(60)
        return solve(*args)

    def ask():
        connection = http.client.HTTPConnection(*server.address)
        connection.request("POST", "/v1/lens/decompose", '{"prompt": "12", "site": "block.000.post", "k": 9}')
        return closing(connection)

    monkeypatch.setattr(decomposition, "_non_negative_least_squares", held)
    with hosting(bundle) as (server, app, gate):
        gate.open()
        with ask():
            wait_until(lambda: rounds)
            with ask():
                wait_until(lambda: app.service.engine.positions == 4 and not jobs_of(app))
            wait_until(lambda: app.admission.taken == 1)
        # The server has seen that client leave by the time that it answers a later one.
        server.get("/healthz")
        go_on.set()
        left = 'lensport_requests_total{outcome="disconnected",route="/v1/lens/decompose",status="503"} 2'
        wait_until(lambda: left in server.get("/metrics").text)
        assert (len(rounds), app.admission.taken) == (1, 0)


def test_a_stalled_reader_pauses_only_its_own_job(bundle):
    with hosting(bundle) as (server, app, gate), open_stream(server, **FLOOD) as stalled:
        gate.open()
        job = wait_until(lambda: [job for job in jobs_of(app) if job.full])[0]
        assert server.analyze(**SHORT)[-1]["kind"] == "done"
        assert job.positions < 250
        assert stalled.read().splitlines()[-1].startswith(b'{"kind":"done","sequence_length":250')


def test_a_stalled_reader_gives_its_slot_to_another_and_still_gets_every_line(bundle):
    with hosting(bundle, max_running=1) as (server, app, gate), open_stream(server, **FLOOD) as stalled:
        gate.open()
        job = wait_until(lambda: [job for job in jobs_of(app) if job.full])[0]
        assert server.analyze(input_token_ids=[9] * 200, max_new_tokens=0, sites=[])[-1]["kind"] == "done"
        assert job.positions < 250
        ours, theirs = (
            [json.loads(line) for line in body.splitlines()[2:-1]]
            for body in (stalled.read(), server.post(json.dumps(FLOOD)).content)
        )
    assert [line["position"] for line in ours] == list(range(250))
    last_logits = ([line["results"][-1]["pinned"][0]["logit"] for line in lines] for lines in (ours, theirs))
    np.testing.assert_allclose(*last_logits, atol=1e-4)


def test_a_slow_reader_of_long_lines_is_not_dropped(bundle):
    with hosting(bundle, stall_timeout=1) as (server, app, gate), open_stream(server, **FLOOD) as slow:
        gate.open()
        job = wait_until(lambda: [job for job in jobs_of(app) if job.full])[0]
        for _ in range(40):
            assert slow.read(2**16)
            time.sleep(0.04)
        assert not job.ended


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="only Linux can free the blocked thread")
def test_a_stalled_reader_is_dropped(bundle, caplog):
    with hosting(bundle, stall_timeout=0.3) as (server, app, gate), open_stream(server, **FLOOD):
        gate.open()
        wait_until(lambda: app.admission.taken == app.service.engine.running == 0)
        assert server.metric("lensport_positions_total") < 250
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_health_fails_and_streams_end_when_the_engine_dies(bundle):
    with hosting(bundle) as (server, app, _):
        app.service.engine.scheduler.schedule = None
        assert "engine died" in server.analyze(**SHORT)[-1]["message"]
        assert server.get("/healthz").status_code == 503
        assert server.post('{"prompt": "a"}').status_code == 503
