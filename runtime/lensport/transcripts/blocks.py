"""Read a message whose content is a list of typed blocks, as Anthropic, Inspect and OpenAI write it."""

from dataclasses import dataclass, field
from typing import Any

from lensport.errors import InvalidRequest, brief
from lensport.transcripts.tools import call_of, object_in

# For each type of block that holds text, this is the key of that text.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING = ("thinking", "redacted_thinking", "reasoning")
_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
_RESULTS = ("tool_result", "mcp_tool_result")
BLOCK_TYPES = (*_TEXT_KEYS, *_REASONING, *_CALLS, *_RESULTS)


@dataclass(slots=True)
class Content:
    """The blocks of one message, sorted by kind. `results` are messages of the role `tool`."""

    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)

    @property
    def parts(self) -> list[dict[str, str]]:
        """The texts as a plain message's list of parts."""
        return [{"type": "text", "text": text} for text in self.texts]


def content_of(blocks: list[Any], field: str) -> Content:
    """Sort a message's blocks by kind. Here and throughout the package, `field` is the path to name in an error."""
    content = Content()
    for index, value in enumerate(blocks):
        place = f"{field}[{index}]"
        block = object_in(value, place)
        kind = block.get("type")
        if kind not in BLOCK_TYPES:
            raise InvalidRequest(f"{place} has the type {brief(kind)}; only text, reasoning and tool use can be read")
        if kind in _TEXT_KEYS:
            content.texts.append(text_in(block, _TEXT_KEYS[kind], place))
        elif kind in _REASONING:
            _add_reasoning(content, block, place)
        elif kind in _CALLS:
            _add_call(content, block)
        else:
            content.results.append(result_of(block.get("tool_use_id"), block.get("content"), f"{place}.content"))
    return content


def result_of(call_id: Any, output: Any, field: str) -> dict[str, Any]:
    """Build the message for a tool's result. `output` is a text, or a list of text blocks."""
    text = "".join(content_of(output, field).texts) if isinstance(output, list) else output
    return {"role": "tool", "tool_call_id": call_id, "content": text or ""}


def text_in(block: dict[str, Any], key: str, field: str) -> str:
    """Return the block's value for `key`, which must be a text."""
    text = block.get(key)
    if not isinstance(text, str):
        raise InvalidRequest(f"{field}.{key} must be a text, but found {brief(text)}")
    return text


def _add_reasoning(content: Content, block: dict[str, Any], field: str) -> None:
    """Add a block of reasoning. Redacted reasoning is encrypted, so it is only noted as ignored."""
    if block["type"] == "redacted_thinking" or block.get("redacted"):
        content.ignored.append(f"{field} (redacted reasoning)")
    else:
        content.reasoning.append(text_in(block, block["type"], field))


def _add_call(content: Content, block: dict[str, Any]) -> None:
    """Add a tool call, and its result if that is in the same block, as Inspect has it for a provider's own tools."""
    content.calls.append(call_of(block.get("id"), block.get("name"), block.get("input", block.get("arguments"))))
    if block.get("result") is not None:
        content.results.append(result_of(block.get("id"), block.get("error") or block["result"], "result"))
