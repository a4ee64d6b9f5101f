"""Find what a record of a dataset or a log holds for a model to read: a whole chat, or a text.

| Source | The record |
|---|---|
| OpenAI, TRL, `datasets` | `messages`, perhaps with `tools`, or inside a batch's `body` |
| OpenAI's Responses API | `instructions`, `input` and `output` |
| TRL | `prompt` and `completion`, as two texts or two chats |
| ShareGPT | `conversations`, perhaps with `system` and `tools` |
| Anthropic | `system` and `messages`, or inside a batch's `params` |
| Inspect | A sample's `messages`, with the tools in its `events` and long texts in its `attachments` |
"""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from lensport.errors import InvalidRequest, brief
from lensport.transcripts.encoded import decoded, without_nulls
from lensport.transcripts.messages import is_message, plain_chat
from lensport.transcripts.tools import object_in, plain_tools

CHAT_COLUMNS = ("messages", "chat", "conversation", "conversations")
# A record's input is looked for in these columns, in this order.
COLUMNS = (*CHAT_COLUMNS, "text", "prompt")
_SYSTEM = ("system", "system_prompt", "instructions")
_TOOLS = ("tools", "functions")
# A batch or a log may hold a whole request in one of these fields.
REQUESTS = ("body", "params", "request")
_ANSWERS = ("completion", "chosen", "rejected")
# These are all the other fields that may add to a record's input.
COMPANIONS = (*_SYSTEM, *_TOOLS, *REQUESTS, "chat_template_kwargs", "prompt", "completion", "response", "choices")

_STARTS_AS_LIST_OF_OBJECTS = re.compile(r"""\s*\[\s*["']?\{""")
_NAMES_A_SPEAKER = re.compile(r"""["'](role|from)\\?["']\s*:""")
_STARTS_AS_RECORD = re.compile(rf"""\s*\{{\s*["']({"|".join((*CHAT_COLUMNS, *_SYSTEM, "model"))})["']\s*:""")


@dataclass(frozen=True, slots=True)
class Transcript:
    """A chat in the plain form. `ignored` names the fields of its record that are not part of it."""

    chat: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    ignored: tuple[str, ...] = ()

    def fields(self) -> dict[str, Any]:
        """Return the transcript as the fields of a request."""
        given = {"chat": self.chat, "tools": self.tools, "chat_template_kwargs": self.chat_template_kwargs}
        return {name: value for name, value in given.items() if value}


@dataclass(frozen=True, slots=True)
class Text:
    """A text that is read with no template. `ignored` names the other fields of its record."""

    text: str
    ignored: tuple[str, ...] = ()


class _Fields:
    """The fields of a record that have not been used yet. Whatever is `left` at the end is reported as ignored."""

    def __init__(self, record: dict[str, Any]) -> None:
        self.left = {name: value for name, value in record.items() if not _is_blank(value)}

    def find(self, *names: str) -> str | None:
        return column_among(self.left, names)

    def peek(self, *names: str) -> Any:
        return self.left.get(self.find(*names) or "")

    def take(self, *names: str) -> Any:
        return self.left.pop(self.find(*names) or "", None)


def input_in(value: Any, columns: Sequence[str] = COLUMNS, *, chosen: bool = False) -> Transcript | Text:
    """Return the chat or the text in a record, which is an object, a list of messages, or a text.

    `columns` are tried in order. If the user has `chosen` the column, the input is looked for nowhere else.
    """
    try:
        if isinstance(value, dict):
            return _input_in(value, columns, chosen)
        name = "messages" if isinstance(value, list) else "text"
        return _input_in({name: value}, (name,), chosen)
    except RecursionError:
        raise InvalidRequest("it nests too deeply") from None


def _input_in(record: dict[str, Any], columns: Sequence[str], chosen: bool) -> Transcript | Text:
    """Find the record's input column, and join to it whichever other fields belong to the same chat or text."""
    fields = _Fields(_with_attachments(record))
    name = fields.find(*columns) or (None if chosen else _wrapped_input(fields))
    if name is None:
        if column_among(record, columns) is None:
            raise InvalidRequest(no_column(columns, record))
        return Text("")
    value = _chat_or_text(fields.take(name), name)
    if isinstance(value, dict):
        return _input_in(fields.left | value, COLUMNS, False)
    kind = name.strip().casefold()
    # TRL splits one input over two columns, which are joined here.
    pieces = [(name, value)]
    if kind == "prompt" and not chosen and fields.find("completion"):
        pieces.append(("completion", _chat_or_text(fields.take("completion"), "completion")))
    elif kind in _ANSWERS and fields.find("prompt") and _starts_with_an_answer(value):
        pieces.insert(0, ("prompt", _chat_or_text(fields.take("prompt"), "prompt")))
    if all(isinstance(piece, str) for _, piece in pieces) and not (kind == "input" and _has_items(fields)):
        return Text("".join(piece for _, piece in pieces), tuple(fields.left))
    return _transcript([*pieces, *_response(fields, kind)], fields)


def _wrapped_input(fields: _Fields) -> str | None:
    """Find the field with the chat, in a record that has none of the usual columns: a whole request, or `input`."""
    for name in filter(None, map(fields.find, (*REQUESTS, "input"))):
        value = fields.left[name]
        if isinstance(value, dict) and column_among(value, (*COLUMNS, "input")):
            return name
        if name == "input" and (isinstance(value, list) or _has_items(fields)):
            return name
    return None


def _has_items(fields: _Fields) -> bool:
    """Say whether the record has an `output` in the style of the Responses API."""
    output = fields.peek("output")
    return isinstance(output, list) and all(map(is_message, output))


