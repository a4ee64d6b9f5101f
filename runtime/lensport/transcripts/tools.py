"""Convert tools and tool calls to the form that transformers documents, and that chat templates expect."""

from contextlib import suppress
from typing import Any

from lensport.errors import InvalidRequest, brief
from lensport.transcripts.encoded import decoded


def plain_tools(value: Any, field: str) -> list[dict[str, Any]]:
    """Return each tool as `{"type": "function", "function": {"name", "description", "parameters"}}`."""
    tools = decoded(value, field)
    if not isinstance(tools, list):
        raise InvalidRequest(f"{field} must be a list of tools, but found {brief(tools)}")
    return [_plain_tool(object_in(tool, f"{field}[{index}]")) for index, tool in enumerate(tools)]


def _plain_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Nest a function's name and schema, which Anthropic, Inspect and the Responses API put at the top level."""
    schema = tool.get("input_schema", tool.get("parameters"))
    if schema is None or "function" in tool:
        return tool
    function = {key: tool[key] for key in ("name", "description") if tool.get(key) is not None}
    return {"type": "function", "function": function | {"parameters": decoded(schema, "a tool's parameters")}}


def plain_calls(value: Any, field: str, *, strict: bool) -> list[dict[str, Any]]:
    """Return each call with its arguments as an object. Unless `strict`, arguments that are not JSON stay as text."""
    calls = decoded(value, field)
    if not isinstance(calls, list):
        raise InvalidRequest(f"{field} must be a list of tool calls, but found {brief(calls)}")
    return [_plain_call(call, f"{field}[{index}]", strict) for index, call in enumerate(calls)]


def call_of(call_id: Any, name: Any, arguments: Any) -> dict[str, Any]:
    """Build a tool call in the plain form."""
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return call if call_id is None else {"id": call_id, **call}


def _plain_call(value: Any, field: str, strict: bool) -> dict[str, Any]:
    call = object_in(value, field)
    function = call.get("function")
    if isinstance(function, str) and "arguments" in call:
        # Inspect's `function` is the name alone.
        call = call_of(call.get("id"), function, call["arguments"])
    elif isinstance(custom := call.get("custom"), dict):
        # OpenAI's custom tools take free text.
        call = call_of(call.get("id"), custom.get("name"), {"input": custom.get("input")})
    elif function is None:
        return _with_parsed_arguments(call, field, strict)
    field = f"{field}.function"
    return call | {"function": _with_parsed_arguments(object_in(call["function"], field), field, strict)}


def _with_parsed_arguments(function: dict[str, Any], field: str, strict: bool) -> dict[str, Any]:
    arguments = function.get("arguments")
    if not isinstance(arguments, str):
        return function
    with suppress(*(() if strict else (InvalidRequest,))):
        return function | {"arguments": object_in(arguments.strip() or "{}", f"{field}.arguments")}
    return function


def object_in(value: Any, field: str) -> dict[str, Any]:
    """Return a value that must be an object, decoding it first if it was saved as text."""
    found = decoded(value, field)
    if not isinstance(found, dict):
        raise InvalidRequest(f"{field} must be an object, but found {brief(value)}")
    return found
