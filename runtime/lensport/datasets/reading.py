"""Run a task on each of a dataset's records, many at once, and lose none to a fault that is not its own.

A record is first tokenized, and then read. Only so many tokens are in flight at once, which bounds the memory of their
caches. What happens after an error depends on its `fault`. If the request was at fault, the record is skipped. A
transient error is tried again. Any other ends the scan, which a later run resumes.
"""

import base64
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

from lensport.client.lens import Lens, connection_of
from lensport.client.retry import retrying
from lensport.datasets.in_flight import results_of
from lensport.datasets.records import Record, general_name
from lensport.errors import BadBundle, LensportError
from lensport.terminal import note

T = TypeVar("T")
# One record's rows, by table. A row's values are in the order of its table's columns.
Rows = Mapping[str, list[tuple[Any, ...]]]
# The seconds between tries add up to over a minute, which is time enough for a small server to restart.
RETRY_PAUSES = (0.1, 0.2, 0.5, 1, 2, *[4] * 15)
# Tokenizing is quick, so a few requests at once are enough to hide the round trip to a server.
_TOKENIZERS = 4


@dataclass(frozen=True, slots=True)
class TokenizedRecord:
    """A record with its tokens, and the positions of them that the task reads.

    Attributes:
        record: The record.
        token_ids: Every token's id.
        texts: Every token's text.
        spellings: Every token's exact bytes.
        roles: The role of every token's message. It is None in a prompt, and for a chat template's own text.
        positions: The positions to read, in ascending order.
        ignored: The record's fields that the chat template did not read.
    """

    record: Record
    token_ids: list[int]
    texts: list[str]
    spellings: list[bytes]
    roles: list[str | None]
    positions: list[int]
    ignored: tuple[str, ...]

    def request(self) -> dict[str, Any]:
        """Give the request's fields for the input. It ends at the last position that is read."""
        return {"input_token_ids": self.token_ids[: self.positions[-1] + 1], "read_positions": self.positions}


@dataclass(frozen=True, slots=True)
class Answer:
    """A task's rows for one record, with the digest of the bundle that they were computed with."""

    rows: Rows
    digest: str | None


@dataclass(frozen=True, slots=True)
class Findings:
    """All that is saved of one record: its number, its rows, and its fields that the chat template ignored."""

    record: int
    rows: Rows
    ignored: tuple[str, ...] = ()


class Task(Protocol):
    """What to find out about each record. It is a msgspec Struct, since a scan's folder stores it."""

    @property
    def roles(self) -> list[str] | None:
        """The messages whose tokens are read, or None for every token."""

    @property
    def position_0(self) -> bool:
        """Whether to read the first position, which is an attention sink and reads alike for every record."""

    def tables(self) -> Mapping[str, Mapping[str, str]]:
        """Give each table's columns with their Arrow types. One table is `records`, with `record` and `skipped`."""

    def read(self, lens: Lens, tokens: TokenizedRecord) -> Answer:
        """Run the model on one record, and give its rows."""

    def skipped(self, record: Record, reason: str) -> Rows:
        """Give the rows that say why a record was not read."""


def read_records(lens: Lens, task: Task, digest: str | None, records: Iterable[Record]) -> Iterator[Findings]:
    """Yield each record's findings. They come in order, unless one record holds up the others for long.

    Every answer must come from the bundle with this `digest`, so that a scan never mixes the results of two models.
    """
    connection = connection_of(lens)
    reader = _Reader(lens, task, digest)
    tokenizers = ThreadPoolExecutor(_TOKENIZERS, "lensport-tokenize")
    readers = ThreadPoolExecutor(connection.concurrency, "lensport-read")
    try:
        # Each pool is given twice as many records as it has threads, so that a thread never waits for its next one.
        tokenized = results_of(lambda each: tokenizers.submit(reader.tokenize, each), records, most=2 * _TOKENIZERS)
        yield from results_of(
            lambda each: readers.submit(reader.read, each),
            tokenized,
            most=2 * connection.concurrency,
            cost=lambda each: each.positions[-1] + 1 if isinstance(each, TokenizedRecord) else 0,
            budget=connection.tokens_in_flight,
        )
    finally:
        reader.stopped.set()
        for pool in (tokenizers, readers):
            pool.shutdown(wait=False, cancel_futures=True)


