"""Admission control: a limit on the requests that are running or waiting.

Each such request holds a server thread, so the limit keeps threads free for health checks and other quick routes.
"""

import threading
from dataclasses import dataclass
from typing import Self

from lensport.errors import Unavailable


class Admission:
    """Hands out one permit for each cache slot that a request will use. `taken` counts the permits that are out."""

    def __init__(self, running: int, waiting: int) -> None:
        self._running = running
        self._capacity = running + waiting
        self._full = f"the server is full ({running} running, max_running; {waiting} waiting, max_waiting); retry soon"
        self._changed = threading.Condition()
        self.taken = 0
        self.closed = False

    def take(self, held: int = 0) -> None:
        """Take one more permit for a request that already has `held`. A request that is alone always fits."""
        with self._changed:
            if self.closed:
                raise Unavailable("the server is shutting down")
            if self.taken >= self._capacity and self.taken > held:
                raise Unavailable(self._full)
            self.taken += 1

    def take_if_idle(self) -> bool:
        """Take one more permit only if the engine has a slot that no request is using or waiting for."""
        with self._changed:
            is_idle = self.taken < self._running
            self.taken += is_idle
            return is_idle

    def acquire(self) -> "Permits":
        """Admit a request with one permit, or raise `Unavailable` if the server is full."""
        self.take()
        return Permits(self)

    def release(self, permits: int) -> None:
        with self._changed:
            self.taken -= permits
            self._changed.notify_all()

    def drain(self, timeout: float) -> None:
        """Admit no more, and wait for the open streams to end."""
        with self._changed:
            self.closed = True
            self._changed.wait_for(lambda: not self.taken, timeout)


@dataclass(slots=True)
class Permits:
    """The permits that one request holds. Leaving its `with` block gives them back."""

    admission: Admission
    count: int = 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.admission.release(self.count)

    def grow_if_idle(self, count: int) -> bool:
        """Try to hold `count` permits, for work that can also run one piece at a time. It never fills the server."""
        while self.count < count and self.admission.take_if_idle():
            self.count += 1
        return self.count >= count

    def grow_to(self, count: int) -> None:
        while self.count < count:
            self.admission.take(self.count)
            self.count += 1
