"""Servers inside the test's process, where a test can hold the engine still or break the answers."""

import contextlib
import http.client
import json
import threading

import waitress

import lensport
from lensport.server import listen
from tests.support.commands import Server

# Far more than the sockets' and the server's buffers hold.
FLOOD = {"input_token_ids": [70] * 250, "max_new_tokens": 0, "top_k": 256, "pinned_token_ids": [5] * 48}


class Gate:
    """Holds the model until it is opened, and records each step's batch size."""

    def __init__(self, engine):
        self.batches, self._permits, self._open = [], threading.Semaphore(0), False
        step = engine.runner.step

        def gated(chunks):
            self.batches.append(sum(len(chunk.sequence.slots) for chunk in chunks))
            assert self._open or self._permits.acquire(timeout=60)
            return step(chunks)

        engine.runner.step = gated

    def allow_one(self):
        self._permits.release()

    def open(self):
        self._open = True
        self._permits.release()


@contextlib.contextmanager
def _running(server):
    stop = threading.Event()

    def run():
        while not stop.is_set():
            server.asyncore.loop(timeout=1, use_poll=server.adj.asyncore_use_poll, map=server._map, count=1)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        yield Server(f"http://127.0.0.1:{server.effective_port}")
    finally:
        server.task_dispatcher.shutdown()
        stop.set()
        server.pull_trigger()
        thread.join(10)
        # Last, since the workers and the line above write to a pipe that this closes.
        server.asyncore.close_all(server._map)


@contextlib.contextmanager
def hosting(bundle, **options):
    """The server of `lensport serve`, with its app and a closed gate."""
    app = lensport.create_app(bundle, **options)
    gate = Gate(app.service.engine)
    with _running(listen.create_server(app, listen.bind("127.0.0.1", 0))) as server:
        try:
            yield server, app, gate
        finally:
            gate.open()
            app.close()


def hosting_wsgi(application, **options):
    return _running(waitress.create_server(application, host="127.0.0.1", port=0, **options))


def open_stream(server, **request):
    """A response whose lines are read, or not, as the test chooses. Closing it disconnects."""
    connection = http.client.HTTPConnection(*server.address, timeout=60)
    connection.request("POST", "/v1/lens/analyze", json.dumps(request), {"Connection": "close"})
    return connection.getresponse()
