"""What a client sends: the published request of `blah-lens-http/1`, and our extensions to it."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

Natural = Annotated[int, Meta(ge=0, le=2**53 - 1)]
Positive = Annotated[int, Meta(gt=0, le=2**53 - 1)]
Position = Annotated[int, Meta(ge=-(2**53) + 1, le=2**53 - 1)]
Vector = list[float]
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


class _Edit(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="kind"):
    sites: Annotated[list[str], Meta(min_length=1)]
    positions: list[Position] | None = None


class _AlongDirection(_Edit, frozen=True, kw_only=True):
    """`v` is a token's direction, or `vector`, at unit length. Exactly one of the two is given."""

    token_id: Natural | None = None
    vector: Vector | None = None


class Steer(_AlongDirection, frozen=True, kw_only=True, tag="steer"):
    """`h + strength * norm(h) * v`"""

    strength: float


class Ablate(_AlongDirection, frozen=True, tag="ablate"):
    """`h - (h . v) v`"""


class Swap(_Edit, frozen=True, kw_only=True, tag="swap"):
    """Give each of two tokens' directions the coordinate that the other has in an unedited pass."""

    token_id: Natural
    with_token_id: Natural
    strength: float = 1.0


class Add(_Edit, frozen=True, kw_only=True, tag="add"):
    """`h + strength * vector`"""

    vector: Vector
    strength: float = 1.0


class Patch(_Edit, frozen=True, kw_only=True, tag="patch"):
    """At one site, the residual at each of `positions` becomes its vector."""

    vectors: list[Vector]


Intervention = Steer | Ablate | Swap | Add | Patch


class Concept(Struct, frozen=True, omit_defaults=True):
    """Something to score, in standard deviations above ordinary text. It has one of `terms`, `passages` and `vectors`.

    `terms` are words or phrases, of which the best counts. `passages` end where the concept is meant. `vectors` has a
    direction for each of some sites. With `sites`, it is scored only at those.
    """

    name: Annotated[str, Meta(min_length=1, max_length=256)]
    terms: list[str] | None = None
    passages: list[str] | None = None
    vectors: dict[str, Vector] | None = None
    sites: list[str] | None = None


class Input(Struct, frozen=True, kw_only=True):
    """Exactly one of `prompt`, `chat` and `input_token_ids` is given. The other fields go with `chat`."""

    prompt: str | None = None
    chat: list[ChatMessage] | None = None
    input_token_ids: list[Natural] | None = None
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


class Pass(Input, frozen=True, kw_only=True):
    """An input, with its edits, and the lens that reads it and gives tokens their directions.

    Requests share a cached prefix only if their `cache_salt` is the same.
    """

    lens: str | None = None
    interventions: list[Intervention] | None = None
    cache_salt: Annotated[str, Meta(max_length=256)] | None = None


class ActivationsRequest(Pass, frozen=True, kw_only=True):
    """A negative position counts from the prompt's end."""

    sites: list[str] | None = None
    read_positions: list[Position] | None = None
    read_from: Position | None = None


class AnalyzeRequest(ActivationsRequest, frozen=True, kw_only=True):
    max_new_tokens: Natural = 64
    temperature: Annotated[float, Meta(ge=0)] = 0.0
    top_k: Positive = 8
    modes: Annotated[list[Mode], Meta(min_length=1)] = field(default_factory=lambda: list(MODES))
    filter_non_word_tokens: bool = False
    pinned_token_ids: list[Natural] | None = None
    seed: Natural | None = None
    logprobs: bool = False
    probes: list[Vector] | None = None
    stop: Name | list[Name] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    concepts: list[Concept] | None = None
    concept_sites: list[str] | None = None


class DecomposeRequest(Pass, frozen=True, kw_only=True):
    site: str
    position: Position = -1
    k: Positive = 25


class DirectionRequest(Struct, frozen=True, kw_only=True):
    token_id: Natural
    site: str
    lens: str | None = None


class TokenizeRequest(Struct, frozen=True):
    """Text to split into tokens, with no special tokens added. `bytes_base64` names a token that is no whole text.

    The route also takes an `Input`, and then gives the tokens that `analyze` would read.
    """

    text: str
    bytes_base64: bytes | None = None


class TranscriptRequest(Struct, frozen=True):
    """One saved transcript as text, in the form of OpenAI, Anthropic, ShareGPT, TRL or Inspect."""

    text: str
