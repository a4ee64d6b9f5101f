"""`POST /v1/lens/attribute`: its refusals, its clients, and how it shares the server."""

import asyncio
import http.client
import json
import threading

import pytest

import lensport
from lensport.backend.attribution import AttributionDecoder
from lensport.errors import StepFailed
from tests.support import tiny
from tests.support.commands import wait_until
from tests.support.hosting import hosting

ROUTE = "/v1/lens/attribute"
REQUEST = {"prompt": "Why is it so?", "site": "block.001.post", "token_id": 77}


def test_all_clients_get_the_same_answer(server, lens):
    fields = {"chat": [{"role": "user", "content": "Why é?"}], "site": 1, "token_id": " a", "top_heads": 2}

    async def ask():
        async with lensport.open_async(server.url) as remote:
            return await remote.attribute(**fields)

    found = lens.attribute(**fields)
    assert asyncio.run(ask()) == found
    assert found.tokens == lens.tokenize(chat=fields["chat"])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"site": "block.009.post"}, "no site"),
        ({"token_id": 10**6}, "real tokens"),
        ({"token_id": None}, "token_id"),
        ({"position": 40}, "position 40 is outside"),
        ({"position": -40}, "position -40 is outside"),
        ({"mode": "both"}, "mode"),
        ({"lens": "other"}, "no lens"),
        ({"prompt": ""}, "no tokens"),
        ({"prompt": "é" * tiny.CONTEXT}, "max_context"),
        ({"top_k": 257}, "max_top_k"),
        ({"top_heads": 65}, "max_head_readings"),
        ({"read_heads": [{"block": 2, "head": 0}]}, "comes after block.001.post"),
        ({"read_heads": [{"block": 1, "head": 4}]}, "no head 4 in block 1, which has 4"),
        ({"interventions": [{"kind": "ablate", "sites": ["block.000.post"], "token_id": 5}]}, "no interventions"),
    ],
)
def test_a_bad_request_is_refused_with_its_reason(change, reason, server):
    response = server.post_to(ROUTE, **REQUEST | change)
    assert response.status_code == 400
    assert reason in response.json()["message"]


def test_unknown_fields_are_named(server):
    assert server.post_to(ROUTE, **REQUEST, positon=2).json()["ignored"] == ["positon"]


def test_it_loads_late_lets_others_pass_and_stops_when_its_client_leaves(bundle, monkeypatch):
    decoders, outcomes, started = [], [], threading.Event()
    load, run = AttributionDecoder.__init__, AttributionDecoder.run

    def counted_load(self, *arguments):
        decoders.append(self)
        load(self, *arguments)

    def run_until_stopped(self, *arguments):
        """As long as a large model's run. Only the real graph's own failure ends it in time."""
        started.set()
        try:
            wait_until(lambda: not run(self, *arguments))
        except StepFailed as error:
            outcomes.append(str(error))

    monkeypatch.setattr(AttributionDecoder, "__init__", counted_load)
    with hosting(bundle, max_running=1, max_waiting=1) as (server, app, gate):
        gate.open()
        assert server.analyze(prompt="a", max_new_tokens=1)[-1]["kind"] == "done"
        assert decoders == []
        with monkeypatch.context() as patch:
            patch.setattr(AttributionDecoder, "run", run_until_stopped)
            clients = [http.client.HTTPConnection(*server.address) for _ in range(2)]
            clients[0].request("POST", ROUTE, json.dumps(REQUEST))
            assert started.wait(60)
            assert server.analyze(prompt="a", max_new_tokens=1)[-1]["kind"] == "done"
            wait_until(lambda: app.admission.taken == 1)
            clients[1].request("POST", ROUTE, json.dumps(REQUEST))
            wait_until(lambda: app.admission.taken == 2)
            assert server.post_to(ROUTE, **REQUEST).status_code == 503
            for left, client in ((1, clients[1]), (0, clients[0])):
                client.close()
                wait_until(lambda left=left: app.admission.taken == left)
            wait_until(lambda: outcomes)
        assert server.post_to(ROUTE, **REQUEST).status_code == 200
    # The request that left as it waited never ran.
    assert ["terminate" in outcome for outcome in outcomes] == [True]
    assert len(decoders) == 1
