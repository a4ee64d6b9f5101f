"""A model's chat template, rendered as transformers renders it. Messages are data, never templates."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from lensport.errors import InvalidRequest, first_line
from lensport_schemas.requests import ChatMessage

_CUT = "LENSPORT_CONTINUES_HERE"


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_raise, strftime_now=lambda form: datetime.now().strftime(form))
        self._template = environment.from_string(source)
        self._special_tokens = special_tokens

    def prompt(self, messages: Sequence[ChatMessage]) -> str:
        """The text that the assistant continues: a new turn, or its own final message."""
        *earlier, last = messages
        if last.role != "assistant":
            return self.render(messages, generation_prompt=True)
        marked = ChatMessage(last.role, f"{last.content}{_CUT} ")
        before, found, after = self.render([*earlier, marked], generation_prompt=False).rpartition(_CUT)
        if not found:
            raise InvalidRequest("this model's chat template can't continue a final assistant message")
        # A template that trimmed the mark's trailing space would have trimmed the message's too.
        return before if after.startswith(" ") else before.rstrip()

    def render(self, messages: Sequence[ChatMessage], *, generation_prompt: bool) -> str:
        try:
            return self._template.render(
                messages=[{"role": message.role, "content": message.content} for message in messages],
                add_generation_prompt=generation_prompt,
                tools=None,
                documents=None,
                **self._special_tokens,
            )
        except Exception as error:  # A template can fail in any way on roles that it doesn't expect.
            raise InvalidRequest(f"the model's chat template refused this chat: {first_line(error)}") from error


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
