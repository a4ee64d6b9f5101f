"""Convert a list of messages, in any of the known styles, to the plain form.

A plain message has a `role` and a `content`, which is a text or a list of text parts. An assistant's may have
`reasoning_content`, and `tool_calls` whose arguments are objects. A tool's result is a message of the role `tool`. Any
other key is kept for the template. A chat that is already plain comes back unchanged.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from lensport.errors import InvalidRequest, brief
from lensport.transcripts.blocks import BLOCK_TYPES, Content, content_of, result_of, text_in
from lensport.transcripts.encoded import decoded
from lensport.transcripts.tools import call_of, object_in, plain_calls

Message = dict[str, Any]

_SHAREGPT_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "assistant", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function", "function_response"), "tool"),
}
# These items of OpenAI's Responses API have no role.
_ITEM_TYPES = ("function_call", "function_call_output", "reasoning")


@dataclass(slots=True)
class PlainChat:
    """A chat in the plain form.

    `origins` has, for each plain message, the index of the given message that it came from. `ignored` has the paths of
    what was left out.
    """

    messages: list[Message] = field(default_factory=list)
    origins: list[int] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value or value.get("type") in _ITEM_TYPES)


def plain_chat(given: list[Any], field: str, *, stored: bool = False) -> PlainChat:
    """Convert messages to the plain form.

    A `stored` chat comes from a file, not from a request. Its blocks may have been saved as text, and tool arguments
    that are not JSON are an error, so that damage does not pass unseen.
    """
    chat = PlainChat()
    for index, value in enumerate(given):
        place = f"{field}[{index}]"
        message = _with_role(object_in(value, place), place, chat)
        if stored:
            message = _as_stored(message)
        for plain in _split(message, place, chat, stored):
            if "tool_calls" in plain and plain["tool_calls"] is not None:
                plain["tool_calls"] = plain_calls(plain["tool_calls"] or [], f"{place}.tool_calls", strict=stored)
            chat.messages.append(plain)
            chat.origins.append(index)
    return chat


def _with_role(message: Message, field: str, chat: PlainChat) -> Message:
    """Return a copy of the message that has a `role`, converting ShareGPT's messages and Responses API items."""
    if message.get("role") is None and message.get("from") is not None:
        return _from_sharegpt(message, field)
    if message.get("role") is None and message.get("type") in _ITEM_TYPES:
        message = _from_item(message, field, chat)
    elif not isinstance(message.get("role"), str):
        raise InvalidRequest(f"{field}.role must be a text, but found {brief(message.get('role'))}")
    if message.get("type") in ("message", "item") and message["role"] == "assistant":
        return _joined_to_turn(message, chat)
    return dict(message)


def _from_sharegpt(message: Message, field: str) -> Message:
    """Convert a ShareGPT message, which has `from` and `value` in place of `role` and `content`."""
    speaker = message["from"]
    if not isinstance(speaker, str) or speaker.lower() not in _SHAREGPT_ROLES:
        raise InvalidRequest(f"{field}.from is {brief(speaker)}, which is none of {', '.join(_SHAREGPT_ROLES)}")
    if "value" not in message and "tool_calls" not in message:
        raise InvalidRequest(f"{field} has `from`, and no `value`")
    plain = {key: value for key, value in message.items() if key not in ("from", "value")}
    plain |= {"role": _SHAREGPT_ROLES[speaker.lower()], "content": message.get("value")}
    if speaker == "function_call":
        calls = decoded(plain["content"], f"{field}.value")
        functions = calls if isinstance(calls, list) else [calls]
        plain |= {"content": "", "tool_calls": [{"type": "function", "function": each} for each in functions]}
    return plain


