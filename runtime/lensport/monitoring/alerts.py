"""Alerts, and the flagged conversations that a server keeps for the viewer."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Annotated

from msgspec import Struct

from lensport.text.vocabulary import Vocabulary
from lensport_schemas.descriptions import doc

_EXCERPT_TOKENS = 12


class Alert(Struct, frozen=True, omit_defaults=True):
    """A concept has reached its threshold at a token."""

    concept: Annotated[str, doc("The concept's name in the concept file.")]
    position: Annotated[int, doc("The token's position, counted from 0 at the start of the prompt.")]
    token: Annotated[str, doc("The token's text.")]
    site: Annotated[str, doc("The site at which the concept scored highest.")]
    score: Annotated[float, doc("That score, in standard deviations above ordinary text.")]
    choice: Annotated[int | None, doc("The choice's index, if the request has several.")] = None


class FlaggedSummary(Struct, frozen=True, kw_only=True):
    """One line in the list of flagged conversations."""

    number: Annotated[int, doc("Counts the conversations that were flagged since the server started.")]
    created: Annotated[int, doc("When the answer ended, in seconds since 1970.")]
    alert: Annotated[Alert, doc("The alert that stopped the answer, or else the highest.")]
    alert_count: Annotated[int, doc("How many alerts the conversation has.")]
    stopped: Annotated[bool, doc("Whether an alert ended the answer.")]
    before: Annotated[str, doc("The text just before the flagged token.")]


class FlaggedConversation(Struct, frozen=True, kw_only=True):
    """A flagged conversation, with the very tokens that were scored."""

    summary: Annotated[FlaggedSummary, doc("Its line in the list.")]
    token_ids: Annotated[list[int], doc("The prompt and the answer, with any token that stopped it.")]
    text: Annotated[str, doc("The text of those tokens.")]
    alerts: Annotated[list[Alert], doc("All of its alerts, in order of position.")]
    lens: Annotated[str, doc("The lens that gave words their directions.")]
    terms: Annotated[list[str], doc("The words and phrases of the summary's concept, if it has any.")]


class AlertHistory:
    """Counts alerts by concept, and keeps the last `capacity` flagged conversations in memory. Threads may share it."""

    def __init__(self, vocabulary: Vocabulary, terms: dict[str, list[str]], lens: str, capacity: int) -> None:
        self.counts = dict.fromkeys(terms, 0)
        self._vocabulary = vocabulary
        self._terms = terms
        self._lens = lens
        self._kept: deque[FlaggedConversation] = deque(maxlen=capacity)
        self._flagged = 0
        # A finalizer may close a stream, and so come here, on a thread that already holds the lock.
        self._lock = threading.RLock()

    def count(self, alerts: Sequence[Alert]) -> None:
        with self._lock:
            for alert in alerts:
                self.counts[alert.concept] += 1

    def keep(self, token_ids: list[int], alerts: list[Alert], stopped_by: Alert | None) -> None:
        if not self._kept.maxlen:
            return
        shown = stopped_by or max(alerts, key=lambda alert: alert.score)
        before = token_ids[max(0, shown.position - _EXCERPT_TOKENS) : shown.position]
        text = self._vocabulary.text_of(*token_ids)
        with self._lock:
            self._flagged += 1
            summary = FlaggedSummary(
                number=self._flagged,
                created=int(time.time()),
                alert=shown,
                alert_count=len(alerts),
                stopped=stopped_by is not None,
                before=self._vocabulary.text_of(*before),
            )
            terms = self._terms[shown.concept]
            self._kept.appendleft(
                FlaggedConversation(
                    summary=summary, token_ids=token_ids, text=text, alerts=alerts, lens=self._lens, terms=terms
                )
            )

    def conversations(self) -> list[FlaggedConversation]:
        """The newest comes first."""
        with self._lock:
            return list(self._kept)
