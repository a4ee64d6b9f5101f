"""The fields of OpenAI's requests: those that lensport honours, those that change nothing, and those it refuses."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from lensport.errors import InvalidRequest, brief
from lensport_schemas.descriptions import doc

_Count = Annotated[int, Meta(ge=0, le=2**53 - 1)]

# These are about billing, storage or speed, and never change an answer.
_HARMLESS = (
    *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)
# lensport can't honour these, so it takes only the values at which they do nothing. The later ones are vLLM's.
_NEUTRAL_VALUES: dict[str, list[Any]] = {
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "verbosity": ["medium"],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "best_of": [1],
    "suffix": [""],
    "echo": [False],
    "top_k": [0, -1],
    "min_p": [0],
    "repetition_penalty": [1],
    "length_penalty": [1],
    "min_tokens": [0],
    "stop_token_ids": [[]],
    "ignore_eos": [False],
    "use_beam_search": [False],
    "include_stop_str_in_output": [False],
    "skip_special_tokens": [True],
}


class BadField(InvalidRequest):
    """A refusal that names the field at fault, as OpenAI's `param` does, and may have one of OpenAI's codes."""

    def __init__(self, param: str | None, message: str, openai_code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.openai_code = openai_code


class StreamOptions(Struct, frozen=True):
    """Settings for a streamed answer."""

    include_usage: Annotated[bool | None, doc("End the stream with a chunk that has `usage`.")] = None


class SharedFields(Struct, frozen=True, kw_only=True):
    """The fields that both routes take. A field that is null counts as left out."""

    model: Annotated[str | None, doc("Any name. The server's one model answers, and names itself.")] = None
    max_tokens: Annotated[
        _Count | None,
        doc("The most tokens to generate. By default 16 for a text, and what fits for a chat."),
    ] = None
    temperature: Annotated[float, Meta(ge=0), doc("0 takes the likeliest token.")] = 1.0
    top_p: Annotated[
        float, Meta(ge=0, le=1), doc("Sample from the likeliest tokens that hold this much probability.")
    ] = 1.0
    seed: Annotated[int | None, doc("Makes sampling repeatable.")] = None
    stop: Annotated[str | list[str] | None, doc("Texts that end the answer, and are not sent.")] = None
    n: Annotated[int, Meta(ge=1), doc("How many choices to generate for each prompt.")] = 1
    stream: Annotated[bool, doc("Send the answer as server-sent events.")] = False
    stream_options: Annotated[StreamOptions | None, doc("Settings for a streamed answer.")] = None
    cache_salt: Annotated[str | None, doc("Requests share a cached prefix only if this is the same, as in vLLM.")] = (
        None
    )


class ChatCompletionRequest(SharedFields, frozen=True, kw_only=True):
    """The body of `POST /v1/chat/completions`."""

    messages: Annotated[list[dict[str, Any]], Meta(min_length=1), doc("The chat so far.")]
    max_completion_tokens: Annotated[_Count | None, doc("The newer name of `max_tokens`.")] = None
    logprobs: Annotated[bool, doc("Give each generated token's log-probability.")] = False
    top_logprobs: Annotated[_Count | None, doc("Also give this many of the likeliest tokens.")] = None
    tools: Annotated[list[dict[str, Any]] | None, doc("Functions, for the chat template.")] = None
    tool_choice: Annotated[
        str | dict[str, Any], doc("`auto`, or `none`, which leaves the tools out of the prompt.")
    ] = "auto"
    parallel_tool_calls: Annotated[bool, doc("If false, the answer ends with its first call.")] = True
    reasoning_effort: Annotated[str | None, doc("Goes to a chat template that reads it.")] = None
    chat_template_kwargs: Annotated[
        dict[str, Any] | None, doc("Variables for the chat template, such as `enable_thinking`.")
    ] = None
    add_generation_prompt: Annotated[bool | None, doc("Open a new turn of the assistant's.")] = None
    continue_final_message: Annotated[
        bool | None, doc("Go on with the last message. By default, if it is the assistant's.")
    ] = None


class CompletionRequest(SharedFields, frozen=True, kw_only=True):
    """The body of `POST /v1/completions`."""

    prompt: Annotated[str | list[str | _Count | list[_Count]], doc("A text, token ids, or a list of either.")]
    echo: Annotated[bool, doc("Start the answer with the prompt, and its log-probabilities.")] = False
    logprobs: Annotated[
        _Count | None, doc("Give each token's log-probability, and this many of the likeliest tokens.")
    ] = None


def honoured_fields(body: Any, kind: type[SharedFields]) -> dict[str, Any]:
    """The body's fields that `kind` has. Any other is refused by name, unless it can't change the answer."""
    if not isinstance(body, dict):
        raise InvalidRequest(f"the body must be a JSON object, not {brief(body)}")
    given = {key: value for key, value in body.items() if value is not None}
    for key, value in given.items():
        if key in kind.__struct_fields__ or key in _HARMLESS or value in _NEUTRAL_VALUES.get(key, []):
            continue
        if key == "best_of" and value == given.get("n"):
            continue
        if key in _NEUTRAL_VALUES:
            cause = f"lensport can't honour {key} = {brief(value)}; leave it out"
        else:
            cause = f"this route does not take the field {brief(key)}, which might change the answer; leave it out"
        raise BadField(key[:80], cause, "unsupported_parameter")
    return {key: value for key, value in given.items() if key in kind.__struct_fields__}
