"""Read a dataset's records with a model: many at once, with none lost to a fault that is not its own.

A record is first tokenized, and then read. Only so many tokens are in flight at once, which bounds the memory of their
caches. What happens after an error depends on its `fault`: the record's own skips it, a transient one is tried again,
and any other ends the scan, which a later run resumes.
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
# Each table's rows for one record, in the order of the table's columns.
Rows = Mapping[str, list[tuple[Any, ...]]]
# The seconds between tries add up to over a minute, which is time enough for a small server to restart.
RETRY_PAUSES = (0.1, 0.2, 0.5, 1, 2, *[4] * 15)
# Tokenizing is quick, and a few requests at once hide the way to a server and back.
_TOKENIZERS = 4


@dataclass(frozen=True, slots=True)
class TokenizedRecord:
    """`token_ids`, `texts`, `spellings` and `roles` have an entry for every token, and `positions` are those to read.

    A role is None for a prompt, and for a template's own text. `ignored` names what the template did not read.
    """

    record: Record
    token_ids: list[int]
    texts: list[str]
    spellings: list[bytes]
    roles: list[str | None]
    positions: list[int]
    ignored: tuple[str, ...]

    def request(self) -> dict[str, Any]:
        return {"input_token_ids": self.token_ids[: self.positions[-1] + 1], "read_positions": self.positions}


@dataclass(frozen=True, slots=True)
class Answer:
    """`digest` is that of the bundle which the rows were computed with."""

    rows: Rows
    digest: str | None


@dataclass(frozen=True, slots=True)
class Findings:
    """All that is saved of one record."""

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
        """Each table's columns, with their Arrow types. `records` is among them, and has `record` and `skipped`."""

    def read(self, lens: Lens, tokens: TokenizedRecord) -> Answer: ...

    def skipped(self, record: Record, reason: str) -> Rows: ...


def read_here(lens: Lens, task: Task, digest: str | None, records: Iterable[Record]) -> Iterator[Findings]:
    """Each record's findings, in order unless one record holds up the others for long."""
    connection, reader = connection_of(lens), _Reader(lens, task, digest)
    tokenizers = ThreadPoolExecutor(_TOKENIZERS, "lensport-tokenize")
    readers = ThreadPoolExecutor(connection.concurrency, "lensport-read")
    try:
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
    def __init__(self, lens: Lens, task: Task, digest: str | None) -> None:
        self._lens, self._task, self._digest = lens, task, digest
        self._noted: set[str] = set()
        self.stopped = threading.Event()

    def tokenize(self, record: Record) -> TokenizedRecord | Findings:
        """A record with nothing to read gives its findings at once."""
        chat, roles = record.given.get("chat"), self._task.roles
        if record.fault:
            return self._skip(record, record.fault)
        if chat is None and roles is not None:
            return self._skip(record, "it is a prompt, which has no roles")
        # A transcript is read as it stands: its last turn is closed, and none is opened.
        ending = {} if chat is None else {"add_generation_prompt": False, "continue_final_message": False}
        found = self._ask(record, partial(connection_of(self._lens).tokenize_input, record.given | ending))
        if isinstance(found, Findings):
            return found
        # A released server names no bundle here, and its answer to the reading still does.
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
        if isinstance(tokens, Findings):
            return tokens
        answer = self._ask(tokens.record, partial(self._task.read, self._lens, tokens))
        if isinstance(answer, Findings):
            return answer
        self._require_digest(answer.digest)
        return Findings(tokens.record.number, answer.rows, tokens.ignored)

    def _ask(self, record: Record, ask: Callable[[], T]) -> T | Findings:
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
