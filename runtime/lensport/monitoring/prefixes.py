"""Remember what recent sequences scored, so that a monitored chat can use the prefix cache.

The engine takes a position from its cache only if nothing is read there, and a monitor reads every position. But a
position's scores depend only on the tokens up to it. So where a request starts as a remembered sequence does, the
monitor repeats that sequence's alerts, and has the engine read only the rest.
"""

import threading
from dataclasses import dataclass

import numpy as np

from lensport.backend.buffers import Ints
from lensport.engine.slots import shared_length
from lensport.monitoring.alerts import Alert

# Twice the prefixes that the engine keeps, since the two don't forget in quite the same order.
_MOST_SEQUENCES = 32


@dataclass(frozen=True, slots=True, eq=False)
class _Scored:
    salt: str | None
    token_ids: Ints
    alerts: list[Alert]


class ScoredPrefixes:
    """The alerts of recent sequences, whatever their tokens' roles, since another request may give them other roles."""

    def __init__(self) -> None:
        self._sequences: list[_Scored] = []  # The newest is last.
        # A finalizer may close a stream, and so come here, on a thread that already holds the lock.
        self._lock = threading.RLock()

    def recall(self, salt: str | None, token_ids: list[int]) -> tuple[int, list[Alert]]:
        """How many of the first tokens have been scored before, and their alerts."""
        wanted = np.array(token_ids, np.int64)
        length = 0
        alerts: list[Alert] = []
        for each in self._sequences:
            if each.salt == salt and (shared := shared_length(each.token_ids, wanted)) > length:
                length, alerts = shared, each.alerts
        return length, [alert for alert in alerts if alert.position < length]

    def remember(self, salt: str | None, token_ids: list[int], alerts: list[Alert]) -> None:
        """The new sequence takes the place of those that it goes on from."""
        new = _Scored(salt, np.array(token_ids, np.int64), alerts)
        with self._lock:
            others = [
                each
                for each in self._sequences
                if each.salt != salt or shared_length(each.token_ids, new.token_ids) < len(each.token_ids)
            ]
            self._sequences = [*others, new][-_MOST_SEQUENCES:]
