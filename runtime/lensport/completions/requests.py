"""Check a request to one of OpenAI's routes, and plan its answer.

Prompts and chats go through the same checker as those of `analyze`, so they get the same tokens and the same limits.
"""

import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from lensport.completions.fields import (
    BadField,
    ChatCompletionRequest,
    CompletionRequest,
    SharedFields,
    honoured_fields,
)
from lensport.completions.parsing.formats import answer_format
from lensport.completions.plan import SEEDS, Plan, Prompt
from lensport.engine.logprobs import LogprobsRequest
from lensport.engine.request import EngineRequest
from lensport.errors import InvalidRequest, brief
from lensport.monitoring.rules import usual_role
from lensport.service.body import typed
from lensport.service.requests import PreparedRequest
from lensport.service.service import Service
from lensport.text.chat import Chat
from lensport.transcripts.tools import plain_tools

_DEFAULT_COMPLETION_TOKENS = 16
# Where a template does not show which of its tokens open the answer, they are among this many last ones.
_OPENING_TOKENS = 8
# The checker's messages name the fields of `analyze`, which have other names here.
_OUR_NAMES = {
    r"\bchat(?=\[\d| has \d| has more| is empty)|(?<=\$\.)chat\b|(?<=`)chat(?=`)": "messages",
    r"^input_token_ids": "prompt",
    r"send `prompt` instead of `messages`": "use /v1/completions",
}


