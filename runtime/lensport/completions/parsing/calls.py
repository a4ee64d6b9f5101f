"""The ways in which model families write a tool call. Each reader raises `ValueError` for text that is no call."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lensport.completions.parsing.parser import ToolCall, tool_call

Tools = list[dict[str, Any]]

# Models often put a real line break inside a string.
_JSON = json.JSONDecoder(strict=False)
_XML_FUNCTION = re.compile(r"<function=([^<>\n]+)>(.*)</function>", re.DOTALL)
_XML_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_GEMMA_QUOTE = '<|"|>'


@dataclass(frozen=True, slots=True, kw_only=True)
class CallSyntax:
    """Calls lie between `opening` and `closing`, or else run to the answer's end, and `read` parses that text.

    `inner` are the special tokens that it may hold. With `bare`, an answer that starts with `{` may be a call too.
    """

    opening: str
    closing: str | None
    read: Callable[[str, Tools], list[ToolCall]]
    inner: tuple[str, ...] = ()
    bare: bool = False


def _read_tagged(text: str, tools: Tools) -> list[ToolCall]:
    """Hermes, Qwen 2.5 and Qwen 3 write `{"name": ..., "arguments": ...}`. Qwen3-Coder and Qwen 3.5 write XML."""
    function = _XML_FUNCTION.fullmatch(text.strip())
    if function is None:
        found = _JSON.decode(text)
        return [_from_object({"arguments": {}} | found if isinstance(found, dict) else found)]
    name, rest = function[1], function[2].strip()
    arguments = {}
    while rest:
        if (parameter := _XML_PARAMETER.match(rest)) is None:
            raise ValueError("not a parameter")
        key, value = parameter.groups()
        arguments[key] = value if _takes_text(tools, name, key) else _as_value(value)
        rest = rest[parameter.end() :]
    return [tool_call(name, arguments)]


def _takes_text(tools: Tools, name: str, key: str) -> bool:
    """XML does not quote its values, so only the tool's schema can tell the number 7 from the text "7"."""
    for tool in tools:
        match tool:
            case {"function": {"name": str(own), "parameters": {"properties": dict(properties)}}} if own == name:
                return key not in properties or _allows_text(properties[key])
    return True


def _allows_text(schema: Any) -> bool:
    match schema:
        case {"type": str(kind)}:
            return kind == "string"
        case {"type": list(kinds)}:
            return "string" in kinds
        case {"anyOf": list(options)} | {"oneOf": list(options)}:
            return any(map(_allows_text, options))
    return False


def _as_value(text: str) -> Any:
    """A value that does not fit its type stays a text, so that the tool can say what is wrong with it."""
    try:
        return _JSON.decode(_PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        return text


def _read_llama(text: str, _tools: Tools) -> list[ToolCall]:
    """Llama 3 writes `{"name": ..., "parameters": ...}`, with a semicolon between two calls."""
    calls: list[ToolCall] = []
    rest = text.strip()
    while rest or not calls:
        found, end = _JSON.raw_decode(rest)
        calls.append(_from_object(found))
        rest = rest[end:].lstrip().removeprefix(";").lstrip()
    return calls


def _read_mistral(text: str, _tools: Tools) -> list[ToolCall]:
    """Older models write a JSON list of calls. Newer ones write `[TOOL_CALLS]name[ARGS]{...}` for each."""
    calls: list[ToolCall] = []
    for piece in text.split("[TOOL_CALLS]"):
        if piece.lstrip().startswith("["):
            calls += map(_from_object, _JSON.decode(piece))
        else:
            head, _, arguments = piece.partition("[ARGS]")
            calls.append(tool_call(head.partition("[CALL_ID]")[0].strip(), arguments))
    if not calls:
        raise ValueError("an empty list")
    return calls


def _read_gemma(text: str, _tools: Tools) -> list[ToolCall]:
    """Gemma 4 writes `call:name{key:<|"|>text<|"|>}`, which is JSON with bare keys and a token for the quote."""
    name, brace, rest = text.strip().removeprefix("call:").partition("{")
    pieces = (brace + rest).split(_GEMMA_QUOTE)
    pieces[0::2] = [re.sub(r"([{,]\s*)([^\s{}\[\],:\"]+)\s*:", r'\1"\2":', piece) for piece in pieces[0::2]]
    pieces[1::2] = map(json.dumps, pieces[1::2])
    return [tool_call(name, "".join(pieces))]


def _from_object(found: Any) -> ToolCall:
    match found:
        case {"name": name, "parameters": arguments} | {"name": name, "arguments": arguments}:
            return tool_call(name, arguments)
    raise ValueError("not a call")


# Each syntax, under a text that the chat templates which use it hold.
SYNTAXES = {
    "<tool_call>": CallSyntax(opening="<tool_call>", closing="</tool_call>", read=_read_tagged),
    "<|tool_call>": CallSyntax(opening="<|tool_call>", closing="<tool_call|>", read=_read_gemma, inner=(_GEMMA_QUOTE,)),
    "[TOOL_CALLS]": CallSyntax(opening="[TOOL_CALLS]", closing=None, read=_read_mistral, inner=("[ARGS]", "[CALL_ID]")),
    "Environment: ipython": CallSyntax(opening="<|python_tag|>", closing=None, read=_read_llama, bare=True),
}