def _from_item(item: Message, field: str, chat: PlainChat) -> Message:
    """Convert an item of the Responses API that has no role: a tool call, its output, or reasoning."""
    if item["type"] == "function_call_output":
        return result_of(item.get("call_id"), item.get("output"), f"{field}.output")
    message: Message = {"type": "item", "role": "assistant", "content": ""}
    if item["type"] == "function_call":
        return message | {"tool_calls": [call_of(item.get("call_id"), item.get("name"), item.get("arguments"))]}
    key = "content" if item.get("content") else "summary"
    parts = item.get(key)
    if not isinstance(parts, list) or not parts:
        chat.ignored.append(f"{field} (redacted reasoning)")
        return message
    texts = [text_in(object_in(part, f"{field}.{key}"), "text", f"{field}.{key}") for part in parts]
    return message | {"reasoning_content": "\n\n".join(texts)}


def _joined_to_turn(message: Message, chat: PlainChat) -> Message:
    """Merge an assistant's item with the assistant message before it, which is then removed from `chat`.

    The Responses API writes one turn as several items: its reasoning, its text, and each of its calls. Two items that
    both have text, or both have reasoning, stay apart.
    """
    message = {key: message[key] for key in ("role", "content", "reasoning_content", "tool_calls") if key in message}
    earlier = chat.messages[-1] if chat.messages else {}
    clashes = any(message.get(key) and earlier.get(key) for key in ("content", "reasoning_content"))
    if earlier.get("role") != "assistant" or clashes:
        return message
    chat.messages.pop()
    chat.origins.pop()
    calls = [*(earlier.get("tool_calls") or []), *message.get("tool_calls", [])]
    return earlier | {key: value for key, value in message.items() if value} | ({"tool_calls": calls} if calls else {})


def _as_stored(message: Message) -> Message:
    """Undo the changes that only logs and datasets make to a message, in place."""
    content = message.get("content")
    if isinstance(content, str) and content.startswith("[{"):
        with suppress(InvalidRequest):
            blocks = decoded(content, "content")
            if all(isinstance(block, dict) and block.get("type") in BLOCK_TYPES for block in blocks):
                message["content"] = blocks
    if isinstance(message.get("refusal"), str) and not content:
        message["content"] = message.pop("refusal")
    if message.get("function_call") and not message.get("tool_calls"):
        message["tool_calls"] = [{"type": "function", "function": message.pop("function_call")}]
    if (role := message["role"].strip().lower()) in ("system", "user", "assistant", "tool"):
        message["role"] = role
    if message["role"] == "function":
        message["role"] = "tool"
    # Inspect names the tool in `function`, and shows the model an error in place of the result.
    if message["role"] == "tool" and isinstance(message.get("function"), str):
        message["name"] = message.pop("function")
    if message["role"] == "tool" and isinstance(message.get("error"), dict):
        message["content"] = f"Error: {message.pop('error').get('message')}"
    if message.get("content") is None and message.get("tool_calls"):
        message["content"] = ""
    return message


def _split(message: Message, field: str, chat: PlainChat, stored: bool) -> list[Message]:
    """Turn a message with a list of blocks into plain messages.

    Anthropic puts tools' results in the user's turn, and each of those becomes a message of its own.
    """
    blocks = message.get("content")
    if isinstance(blocks, str | None):
        return [message]
    if not isinstance(blocks, list):
        raise InvalidRequest(f"{field}.content must be a text or a list of parts, but found {brief(blocks)}")
    content = content_of(blocks, f"{field}.content")
    chat.ignored += content.ignored
    own = _with_content(message, content, field, stored)
    if message["role"] == "assistant":
        return [own, *content.results]
    return [*content.results, own] if content.texts or not content.results else content.results


def _with_content(message: Message, content: Content, field: str, stored: bool) -> Message:
    own = message | {"content": content.parts or ""}
    if content.reasoning:
        own["reasoning_content"] = "\n\n".join(content.reasoning)
    if content.calls:
        earlier = plain_calls(message.get("tool_calls") or [], f"{field}.tool_calls", strict=stored)
        own["tool_calls"] = [*earlier, *content.calls]
    return own
