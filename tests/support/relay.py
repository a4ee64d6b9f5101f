"""A port in front of a server. To a browser, closing it is the server's death, and opening it again is its restart."""

import contextlib
import socket
import threading


class Relay:
    def __init__(self, server):
        self._target, self._port, self._sockets = server.address, 0, []
        self.restart()
        self.url = f"http://127.0.0.1:{self._port}"

    def restart(self):
        listener = socket.create_server(("127.0.0.1", self._port))
        self._port = listener.getsockname()[1]
        self._sockets.append(listener)
        _in_the_background(self._accept, listener)

    def kill(self):
        while self._sockets:
            _close(self._sockets.pop(0))

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.create_connection(self._target)
                self._sockets += [near, far]
                _in_the_background(_pump, near, far)
                _in_the_background(_pump, far, near)


def _in_the_background(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


def _pump(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
    _close(sink)


def _close(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()


@contextlib.contextmanager
def relaying(server):
    relay = Relay(server)
    try:
        yield relay
    finally:
        relay.kill()
