"""What the reader of each file format is asked for, and what it gives."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Columns:
    """The columns that a reader should give.

    Attributes:
        input: The columns that may hold a record's text or chat, with the most preferred first.
        beside: Other columns that are wanted too, such as a chat's tools or a label.
    """

    input: tuple[str, ...]
    beside: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Row:
    """One entry of a file, as its format's reader found it.

    Attributes:
        place: Where it is, for messages, such as `line 12`.
        value: A text, a dictionary of columns, or whatever else the file holds there.
        fault: Why it could not be read, if it could not.
        unread: The columns that the reader has left out of `value`.
    """

    place: str
    value: Any
    fault: str | None = None
    unread: tuple[str, ...] = ()
