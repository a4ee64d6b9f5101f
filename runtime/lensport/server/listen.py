"""Run the app on waitress, set up for long streams, and stop gracefully on SIGTERM or Ctrl-C."""

import ipaddress
import logging
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import waitress.server
from waitress.channel import HTTPChannel
from waitress.task import ErrorTask

from lensport.errors import BodyTooLarge, InvalidRequest, LensportError, first_line
from lensport.server.app import App, refusal_at
from lensport.server.completions import is_openai_path

# These threads are for the routes that skip admission control, such as health checks.
_SPARE_THREADS = 8
# waitress and the kernel each buffer at most this much for one reader.
_UNSENT_BYTES = 2**18
_SECONDS_TO_FLUSH = 2
_SECONDS_BETWEEN_WARNINGS = 60

log = logging.getLogger("lensport")


def bind(host: str, port: int) -> socket.socket:
    """Bind the socket, but accept nothing yet. Done before the model loads, it reports a port in use at once."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.socket(family)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise LensportError(f"can't listen on {host} port {port}: {first_line(error)}") from error
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def create_server(app: App, listener: socket.socket) -> Any:
    """Set waitress up for long streams, with a thread for each request that may be admitted."""
    settings = app.settings
    threads = settings.max_running + settings.max_waiting + _SPARE_THREADS
    server: Any = waitress.server.create_server(
        app,
        sockets=[listener],
        ident="lensport",
        threads=threads,
        # Past this waitress stops accepting. Idle connections make way long before, so only busy ones could reach it.
        connection_limit=settings.max_connections + 2 * threads,
        recv_bytes=2**16,
        asyncore_use_poll=True,
        channel_timeout=60,
        # A reader that is dropped gets its one log line from the app, and no traceback besides.
        log_socket_errors=False,
        # Without looking ahead, waitress does not notice a client that has gone.
        channel_request_lookahead=1,
        outbuf_high_watermark=_UNSENT_BYTES,
        # The app refuses a body over the limit once it has arrived. Refusing earlier resets the connection
        # of a client that is still sending, so that is kept for bodies far too large.
        max_request_body_size=2 * settings.max_body_bytes + 2**24,
        max_request_header_size=2**15,
    )
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Nothing else frees a thread that is blocked on a reader who has stalled.
        timeout = (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(1000 * settings.stall_timeout))
        server.adj.socket_options = [*server.adj.socket_options, timeout]
    if hasattr(socket, "TCP_NOTSENT_LOWAT"):
        # The kernel would hold megabytes for a slow reader, and its progress through those can't be seen.
        unsent = (socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        server.adj.socket_options = [*server.adj.socket_options, unsent]
    server.channel_class = _channel_class(app)
    server.handle_accept = partial(_accept_several, server, server.handle_accept, threads)
    logging.getLogger("waitress").setLevel(logging.ERROR)
    return server


def _accept_several(server: Any, accept_one: Callable[[], None], most: int) -> None:
    """Accept the connections that are waiting.

    waitress takes only one for each poll of all its connections, so a burst of them would keep the next one waiting.
    """
    for _ in range(most):
        before = len(server.active_channels)
        accept_one()
        if len(server.active_channels) == before:
            return


def exit_at_once(number: int, _frame: object) -> None:
    """End the process. A signal does that by default, except in a container's first process."""
    os._exit(128 + number)


def run_until_signalled(app: App, server: Any, when_ready: Callable[[], None]) -> None:
    """Serve until SIGTERM or Ctrl-C, and then let open answers finish. A second signal ends the process at once."""
    stop = threading.Event()

    def begin_stopping(number: int, _frame: object) -> None:
        stop.set()
        signal.signal(number, exit_at_once)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, begin_stopping)
    # waitress gets a thread of its own, so that it goes on sending while this thread drains the app.
    threading.Thread(target=server.run, name="lensport-io", daemon=True).start()
    when_ready()
    while not stop.wait(0.5):
        pass
    deadline = time.monotonic() + app.settings.drain_timeout
    app.close(app.settings.drain_timeout)
    # An answer that the app has finished may still wait in waitress's buffers for a slow reader.
    deadline = max(deadline, time.monotonic() + _SECONDS_TO_FLUSH)
    while time.monotonic() < deadline and _is_sending(server):
        time.sleep(0.01)


def _is_sending(server: Any) -> bool:
    return any(channel.requests or channel.total_outbufs_len for channel in list(server.active_channels.values()))


def _channel_class(app: App) -> type[HTTPChannel]:
    """Return waitress's class for a connection, changed to send error lines and to close idle connections."""

    class Refusal(ErrorTask):
        """Sends waitress's own refusals as error lines, where it would send plain text."""

        def execute(self) -> None:
            error = cast(Any, self.request).error
            # A request whose first line is malformed has no path.
            path = getattr(self.request, "path", None) or ""
            too_large = error.code == 413
            failure = (
                BodyTooLarge(app.settings.max_body_bytes)
                if too_large
                else InvalidRequest(f"bad HTTP request: {error.reason}")
            )
            content_type, line = refusal_at(path, failure)
            as_200 = too_large and app.settings.errors_as_200 and not is_openai_path(path)
            self.status = "200 OK" if as_200 else f"{error.code} {error.reason}"
            self.response_headers = [("Content-Type", content_type), ("Connection", "close")]
            self.close_on_finish, self.content_length = True, len(line)
            self.write(line)

    class Channel(HTTPChannel):
        error_task_class = Refusal
        warned = -math.inf

        def add_channel(self, map: Any = None) -> None:
            """Add this connection. At the limit, the one that has been idle longest is closed to make way."""
            others = [each for each in cast(Any, self.server).active_channels.values() if not each.will_close]
            idle = [each for each in others if not each.requests and not each.total_outbufs_len]
            if idle and len(others) >= app.settings.max_connections:
                min(idle, key=lambda each: each.last_activity).will_close = True
                if time.monotonic() - Channel.warned > _SECONDS_BETWEEN_WARNINGS:
                    Channel.warned = time.monotonic()
                    log.warning("%d connections are open (max_connections); closing idle ones", len(others))
            super().add_channel(map)

    return Channel
