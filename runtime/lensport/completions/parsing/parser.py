"""The parts of an answer, and what all parsers share."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lensport.completions.text import unfinished_marker


@dataclass(frozen=True, slots=True)
class Content:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    """`arguments` is the text of a JSON object."""

    name: str
    arguments: str


Part = Content | Reasoning | ToolCall


def tool_call(name: Any, arguments: Any) -> ToolCall:
    """Raises `ValueError` unless the two make a call that a client can read."""
    if isinstance(arguments, str):
        arguments = json.loads(arguments, strict=False)
    if not (isinstance(name, str) and name and isinstance(arguments, dict)):
        raise ValueError("a call has a name, and an object of arguments")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    (name + text).encode()  # A model can write the escape of a lone surrogate, which this refuses.
    return ToolCall(name, text)


class AnswerParser:
    """Takes an answer's text in pieces of any size, and gives its parts. This one finds nothing but content."""

    def feed(self, text: str) -> list[Part]:
        return [Content(text)] if text else []

    def finish(self) -> list[Part]:
        """Give what was held back. A call that is malformed or cut short comes back as content, so nothing is lost."""
        return []

    @property
    def within_call(self) -> bool:
        """Whether the text so far ends in a tool call that has not been given out."""
        return False


class Scanner:
    """Text that has arrived and is not yet parsed. Once it has `ended`, no more will come."""

    def __init__(self) -> None:
        self.text = ""
        self.ended = False

    def take_until(self, markers: Sequence[str]) -> tuple[str, str | None]:
        """Take the text before the first marker, and that marker. With none, take all that can't start one."""
        found = [(self.text.index(marker), marker) for marker in markers if marker in self.text]
        if found:
            start, marker = min(found)
            taken, self.text = self.text[:start], self.text[start + len(marker) :]
            return taken, marker
        end = len(self.text) - (0 if self.ended else unfinished_marker(self.text, markers))
        taken, self.text = self.text[:end], self.text[end:]
        return taken, None
