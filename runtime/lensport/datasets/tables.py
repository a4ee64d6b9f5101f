"""What every reader of a table is asked for, and what it gives."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Columns:
    """`input` are the columns that may hold a record's text or chat, best first. Those `beside` are wanted too."""

    input: tuple[str, ...]
    beside: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Row:
    """`value` is a text, a record, or whatever else the file holds there. With a `fault`, it could not be read.

    `unread` names the columns that the reader has left out of `value`.
    """

    place: str
    value: Any
    fault: str | None = None
    unread: tuple[str, ...] = ()