class CompletionChecker:
    """Turns request bodies into plans. It only tokenizes, and never runs the model."""

    def __init__(self, service: Service, *, max_choices: int, max_logprobs: int) -> None:
        self._service = service
        self._max_choices = max_choices
        self._max_logprobs = max_logprobs
        self._prompter = prompter = service.bundle.prompter
        self._vocabulary = vocabulary = prompter.vocabulary
        self._special_ids = frozenset(vocabulary.special_ids)
        self._eos_ids = frozenset(prompter.rules.eos_ids)
        self._format = answer_format(prompter)
        # Llama 2's and Mistral's tokenizers put a space before any text, and their decoders take it off again.
        self._adds_space = vocabulary.text_of(*prompter.text_ids("a")).startswith(" ")

    def chat(self, body: Any) -> Plan:
        given = honoured_fields(body, ChatCompletionRequest)
        with _in_openais_terms("messages"):
            request = typed(given, ChatCompletionRequest)
            # From `given`, since `typed` makes 8.0 an integer, and a template prints the two differently.
            messages = [_plain_message(message) for message in given["messages"]]
            tools = _offered_tools(request)
            chat = {
                "chat": messages,
                "tools": tools,
                "chat_template_kwargs": self._template_variables(request),
                "add_generation_prompt": request.add_generation_prompt,
                "continue_final_message": request.continue_final_message,
            }
            prepared = self._prepare(request, chat, _chat_max_tokens(request, self._service.checker.context))
        _require_all_read(prepared.ignored, messages)
        if request.top_logprobs and not request.logprobs:
            raise BadField("top_logprobs", "top_logprobs needs logprobs to be true")
        top = (request.top_logprobs or 0) if request.logprobs else None
        asked = self._with_logprobs(prepared.request, top, "top_logprobs", echo=False)
        opening = self._vocabulary.text_of(*asked.token_ids[asked.turn_end or -_OPENING_TOKENS :])
        markers = {self._vocabulary.id_of(marker.encode()) for marker in self._format.markers(bool(tools))}
        prompt = Prompt(
            request=asked,
            roles=[None if index is None else messages[index]["role"] for index in prepared.messages or []],
            hidden_ids=(self._special_ids - markers) | self._eos_ids,
            new_parser=lambda: self._format.parser(opening, tools),
            drops_space=self._adds_space and not _continues(request, messages),
        )
        ignored = [re.sub(r"^chat\[", "messages[", path) for path in prepared.ignored] + _strict_tools(tools)
        plan = self._plan(request, [prompt], ignored, is_chat=True)
        return replace(plan, single_call=not request.parallel_tool_calls)

    def completion(self, body: Any) -> Plan:
        with _in_openais_terms("prompt"):
            request = typed(honoured_fields(body, CompletionRequest), CompletionRequest)
            inputs = _prompts_in(request.prompt)
            self._require_few_choices(request.n * len(inputs))
            prompts = [self._text_prompt(request, each) for each in inputs]
        return self._plan(request, prompts, [], is_chat=False)

    def _text_prompt(self, request: CompletionRequest, given: str | list[int]) -> Prompt:
        """A text has no roles. Its tokens count as the user's, so that a concept with `roles` can't be bypassed."""
        max_tokens = _DEFAULT_COMPLETION_TOKENS if request.max_tokens is None else request.max_tokens
        key = "prompt" if isinstance(given, str) else "input_token_ids"
        asked = self._prepare(request, {key: given}, max_tokens).request
        echo = None
        if request.echo:
            echo = given if isinstance(given, str) else self._decoded(given)
        return Prompt(
            request=self._with_logprobs(asked, request.logprobs, "logprobs", echo=request.echo),
            roles=["user"] * len(asked.token_ids),
            hidden_ids=self._special_ids | self._eos_ids,
            echo=echo,
        )

    def _decoded(self, token_ids: list[int]) -> str:
        text = self._vocabulary.text_of(*(each for each in token_ids if each not in self._special_ids))
        return text.removeprefix(" ") if self._adds_space else text

    def _prepare(self, request: SharedFields, given: dict[str, Any], max_tokens: int) -> PreparedRequest:
        stops = [request.stop] if isinstance(request.stop, str) else request.stop or []
        sampling = {"temperature": request.temperature, "max_new_tokens": max_tokens, "stop": list(filter(None, stops))}
        prepared = self._service.prepare(given | sampling | {"sites": [], "cache_salt": request.cache_salt})
        if max_tokens and not prepared.request.max_new_tokens:
            limit = f"the context limit of {self._service.checker.context} tokens (max_context)"
            raise InvalidRequest(f"the prompt fills {limit}, which leaves no room for an answer")
        seed = secrets.randbelow(SEEDS) if request.seed is None else request.seed % SEEDS
        return replace(prepared, request=replace(prepared.request, seed=seed, top_p=request.top_p))

    def _template_variables(self, request: ChatCompletionRequest) -> dict[str, Any]:
        """`reasoning_effort` goes to a template that reads it. `none` can also switch thinking off."""
        variables, effort = request.chat_template_kwargs or {}, request.reasoning_effort

        def is_read(name: str) -> bool:
            return any(template.mentions(name) for template in self._prompter.templates.values())

        if effort == "none" and is_read("enable_thinking"):
            return {"enable_thinking": False} | variables
        if effort is not None and is_read("reasoning_effort"):
            return {"reasoning_effort": effort} | variables
        if effort in (None, "medium") or (effort == "none" and not self._format.reasons):
            return variables
        cause = f"this model's chat template has no setting for reasoning_effort = {brief(effort)}; leave it out"
        raise BadField("reasoning_effort", cause, "unsupported_parameter")

    def _with_logprobs(self, request: EngineRequest, top: int | None, name: str, *, echo: bool) -> EngineRequest:
        if top is None:
            return request
        if top > (limit := self._service.checker.limits.max_top_k):
            raise BadField(name, f"{name} is {top}, over the limit of {limit} (max_top_k)")
        return replace(request, token_logprobs=LogprobsRequest(first=1 if echo else len(request.token_ids), top=top))

    def _require_few_choices(self, count: int) -> None:
        if count > self._max_choices:
            limit = f"over the limit of {self._max_choices} (max_choices)"
            raise BadField("n", f"the request asks for {count} choices, n for each prompt, which is {limit}")

    def _plan(self, request: SharedFields, prompts: list[Prompt], ignored: list[str], *, is_chat: bool) -> Plan:
        self._require_few_choices(request.n * len(prompts))
        logprobs = request.n * sum(_most_logprobs(prompt.request) for prompt in prompts)
        if logprobs > self._max_logprobs:
            limit = f"over the limit of {self._max_logprobs} (max_logprobs); lower max_tokens, or send fewer prompts"
            raise BadField("logprobs", f"the answer could hold {logprobs} log-probabilities, which is {limit}")
        other_model = request.model not in (None, self._service.bundle.manifest.model.repo_id)
        return Plan(
            is_chat=is_chat,
            prompts=prompts,
            n=request.n,
            stream=request.stream,
            include_usage=bool(request.stream_options and request.stream_options.include_usage),
            ignored=["model", *ignored] if other_model else ignored,
        )


