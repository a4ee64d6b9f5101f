"""Adapt a plain chat to the shapes that a model's template can read.

Templates differ on two things, and most fail silently when given the other shape. Some loop over a list of text parts,
while others print the list or skip it. Most want a tool call's arguments as an object, and a few as JSON text. Nothing
in a template declares which it wants, so the chat is rendered with marks in those places, to see what becomes of them.
"""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lensport.errors import InvalidRequest
from lensport.text.chat import Chat, ChatTemplate, Message

_ARGUMENT = "LENSPORTARGUMENT"
# A mark that follows its own key shows that the template has printed the whole part.
_PART = re.compile(r"""(["']text["']: ?["'])?LENSPORT(\d{1,9})PART(\d{1,9})HERE""")


def adapted(template: ChatTemplate, chat: Chat) -> Chat:
    """Return the chat with its text parts and its calls' arguments in the form that this template wants."""
    if _wants_arguments_as_text(template, chat):
        chat = replace(chat, messages=[_with_arguments(message, _as_json) for message in chat.messages])
    if not any(map(_has_parts, chat.messages)):
        return chat
    marked = _rendered(template, chat, [_with_marked_parts(each, index) for index, each in enumerate(chat.messages)])
    read = {(int(found[2]), int(found[3])) for found in _PART.finditer(marked or "") if not found[1]}
    messages = [
        message if _all_parts_in(read, message, index) else _joined(message)
        for index, message in enumerate(chat.messages)
    ]
    return replace(chat, messages=messages)


def _wants_arguments_as_text(template: ChatTemplate, chat: Chat) -> bool:
    """Say whether the template fails on an object or prints it as Python would, and yet passes JSON text through."""
    if not any(message.get("tool_calls") for message in chat.messages):
        return False

    def with_arguments(arguments: Any) -> str | None:
        return _rendered(
            template, chat, [_with_arguments(_joined(each), lambda _: arguments) for each in chat.messages]
        )

    as_object = with_arguments({_ARGUMENT: 1})
    if as_object is not None and f"{{'{_ARGUMENT}'" not in as_object:
        return False
    text = _as_json({_ARGUMENT: 1})
    return text in (with_arguments(text) or "")


def _rendered(template: ChatTemplate, chat: Chat, messages: list[Message]) -> str | None:
    """Render the chat with these messages in place of its own, or return None if the template refuses."""
    try:
        return template.render(replace(chat, messages=messages).closed())
    except InvalidRequest:
        return None


def _as_json(arguments: Any) -> str:
    return json.dumps(arguments, ensure_ascii=False)


def _with_arguments(message: Message, change: Callable[[dict[str, Any]], Any]) -> Message:
    """Return the message with `change` applied to the arguments of each of its tool calls."""

    def changed(call: dict[str, Any]) -> dict[str, Any]:
        if isinstance(call.get("function"), dict):
            return call | {"function": changed(call["function"])}
        return call | {"arguments": change(call["arguments"])} if isinstance(call.get("arguments"), dict) else call

    calls = message.get("tool_calls")
    return {**message, "tool_calls": [changed(call) for call in calls]} if calls else message


def _has_parts(message: Message) -> bool:
    return isinstance(message.get("content"), list)


def _all_parts_in(read: set[tuple[int, int]], message: Message, index: int) -> bool:
    return not _has_parts(message) or all((index, number) in read for number in range(len(message["content"])))


def _joined(message: Message) -> Message:
    """Return the message with its list of text parts joined into one text."""
    if not _has_parts(message):
        return message
    return {**message, "content": "".join(part["text"] for part in message["content"])}


def _with_marked_parts(message: Message, index: int) -> Message:
    if not _has_parts(message):
        return message
    marks = [f"LENSPORT{index}PART{number}HERE" for number in range(len(message["content"]))]
    return {**message, "content": [{"type": "text", "text": mark} for mark in marks]}
