"""The types of OpenAI's responses, as far as lensport fills them in. The OpenAPI document is generated from them."""

from typing import Annotated

from msgspec import UNSET, Struct, UnsetType

from lensport.monitoring.alerts import Alert
from lensport_schemas.descriptions import doc

_Index = Annotated[int, doc("The choice's index: its prompt's index times `n`, plus its own.")]
_FinishReason = Annotated[
    str | None, doc("`stop`, `length`, `tool_calls`, or `content_filter` if a monitor ended the answer.")
]


class TopLogprob(Struct):
    """A token with its log-probability at temperature 1."""

    token: Annotated[str, doc("Its text, or `bytes:` and escapes if it is part of a character.")]
    logprob: Annotated[float, doc("The natural logarithm of its probability.")]
    bytes: Annotated[list[int], doc("Its exact bytes.")]


class ChatTokenLogprob(TopLogprob):
    """A generated token."""

    top_logprobs: Annotated[list[TopLogprob], doc("The likeliest tokens in its place, best first.")]


class ChatLogprobs(Struct):
    """The log-probabilities of a chat's answer."""

    content: Annotated[list[ChatTokenLogprob], doc("Each token, with those of reasoning and calls.")]


class TextLogprobs(Struct):
    """The log-probabilities of a text completion, with an entry in each list for each token."""

    tokens: Annotated[list[str], doc("The tokens' texts.")]
    token_logprobs: Annotated[list[float | None], doc("Null for a prompt's first token.")]
    top_logprobs: Annotated[
        list[dict[str, float] | None], doc("The likeliest tokens in its place, and the token itself.")
    ]
    text_offset: Annotated[list[int], doc("Where each token starts in the choice's text.")]


class CalledFunction(Struct):
    """The function that a tool call names."""

    name: Annotated[str, doc("The function's name.")]
    arguments: Annotated[str, doc("Its arguments, as the text of a JSON object.")]


class AnswerToolCall(Struct):
    """A tool call. A stream sends it whole, in one chunk."""

    id: Annotated[str, doc("The `tool_call_id` for the message with its result.")]
    type: Annotated[str, doc("Always `function`.")]
    function: Annotated[CalledFunction, doc("What is called.")]
    index: Annotated[int | UnsetType, doc("In a stream, its place among the calls.")] = UNSET


class AnswerMessage(Struct):
    """The assistant's answer, or in a stream what is added to it."""

    role: Annotated[str | UnsetType, doc("Always `assistant`. A stream says so once.")] = UNSET
    content: Annotated[str | UnsetType | None, doc("Its text, or null if it only calls tools.")] = UNSET
    reasoning_content: Annotated[str | UnsetType, doc("The model's reasoning.")] = UNSET
    tool_calls: Annotated[list[AnswerToolCall] | UnsetType, doc("The tools that it calls.")] = UNSET


class ChatChoice(Struct, kw_only=True):
    """One answer to a chat."""

    index: _Index
    message: Annotated[AnswerMessage | UnsetType, doc("The whole answer.")] = UNSET
    delta: Annotated[AnswerMessage | UnsetType, doc("In a stream, what is added to it.")] = UNSET
    logprobs: Annotated[ChatLogprobs | None, doc("Null unless they were asked for.")] = None
    finish_reason: _FinishReason = None


class TextChoice(Struct, kw_only=True):
    """One continuation of a prompt."""

    index: _Index
    text: Annotated[str, doc("Its text, or in a stream what is added to it.")]
    logprobs: Annotated[TextLogprobs | None, doc("Null unless they were asked for.")] = None
    finish_reason: _FinishReason = None


class PromptTokensDetails(Struct):
    """More about the prompts' tokens."""

    cached_tokens: Annotated[int, doc("Those that came from the prefix cache.")]


class Usage(Struct):
    """The tokens that a request took."""

    prompt_tokens: Annotated[int, doc("The prompts' tokens, counted once however large `n` is.")]
    completion_tokens: Annotated[int, doc("The tokens of all choices, with any EOS.")]
    total_tokens: Annotated[int, doc("The sum of the two.")]
    prompt_tokens_details: Annotated[PromptTokensDetails, doc("More about the prompts' tokens.")]


class Extension(Struct):
    """What lensport adds to a response."""

    alerts: Annotated[list[Alert], doc("The monitor's alerts, by choice and then by position.")]
    ignored: Annotated[list[str] | UnsetType, doc("The request's fields that had no effect.")] = UNSET


class _Response(Struct, kw_only=True):
    id: Annotated[str, doc("The same in every chunk of a stream.")]
    object: Annotated[str, doc("`chat.completion`, `chat.completion.chunk` or `text_completion`.")]
    created: Annotated[int, doc("When the request came, in seconds since 1970.")]
    model: Annotated[str, doc("The model that answered.")]
    system_fingerprint: Annotated[str, doc("The bundle's digest.")]
    usage: Annotated[Usage | None, doc("In a stream, null except in the chunk that is asked for.")] = None
    lensport: Annotated[Extension | UnsetType, doc("A stream's chunk has it only if it has something to report.")] = (
        UNSET
    )


class ChatCompletion(_Response, kw_only=True):
    """The answer of `POST /v1/chat/completions`, or one chunk of its stream."""

    choices: Annotated[list[ChatChoice], doc("The answers. A chunk has at most one.")]


class TextCompletion(_Response, kw_only=True):
    """The answer of `POST /v1/completions`, or one chunk of its stream."""

    choices: Annotated[list[TextChoice], doc("The continuations. A chunk has at most one.")]


class ServedModel(Struct):
    """The model that a server runs."""

    id: Annotated[str, doc("Its name.")]
    object: Annotated[str, doc("Always `model`.")]
    created: Annotated[int, doc("When the server started, in seconds since 1970.")]
    owned_by: Annotated[str, doc("Always `lensport`.")]
    max_model_len: Annotated[int, doc("The most tokens in a sequence, under vLLM's name.")]


class ModelList(Struct):
    """The answer of `GET /v1/models`."""

    object: Annotated[str, doc("Always `list`.")]
    data: Annotated[list[ServedModel], doc("The server's one model.")]


class ErrorDetails(Struct):
    """What went wrong."""

    message: Annotated[str, doc("The cause, and what to do about it.")]
    type: Annotated[str, doc("`invalid_request_error` or `server_error`.")]
    param: Annotated[str | None, doc("The field at fault.")]
    code: Annotated[str, doc("OpenAI's code, such as `context_length_exceeded`, or else lensport's.")]


class ErrorResponse(Struct):
    """The body of a refusal, or the last event of a stream that has failed."""

    error: Annotated[ErrorDetails, doc("What went wrong.")]
