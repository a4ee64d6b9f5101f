"""What a client sends: the published request of `blah-lens-http/1`, and our extensions to it."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

Natural = Annotated[int, Meta(ge=0, le=2**53 - 1)]
Positive = Annotated[int, Meta(gt=0, le=2**53 - 1)]
Name = Annotated[str, Meta(min_length=1)]
Mode = Literal["jacobian", "logit"]
MODES: tuple[Mode, Mode] = ("jacobian", "logit")


class TextPart(Struct, frozen=True):
    type: Literal["text"]
    text: str


class ChatMessage(Struct, frozen=True):
    """Any other keys, such as `reasoning_content` and `tool_calls`, reach the template too."""

    role: Name
    content: str | list[TextPart] | None = None


class _Edit(Struct, frozen=True, kw_only=True, tag_field="kind"):
    sites: Annotated[list[str], Meta(min_length=1)]
    token_id: Natural
    positions: list[Natural] | None = None


class Steer(_Edit, frozen=True, kw_only=True, tag="steer"):
    """`h + strength * norm(h) * v`, for the token's unit direction `v`."""

    strength: float


class Ablate(_Edit, frozen=True, tag="ablate"):
    """`h - (h . v) v`, for the token's unit direction `v`."""


class Swap(_Edit, frozen=True, kw_only=True, tag="swap"):
    """Give each of two tokens' directions the coordinate that the other has in an unedited pass."""

    with_token_id: Natural


Intervention = Steer | Ablate | Swap


class AnalyzeRequest(Struct, frozen=True, kw_only=True):
    """Exactly one of `prompt`, `chat` and `input_token_ids` is given."""

    prompt: str | None = None
    chat: list[ChatMessage] | None = None
    input_token_ids: list[Natural] | None = None
    max_new_tokens: Natural = 64
    temperature: Annotated[float, Meta(ge=0)] = 0.0
    top_k: Positive = 8
    modes: Annotated[list[Mode], Meta(min_length=1)] = field(default_factory=lambda: list(MODES))
    sites: list[str] | None = None
    filter_non_word_tokens: bool = False
    pinned_token_ids: list[Natural] | None = None
    seed: Natural | None = None
    logprobs: bool = False
    interventions: list[Intervention] | None = None
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


class TokenizeRequest(Struct, frozen=True):
    """Text to split into tokens, with no special tokens added. `bytes_base64` names a token that is no whole text."""

    text: str
    bytes_base64: bytes | None = None
