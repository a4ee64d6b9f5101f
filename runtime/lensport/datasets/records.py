"""A dataset's records as requests' inputs: prompts or chats, or why a record is neither."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lensport.datasets import tables
from lensport.datasets.corpus import cleaned, rows_of
from lensport.datasets.tables import Row
from lensport.errors import brief

_COLUMNS = ("messages", "chat", "conversation", "conversations", "text", "prompt")


@dataclass(frozen=True, slots=True)
class Record:
    """`number` counts rows from 0. `given` has a request's fields, and is empty if the record has a `fault`."""

    number: int
    given: dict[str, Any]
    fault: str | None = None


def read_records(path: Path, kind: str, column: str | None) -> Iterator[Record]:
    columns = _COLUMNS if column is None else (column,)
    for number, row in enumerate(rows_of(path, kind, columns)):
        found = row.fault or _input_of(row, columns, as_text=kind in ("csv", "tsv", "parquet"))
        yield Record(number, {}, f"{row.place}: {found}") if isinstance(found, str) else Record(number, found)


def _input_of(row: Row, columns: Sequence[str], *, as_text: bool) -> dict[str, Any] | str:
    """A table's cell may hold a chat `as_text`, in JSON."""
    record, value = row.value if isinstance(row.value, dict) else {}, row.value
    if isinstance(value, dict):
        filled = [name for name in record if record[name] is not None]
        if (name := tables.column_among(filled, columns) or tables.column_among(record, columns)) is None:
            return tables.no_column(columns, record)
        value = record[name]
    if as_text and isinstance(value, str) and value.lstrip().startswith("[{"):
        with suppress(ValueError, RecursionError):
            value = parsed if _is_chat(parsed := json.loads(value)) else value
    if isinstance(value, str | None):
        return {"prompt": text} if (text := cleaned(value or "")) else "it is empty"
    if not _is_chat(value):
        return f"expected a text, or a list of messages with roles, but found {brief(value)}"
    given = {"chat": value} | {name: record[name] for name in tables.CHAT_FIELDS if record.get(name) is not None}
    try:
        # Parquet gives every struct all its fellows' fields, as nulls. It may also hold what JSON can't, such as dates.
        return dict(json.loads(json.dumps(_without_nulls(given) if as_text else given, allow_nan=False, default=str)))
    except (ValueError, RecursionError):
        return "it has a number that is not finite, or nests too deeply"


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) and "role" in each for each in value)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