class _Reader:
    """The two stages of reading a record. Either may give `Findings` that skip it, which the next one passes on."""

    def __init__(self, lens: Lens, task: Task, digest: str | None) -> None:
        self._lens = lens
        self._task = task
        self._digest = digest
        self._noted: set[str] = set()
        self.stopped = threading.Event()

    def tokenize(self, record: Record) -> TokenizedRecord | Findings:
        """Tokenize a record, and choose the positions to read. A record with none is skipped."""
        chat = record.given.get("chat")
        roles = self._task.roles
        if record.fault:
            return self._skip(record, record.fault)
        if chat is None and roles is not None:
            return self._skip(record, "it is a prompt, which has no roles")
        # A transcript is read as it stands: its last turn is closed, and none is opened.
        ending = {} if chat is None else {"add_generation_prompt": False, "continue_final_message": False}
        found = self._ask(record, partial(connection_of(self._lens).tokenize_input, record.given | ending))
        if isinstance(found, Findings):
            return found
        # An older server names no bundle when it tokenizes. Its answer to the reading still does.
        self._require_digest(found.bundle_digest or self._digest)
        owners = [
            chat[each.message]["role"] if chat and isinstance(each.message, int) else None for each in found.tokens
        ]
        positions = [position for position, role in enumerate(owners) if roles is None or role in roles]
        if not positions:
            return self._skip(record, "it has no message of these roles")
        if positions[0] == 0 and not self._task.position_0:
            del positions[0]
        if not positions:
            return self._skip(record, "its only token is at position 0, which is read only with --position-0")
        return TokenizedRecord(
            record=record,
            token_ids=[token.id for token in found.tokens],
            texts=[token.text for token in found.tokens],
            spellings=[base64.b64decode(token.bytes_base64 or "") for token in found.tokens],
            roles=owners,
            positions=positions,
            ignored=tuple(dict.fromkeys(map(general_name, found.ignored or []))),
        )

    def read(self, tokens: TokenizedRecord | Findings) -> Findings:
        """Run the task on a tokenized record."""
        if isinstance(tokens, Findings):
            return tokens
        answer = self._ask(tokens.record, partial(self._task.read, self._lens, tokens))
        if isinstance(answer, Findings):
            return answer
        self._require_digest(answer.digest)
        return Findings(tokens.record.number, answer.rows, tokens.ignored)

    def _ask(self, record: Record, ask: Callable[[], T]) -> T | Findings:
        """Make one of a record's requests. If that is refused, give the findings that skip the record."""
        try:
            return self._retrying(ask)
        except LensportError as error:
            if error.fault != "request":
                raise
            # An error names no bundle, and another bundle may refuse what this one takes.
            self._require_digest(self._retrying(connection_of(self._lens).digest))
            return self._skip(record, str(error))

    def _retrying(self, ask: Callable[[], T]) -> T:
        return retrying(ask, lambda _: RETRY_PAUSES, self._warn_of_wait, self.stopped)

    def _warn_of_wait(self, error: LensportError, retries: int) -> None:
        """Warn once of each kind of error, and only if it has outlasted the brief pauses."""
        if RETRY_PAUSES[retries] >= 1 and error.code not in self._noted:
            self._noted.add(error.code)
            note(f"Warning: {error}; trying again for a minute")

    def _require_digest(self, digest: str | None) -> None:
        if digest != self._digest:
            raise BadBundle(f"the server's bundle changed during the scan, from the digest {self._digest} to {digest}")

    def _skip(self, record: Record, reason: str) -> Findings:
        return Findings(record.number, self._task.skipped(record, reason.encode(errors="backslashreplace").decode()))
