"""Render a model's chat template as transformers does. Messages are only ever data, and never run as templates."""

import bisect
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from os.path import commonprefix
from types import SimpleNamespace
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox, utils

from lensport.errors import InvalidRequest, brief, first_line

Message = Mapping[str, Any]
# To continue a message, this mark is put after it and the rendered text is cut there. It is transformers' own mark, so
# that a template which measures or cuts a message sees the same text.
_CUT = "CONTINUE_FINAL_MESSAGE_TAG "
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_OWN_VARIABLES = ("messages", "tools", "documents", "add_generation_prompt", "continue_final_message", "chat_template")


@dataclass(frozen=True, slots=True)
class Chat:
    """A conversation and how to render it, as the arguments of transformers' `apply_chat_template`.

    If neither flag is set, a final assistant message is continued, and otherwise a new assistant turn is opened.
    """

    messages: Sequence[Message]
    tools: list[dict[str, Any]] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    @property
    def continues(self) -> bool:
        """Whether the final message is left open, for the model to go on with."""
        if self.continue_final_message is not None:
            return self.continue_final_message
        return self.add_generation_prompt is None and self.messages[-1]["role"] == "assistant"

    @property
    def opens_a_turn(self) -> bool:
        """Whether the text ends with the header of a new assistant turn."""
        return not self.continues if self.add_generation_prompt is None else self.add_generation_prompt

    def closed(self) -> "Chat":
        """Return the same chat with its last turn closed, and no new one opened."""
        return replace(self, add_generation_prompt=False, continue_final_message=False)


class ChatTemplate:
    """A compiled Jinja template. It runs in a sandbox, since it comes with the model and may be anyone's."""

    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            raise_exception=_raise,
            strftime_now=lambda form: datetime.now().strftime(form),
            dict=_DictMaker(fromkeys=lambda *args: dict.fromkeys(*args)),
            namespace=_Namespace,
        )
        self._source = source
        self._template = environment.from_string(source)
        self._special_tokens = special_tokens
        self._reserved = {*_OWN_VARIABLES, *special_tokens, *environment.globals}

    def mentions(self, text: str) -> bool:
        """Whether the template's source holds this text, such as a tag or the name of a variable."""
        return text in self._source

    def render(self, chat: Chat) -> str:
        """Return the text that the model reads for this chat."""
        if chat.continues and chat.opens_a_turn:
            raise InvalidRequest("continue_final_message and add_generation_prompt can't both be true")
        if taken := sorted(self._reserved & set(chat.variables)):
            raise InvalidRequest(f"chat_template_kwargs can't replace the template's own {brief(taken[0])}")
        messages = [_normalized(message) for message in chat.messages]
        if not chat.continues:
            return self._render(messages, chat)
        final = _mark_end(messages[-1])
        rendered = self._render(messages, chat)
        before, found, after = rendered.rpartition(_CUT.strip())
        if not found or final.strip() not in rendered or "content" not in self._source:
            raise InvalidRequest("this model's chat template drops or changes the final message, so it can't continue")
        # A template that trimmed the mark's trailing space would have trimmed the message's too.
        return before if after.startswith(" ") else before.rstrip()

    def first_refused(self, chat: Chat, error: InvalidRequest) -> int | None:
        """Find the message that causes a rendering error, or return None if no single message does.

        It is the last message of the shortest start of the chat that gives the same error, which is found by bisection.
        """

        def gives_error(messages: Sequence[Message]) -> bool:
            try:
                self.render(replace(chat, messages=messages).closed())
            except InvalidRequest as other:
                return str(other) == str(error)
            return False

        if not gives_error(chat.messages) or gives_error([{"role": "user", "content": "Hello"}]):
            return None
        indices = range(len(chat.messages))
        return bisect.bisect_left(indices, True, key=lambda last: gives_error(chat.messages[: last + 1]))

    def closed_length(self, chat: Chat, rendered: str) -> int:
        """Count the rendered characters that belong to closed turns, and not to one that is opened or continued."""
        messages = chat.messages[:-1] if chat.continues else chat.messages
        try:
            closed = self.render(replace(chat, messages=messages).closed())
        except InvalidRequest:
            return 0
        return len(commonprefix([closed, rendered]))  # noqa: RUF071

    def unread(self, chat: Chat, rendered: str) -> list[str]:
        """List the parts of the chat that the template ignores, as paths such as `chat[2].name`.

        A key is ignored if the template's source never names it. A template might still loop over a message's keys, so
        those count only if leaving them out gives the same text.
        """
        names = set(re.findall(r"\w+", self._source)) | {"role", "content"}
        names |= set(REASONING_KEYS) if names & {"thinking", "reasoning_content"} else set()
        paths = [f"chat_template_kwargs.{key}" for key in chat.variables if key not in names]
        if chat.tools and "tools" not in names:
            paths.append("tools")
        keys = [
            f"chat[{index}].{key}"
            for index, message in enumerate(chat.messages)
            for key, value in message.items()
            if key not in names and value is not None
        ]
        if keys:
            plain = [{key: value for key, value in message.items() if key in names} for message in chat.messages]
            with suppress(InvalidRequest):
                paths += keys if self.render(replace(chat, messages=plain)) == rendered else []
        return paths

    def _render(self, messages: list[dict[str, Any]], chat: Chat) -> str:
        own = {"messages": messages, "tools": chat.tools, "documents": None, "add_generation_prompt": chat.opens_a_turn}
        try:
            return self._template.render({**self._special_tokens, **chat.variables, **own})
        except Exception as error:  # A template can fail in any way on roles that it doesn't expect.
            raise InvalidRequest(f"the model's chat template refused this chat: {first_line(error)}") from error


def _normalized(message: Message) -> dict[str, Any]:
    """Drop a message's null keys, and put its reasoning under both names that templates read, as transformers does."""
    kept = {key: value for key, value in message.items() if value is not None}
    reasoning = [kept[key] for key in REASONING_KEYS if key in kept]
    return {"thinking": reasoning[0], **kept, "reasoning_content": reasoning[0]} if reasoning else kept


def _mark_end(message: dict[str, Any]) -> str:
    """Append the mark to the message's last text, in place, and return that text as it was."""
    content = message.get("content")
    if isinstance(content, str):
        message["content"] = content + _CUT
        return content
    if not content:
        raise InvalidRequest("the final message has no text to continue; send continue_final_message: false")
    *earlier, last = content
    message["content"] = [*earlier, {**last, "text": last["text"] + _CUT}]
    return str(last["text"])


class _DictMaker(SimpleNamespace):
    """The `dict` that templates get. The real class would give them methods that can change any dictionary."""

    def __call__(self, *args: Any, **items: Any) -> dict[Any, Any]:
        return dict(*args, **items)


class _Namespace(utils.Namespace):
    """Jinja's `namespace`, except that it refuses names with a leading underscore, which could pose as Python's own."""

    def __init__(self, /, *args: Any, **items: Any) -> None:
        utils.Namespace.__init__(self)
        for name, value in dict(*args, **items).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.exceptions.SecurityError(f"a namespace can't hold {name!r}")
        utils.Namespace.__setitem__(self, name, value)


class _GenerationTag(ext.Extension):
    """Accepts the `{% generation %}` tag, which marks the assistant's text for training and changes nothing here."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