@contextmanager
def _in_openais_terms(input_name: str) -> Iterator[None]:
    """Give the checker's refusals the names of this route's fields, a `param`, and OpenAI's code if it has one."""
    try:
        yield
    except BadField:
        raise
    except InvalidRequest as error:
        message = str(error)
        for pattern, name in _OUR_NAMES.items():
            message = re.sub(pattern, name, message)
        if "(max_context)" in message:
            raise BadField(input_name, message, "context_length_exceeded") from error
        named = re.search(r"(?:`\$\.|required field `)(\w+)|^(stop|temperature|tools|chat_template_kwargs)\b", message)
        raise BadField((named[1] or named[2]) if named else input_name, message) from error


def _prompts_in(prompt: str | list[Any]) -> list[Any]:
    """Each prompt, as a text or a list of token ids."""
    if isinstance(prompt, str) or all(isinstance(each, int) for each in prompt):
        return [prompt]
    if any(isinstance(each, int) for each in prompt):
        raise BadField("prompt", "prompt mixes token ids with prompts; send one list of ids, or a list of prompts")
    return prompt


def _plain_message(message: dict[str, Any]) -> dict[str, Any]:
    """Clients send answers back with all their empty fields, which templates would take for filled ones."""
    plain = {key: value for key, value in message.items() if value is not None and value != []}
    if isinstance(plain.get("role"), str):
        plain["role"] = usual_role(plain["role"])
    elif "role" not in plain:
        raise BadField("messages", f"each of the messages needs a role, unlike {brief(message)}")
    plain.setdefault("content", plain.pop("refusal", ""))
    return plain


def _continues(request: ChatCompletionRequest, messages: list[dict[str, Any]]) -> bool:
    ending = {key: getattr(request, key) for key in ("add_generation_prompt", "continue_final_message")}
    return Chat(messages, **ending).continues


def _chat_max_tokens(request: ChatCompletionRequest, context: int) -> int:
    given = {count for count in (request.max_tokens, request.max_completion_tokens) if count is not None}
    if len(given) > 1:
        raise BadField("max_tokens", "max_tokens and max_completion_tokens differ; give only one of them")
    return given.pop() if given else context


def _offered_tools(request: ChatCompletionRequest) -> list[dict[str, Any]] | None:
    if request.tool_choice not in ("auto", "none"):
        cause = f"lensport can't force a tool call, as tool_choice = {brief(request.tool_choice)} asks"
        raise BadField("tool_choice", f"{cause}; send auto or none", "unsupported_parameter")
    return plain_tools(request.tools, "tools") if request.tools and request.tool_choice == "auto" else None


def _strict_tools(tools: list[dict[str, Any]] | None) -> list[str]:
    """Inspect marks every tool as strict, so that is reported and not refused. Nothing holds a call to its schema."""
    functions = [tool.get("function") for tool in tools or []]
    strict = [index for index, each in enumerate(functions) if isinstance(each, dict) and each.get("strict")]
    return [f"tools[{index}].function.strict" for index in strict]


def _require_all_read(ignored: list[str], messages: list[dict[str, Any]]) -> None:
    """The model must see the tools and each message. Only an earlier answer may be left out, as its reasoning is."""
    if "tools" in ignored:
        cause = "this model's chat template does not read tools, so the model would never see them; leave tools out"
        raise BadField("tools", cause, "unsupported_parameter")
    for index, message in enumerate(messages):
        if message["role"] != "assistant" and f"chat[{index}].content" in ignored:
            which = f"messages[{index}], of the role {brief(message['role'])}"
            raise BadField("messages", f"this model's chat template leaves out {which}, so the model would not see it")


def _most_logprobs(request: EngineRequest) -> int:
    asked = request.token_logprobs
    return 0 if asked is None else (len(request.token_ids) + request.max_new_tokens - asked.first) * (1 + asked.top)
