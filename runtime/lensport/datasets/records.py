"""A dataset as a sequence of records, each of which is a prompt or a chat, or says why it is neither."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lensport.datasets.formats import is_prose, rows_of
from lensport.datasets.lines import CorpusError
from lensport.datasets.tables import Columns, Row
from lensport.errors import InvalidRequest, brief
from lensport.terminal import note
from lensport.transcripts.record import COLUMNS, COMPANIONS, Text, Transcript, column_among, input_in

# Records may have any number of fields, and a message names only this many of them.
NAMES_SHOWN = 12


@dataclass(frozen=True, slots=True)
class Record:
    """One entry of a dataset, ready to be sent to the model.

    Attributes:
        number: Its place in the file, counted from 0.
        given: Its input, as the fields of a request. It is empty if the record has a `fault`.
        fault: Why it can't be read, if it can't.
        unread: The names of its fields that the model is not given.
        kept: Its value in each column that the dataset keeps.
    """

    number: int
    given: dict[str, Any]
    fault: str | None = None
    unread: tuple[str, ...] = ()
    kept: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Dataset:
    """A file of records, or one shard of it. The file is read again for each pass, and is never held in memory.

    Attributes:
        path: The file.
        corpus_format: Its format, as `format_of` settled it.
        column: The column of the inputs, or None to look for one of the usual names.
        shard: Which shard this is. It has the records whose number, divided by `shards`, leaves this remainder.
        shards: How many shards the file is dealt into.
        keep: The columns whose values each record carries along.
    """

    path: Path
    corpus_format: str
    column: str | None
    shard: int = 0
    shards: int = 1
    keep: tuple[str, ...] = ()

    def records(self) -> Iterator[Record]:
        """Read the shard's records in order."""
        return (record for record in self._all_records() if self._in_shard(record))

    def survey(self, roles: Sequence[str] | None, *collectors: Callable[[Record], None]) -> int:
        """Make the one pass over the file that comes before any model work, and give the number of the shard's records.

        It refuses a file with nothing to read, and tells the user which fields the model will not be given.

        Args:
            roles: The roles whose messages will be read, of which the file must have one. None reads every token.
            *collectors: Each is called with every record of every shard, so that it needs no pass of its own.
        """
        count = 0
        usable = False
        first_fault = None
        # These dictionaries serve as sets that keep their order.
        unread: dict[str, None] = {}
        present: dict[str, None] = {}
        for record in self._all_records():
            count += self._in_shard(record)
            usable = usable or record.fault is None
            first_fault = first_fault or record.fault
            if len(unread) <= NAMES_SHOWN:
                unread |= dict.fromkeys(general_name(name) for name in record.unread if name not in self.keep)
            if roles is not None:
                present |= dict.fromkeys(message["role"] for message in record.given.get("chat", []))
            for collect in collectors:
                collect(record)
        if not usable:
            raise CorpusError(self.path, None, first_fault or "it holds no records")
        if roles is not None and not present.keys() & set(roles):
            has = f"its roles are {brief(list(present), 200)}" if present else "it holds prompts, which have no roles"
            raise CorpusError(self.path, None, f"no message has one of the --roles {brief(list(roles))}; {has}")
        note_unread(self.path, unread)
        return count

    def _in_shard(self, record: Record) -> bool:
        return record.number % self.shards == self.shard

    def _all_records(self) -> Iterator[Record]:
        # For `metadata.label`, the reader must give the column `metadata`.
        beside = [name for each in self.keep for name in (each, each.partition(".")[0])]
        columns = Columns(COLUMNS if self.column is None else (self.column,), (*COMPANIONS, *beside))
        for number, row in enumerate(rows_of(self.path, self.corpus_format, columns)):
            kept = {name: _value_at(row.value, name) for name in self.keep}
            try:
                found = input_of(row, self.corpus_format, columns, chosen=self.column is not None)
                if isinstance(found, Text) and not found.text:
                    raise InvalidRequest("it is empty")
            except InvalidRequest as error:
                yield Record(number, {}, f"{row.place}: {error}", kept=kept)
                continue
            given = found.fields() if isinstance(found, Transcript) else {"prompt": found.text}
            yield Record(number, given, None, (*found.ignored, *row.unread), kept)


def input_of(row: Row, corpus_format: str, columns: Columns, *, chosen: bool) -> Transcript | Text:
    """Find a row's chat or text. A text gets plain newlines, and loses the white space around it.

    `chosen` says that the user named the input's column. An `InvalidRequest` says why a row has no input.
    """
    if row.fault:
        raise InvalidRequest(row.fault)
    found = Text(row.value) if is_prose(corpus_format) else input_in(row.value, columns.input, chosen=chosen)
    if isinstance(found, Transcript):
        return found
    return Text(re.sub("\r\n?", "\n", found.text).strip(), found.ignored)


def general_name(path: str) -> str:
    """Turn `chat[3].name` into `chat[].name`, so that one name stands for all the messages."""
    return re.sub(r"\[\d+\]", "[]", path)


def note_unread(path: Path, fields: Iterable[str]) -> None:
    """Tell the user which fields the model is not given. Each is named once, however many records have it."""
    if names := list(dict.fromkeys(map(general_name, fields))):
        shown = [brief(name, 60) for name in names[:NAMES_SHOWN]]
        if len(names) > NAMES_SHOWN:
            shown.append("and more")
        note(f"The model is not given these fields of {path}: {', '.join(shown)}")


def _value_at(record: Any, name: str) -> Any:
    """Get a column's value, or None. A name with dots, such as `metadata.label`, reaches into objects."""
    if not isinstance(record, dict):
        return None
    if (found := column_among(record, [name])) is not None:
        return record[found]
    outer, dot, inner = name.partition(".")
    return _value_at(_value_at(record, outer), inner) if dot else None
