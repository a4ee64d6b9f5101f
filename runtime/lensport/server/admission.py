"""A bound on the streams that are open. Each holds a server thread, so the bound keeps threads free for the rest."""

import threading
from dataclasses import dataclass
from typing import Self

from lensport.errors import Unavailable


class Admission:
    def __init__(self, running: int, waiting: int) -> None:
        self._capacity = running + waiting
        self._full = f"the server is full ({running} running, max_running; {waiting} waiting, max_waiting); retry soon"
        self._changed = threading.Condition()
        self.taken = 0
        self.closed = False

    def take(self, held: int = 0) -> None:
        """One more place, for a request that has `held` already. A request that is alone always fits."""
        with self._changed:
            if self.closed:
                raise Unavailable("the server is shutting down")
            if self.taken >= self._capacity and self.taken > held:
                raise Unavailable(self._full)
            self.taken += 1

    def places(self) -> "Places":
        self.take()
        return Places(self)

    def release(self, places: int) -> None:
        with self._changed:
            self.taken -= places
            self._changed.notify_all()

    def drain(self, timeout: float) -> None:
        """Admit no more, and wait for the open streams to end."""
        with self._changed:
            self.closed = True
            self._changed.wait_for(lambda: not self.taken, timeout)


@dataclass(slots=True)
class Places:
    """Those that one request holds, until the end of a `with` block."""

    admission: Admission
    count: int = 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.admission.release(self.count)

    def grow_to(self, count: int) -> None:
        while self.count < count:
            self.admission.take(self.count)
            self.count += 1
