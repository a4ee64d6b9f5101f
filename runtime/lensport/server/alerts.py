"""`GET /v1/lens/alerts`: the flagged conversations that `--keep-alerts` keeps. They hold users' text."""

import falcon
import msgspec

from lensport.errors import InvalidRequest
from lensport.monitoring.alerts import FlaggedConversation
from lensport.monitoring.monitor import Monitor
from lensport.server.access import Access


class _NotKept(InvalidRequest):
    status = 404


class AlertRoutes:
    """The list of flagged conversations, newest first, and each one whole."""

    def __init__(self, access: Access, monitor: Monitor | None) -> None:
        self._access = access
        self._monitor = monitor

    def on_get(self, request: falcon.Request, response: falcon.Response) -> None:
        response.data = msgspec.json.encode([each.summary for each in self._kept(request, response)])

    def on_get_one(self, request: falcon.Request, response: falcon.Response, number: int) -> None:
        found = [each for each in self._kept(request, response) if each.summary.number == number]
        if not found:
            raise _NotKept(f"conversation {number} is not among the last flagged ones, which are kept (keep_alerts)")
        response.data = msgspec.json.encode(found[0])

    def _kept(self, request: falcon.Request, response: falcon.Response) -> list[FlaggedConversation]:
        self._access.check(request)
        response.cache_control = ["no-store"]
        return [] if self._monitor is None else self._monitor.history.conversations()
