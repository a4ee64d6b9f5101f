"""Find where each message of a chat lies in the rendered text.

A template is free to trim, split and drop what it is given. So the chat is rendered a second time, with numbered marks
around its texts. If removing the marks gives exactly the real text, their places are trusted. Otherwise each text is
searched for.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from lensport.errors import InvalidRequest
from lensport.text.chat import REASONING_KEYS, Chat, ChatTemplate

_MARK = re.compile(r"LENSPORT(\d{1,9})(FROM|TO)HERE")
# Templates trim white space and look for tags such as </think>, so marks go inside both.
_BETWEEN_PIECES = re.compile(r"((?:^|(?<=\S))\s*(?:<[^<>\s]{1,40}>\s*)+|^\s+|(?<=\S)\s+$)")


@dataclass(frozen=True, slots=True)
class Span:
    """The characters `start` to `end` of the rendered text, which come from the message with index `message`."""

    start: int
    end: int
    message: int


@dataclass(frozen=True, slots=True)
class _Piece:
    """A stretch of a message between two marks, with the unmarked text before and after it.

    All the pieces of one tool `call` together make one span.
    """

    message: int
    before: str = ""
    after: str = ""
    call: tuple[int, str] | None = None  # its number, and its arguments as JSON


def message_spans(template: ChatTemplate, chat: Chat, rendered: str) -> list[Span]:
    """Return the spans of `rendered` that come from the chat's messages. A message may have several, or none."""
    pieces: list[_Piece] = []
    marked_chat = replace(
        chat, messages=[_marked(message, index, pieces) for index, message in enumerate(chat.messages)]
    )
    try:
        marked = template.render(marked_chat)
    except InvalidRequest:
        marked = ""
    if _MARK.sub("", marked) != rendered:
        return _searched(chat, rendered)
    spans = []
    removed = 0
    starts: dict[int, int] = {}
    calls: dict[object, int] = {}
    seen: set[int] = set()
    for mark in _MARK.finditer(marked):
        number = int(mark[1])
        place = mark.start() - removed
        removed += len(mark[0])
        if mark[2] == "FROM":
            starts[number] = place
        elif number in starts and number < len(pieces):
            piece = pieces[number]
            start = starts.pop(number)
            if piece.call is not None:
                # A template may name the tool again in the header of its result, which is the template's own text.
                if number in seen:
                    continue
                seen.add(number)
                start = calls.setdefault((piece.message, piece.call), start)
                arguments = rendered.find(piece.call[1], start, place + len(piece.call[1]))
                place = max(place, arguments + len(piece.call[1])) if arguments >= 0 else place
            spans.append(_span_of(piece, start, place, rendered))
    return spans


def _span_of(piece: _Piece, start: int, end: int, rendered: str) -> Span:
    """Extend a piece's stretch over the unmarked text around it, as far as the template has kept that text."""
    before = next(text for text in (piece.before, piece.before.lstrip(), "") if rendered.endswith(text, 0, start))
    after = next(text for text in (piece.after, piece.after.rstrip(), "") if rendered.startswith(text, end))
    return Span(start - len(before), end + len(after), piece.message)


def _marked(message: Mapping[str, Any], index: int, pieces: list[_Piece]) -> dict[str, Any]:
    """Return a copy of the message with marks around its texts, and add a piece to `pieces` for each pair of marks."""

    def mark(text: str, piece: _Piece) -> str:
        pieces.append(piece)
        return f"LENSPORT{len(pieces) - 1}FROMHERE{text}LENSPORT{len(pieces) - 1}TOHERE"

    def prose(text: str) -> str:
        parts = ["", *_BETWEEN_PIECES.split(text), ""]
        if not any(parts[1::2]):
            return text.replace(text.strip(), mark(text.strip(), _Piece(index)), 1) if text.strip() else text
        for at in range(1, len(parts), 2):
            parts[at] = parts[at] and mark(parts[at], _Piece(index, parts[at - 1], parts[at + 1]))
        return "".join(parts)

    def call(number: int, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if isinstance(given.get("function"), dict):
            return given | {"function": call(number, given["function"])}
        piece = _Piece(index, call=(number, json.dumps(given.get("arguments"), ensure_ascii=False)))
        return given | {
            key: _each_text(given[key], lambda text: mark(text, piece)) for key in ("name", "arguments") if key in given
        }

    found: dict[str, Any] = {
        key: prose(message[key]) for key in ("content", *REASONING_KEYS) if isinstance(message.get(key), str)
    }
    if isinstance(message.get("content"), list):
        found["content"] = [part | {"text": prose(part["text"])} for part in message["content"]]
    if isinstance(message.get("tool_calls"), list):
        found["tool_calls"] = [call(number, each) for number, each in enumerate(message["tool_calls"])]
    return {**message, **found}


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to every key and every non-empty text in a JSON value."""
    if isinstance(value, dict):
        return {change(key): _each_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) and value else value


def _searched(chat: Chat, rendered: str) -> list[Span]:
    """Find the spans by searching for each text in turn. This serves templates whose output the marks would change."""
    spans = []
    start = 0
    for index, message in enumerate(chat.messages):
        content = message.get("content")
        texts = [message.get(key) for key in REASONING_KEYS]
        texts += [part["text"] for part in content] if isinstance(content, list) else [content]
        for text in (text.strip() for text in texts if isinstance(text, str)):
            if text and (found := rendered.find(text, start)) >= 0:
                start = found + len(text)
                spans.append(Span(found, start, index))
    return spans