def _chat_or_text(value: Any, field: str) -> Any:
    """Return a column's value as a text, a list of messages, or an inner record.

    A chat that was saved as text is decoded, so that its braces are never read as a prompt.
    """
    if isinstance(value, str):
        is_list = _STARTS_AS_LIST_OF_OBJECTS.match(value) and _NAMES_A_SPEAKER.search(value)
        is_record = _STARTS_AS_RECORD.match(value) and _NAMES_A_SPEAKER.search(value)
        if is_list or is_record:
            return decoded(value, field)
        # Under a chat's name, anything else that has speakers was encoded twice, or is damaged.
        if column_among([field], CHAT_COLUMNS) and _NAMES_A_SPEAKER.search(value):
            return _chat_or_text(decoded(value, field), field)
        return "" if value.strip() == "[]" else value
    if isinstance(value, dict) and is_message(value):
        return [value]
    if isinstance(value, dict) and column_among(value, (*CHAT_COLUMNS, "prompt", "input")):
        return value
    if isinstance(value, list) and (isinstance(value[0], dict) or _NAMES_A_SPEAKER.search(str(value[0]))):
        return value
    raise InvalidRequest(f"expected text or a list of messages in {brief(field)}, but found {brief(value)}")


def _starts_with_an_answer(value: Any) -> bool:
    return isinstance(value, list) and isinstance(value[0], dict) and value[0].get("role") == "assistant"


def _response(fields: _Fields, kind: str) -> list[tuple[str, Any]]:
    """Take the answer that a log keeps beside its request. If there are several to choose from, take none."""
    if kind == "input" and _has_items(fields):
        return [("output", fields.take("output"))]
    response = fields.peek("response")
    if is_message(response):
        return [("response", [fields.take("response")])]
    choices = response.get("choices") if isinstance(response, dict) else fields.peek("choices")
    only = choices[0] if isinstance(choices, list) and len(choices) == 1 else None
    if isinstance(only, dict) and is_message(only.get("message")):
        fields.take("response", "choices")
        return [("choices", [only["message"]])]
    return []


def _transcript(pieces: list[tuple[str, Any]], fields: _Fields) -> Transcript:
    """Join the named pieces of a chat, and add the record's system message, tools and template variables."""
    messages: list[dict[str, Any]] = []
    ignored: list[str] = []
    for name, piece in pieces:
        if isinstance(piece, str):
            piece = [{"role": "assistant" if messages else "user", "content": piece}]
        if not isinstance(piece, list):
            raise InvalidRequest(f"expected text or a list of messages in {brief(name)}, but found {brief(piece)}")
        plain = plain_chat(without_nulls(piece) if _is_padded(piece) else piece, name, stored=True)
        messages += plain.messages
        ignored += plain.ignored
    # A system message in the chat itself is the one that the model saw.
    if (system := fields.find(*_SYSTEM)) and messages[0]["role"] != "system":
        messages[:0] = plain_chat([{"role": "system", "content": fields.take(system)}], system, stored=True).messages
    variables = object_in(fields.take("chat_template_kwargs") or {}, "chat_template_kwargs")
    found = [messages, _tools(fields), without_nulls(variables)]
    try:
        # A table may hold what JSON can't, such as dates.
        messages, tools, variables = json.loads(json.dumps(found, allow_nan=False, default=str))
    except ValueError:
        raise InvalidRequest("it has a number that is not finite") from None
    return Transcript(messages, tools or None, variables or None, (*fields.left, *ignored))


def _tools(fields: _Fields) -> list[dict[str, Any]]:
    if name := fields.find(*_TOOLS):
        tools = plain_tools(fields.take(name), name)
    else:
        events = fields.peek("events")
        # Inspect has the tools in each call to the model, and the first call is the task's own.
        calls = [each for each in events if _is_model_event(each)] if isinstance(events, list) else []
        tools = plain_tools(calls[0].get("tools") or [], "events.tools") if calls else []
    # In a schema only `default` is ever null, unless Arrow has padded it.
    return list(without_nulls(tools)) if re.search(r'(?<!"default"): null', json.dumps(tools, default=str)) else tools


def _is_model_event(event: Any) -> bool:
    return isinstance(event, dict) and event.get("event") == "model"


def _is_padded(messages: list[Any]) -> bool:
    """Say whether Arrow has given each message the others' keys. If so, it also added the nulls in calls' arguments."""
    return any(
        isinstance(each, dict) and each.get("role") == "user" and each.get("tool_calls", ...) is None
        for each in messages
    )


def _with_attachments(record: dict[str, Any]) -> dict[str, Any]:
    """Put back the long texts that Inspect stores only once, wherever it left a reference to them."""
    attachments = record.get("attachments")
    if not isinstance(attachments, dict) or not attachments:
        return record

    def resolved(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: resolved(item) for key, item in value.items()}
        if isinstance(value, str) and value.startswith(("attachment://", "tc://")):
            return attachments.get(value.partition("://")[2], value)
        return [resolved(item) for item in value] if isinstance(value, list) else value

    return dict(resolved({name: value for name, value in record.items() if name != "attachments"}))


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def column_among(names: Iterable[str], columns: Sequence[str]) -> str | None:
    """Return the name that matches the earliest of `columns`, or None. Case and outer spaces are ignored."""
    for column in columns:
        if alike := [name for name in names if name.strip().casefold() == column.strip().casefold()]:
            return column if column in alike else alike[0]
    return None


def no_column(columns: Sequence[str], names: Iterable[str]) -> str:
    """Return the error message for a record that has none of `columns`."""
    others = f", nor {' or '.join(map(brief, columns[1:]))}" if len(columns) > 1 else ""
    return f"no column {brief(columns[0])} among {brief(list(names), 200)}{others}; choose one with --column"
