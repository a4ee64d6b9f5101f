"""What a client sends: the published request of `blah-lens-http/1`, and our extensions to it."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from lensport_schemas.descriptions import doc

Natural = Annotated[int, Meta(ge=0, le=2**53 - 1)]
Positive = Annotated[int, Meta(gt=0, le=2**53 - 1)]
Position = Annotated[int, Meta(ge=-(2**53) + 1, le=2**53 - 1)]
Vector = list[float]
Name = Annotated[str, Meta(min_length=1)]
Mode = Literal["jacobian", "logit"]
MODES: tuple[Mode, Mode] = ("jacobian", "logit")


class TextPart(Struct, frozen=True):
    """One part of a message whose content is a list."""

    type: Annotated[Literal["text"], doc("The kind of part. Only text is read.")]
    text: Annotated[str, doc("The part's text.")]


class ChatMessage(Struct, frozen=True):
    """One message of a chat. Any other keys, such as `reasoning_content` and `tool_calls`, reach the template too."""

    role: Annotated[Name, doc("Who is speaking, such as `system`, `user`, `assistant` or `tool`.")]
    content: Annotated[str | list[TextPart] | None, doc("What was said, as a text or a list of text parts.")] = None


class _Edit(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="kind"):
    """What every intervention has: the sites and positions at which it applies."""

    sites: Annotated[
        list[str], Meta(min_length=1), doc("The sites whose residuals are changed, such as `block.004.post`.")
    ]
    positions: Annotated[
        list[Position] | None,
        doc("The positions to change. A negative one counts from the prompt's end. The default is all but position 0."),
    ] = None


class _Controllable(_Edit, frozen=True, kw_only=True):
    """An intervention that can be turned into a control for itself."""

    control: Annotated[
        Natural | None, doc("A seed. With one, the edit makes a change of the same size in a random direction.")
    ] = None


class _AlongDirection(_Controllable, frozen=True, kw_only=True):
    """An intervention along a unit vector `v`. Give exactly one of `token_id` and `vector`."""

    token_id: Annotated[Natural | None, doc("The token whose direction is `v`.")] = None
    vector: Annotated[Vector | None, doc("A vector of your own, `[width]`. It is scaled to unit length.")] = None


class Steer(_AlongDirection, frozen=True, kw_only=True, tag="steer"):
    """Push the residual `h` along a direction `v`, to `h + strength * norm(h) * v`."""

    strength: Annotated[float, doc("How far to push, as a share of the residual's norm.")]


class Ablate(_AlongDirection, frozen=True, tag="ablate"):
    """Remove a direction `v` from the residual `h`, which leaves `h - (h . v) v`."""


class Swap(_Controllable, frozen=True, kw_only=True, tag="swap"):
    """Exchange two tokens: each one's direction gets the coordinate that the other has in an unedited pass."""

    token_id: Annotated[Natural, doc("The first of the two tokens.")]
    with_token_id: Annotated[Natural, doc("The token to exchange it with.")]
    strength: Annotated[float, doc("Scales the change. 1 is a full swap, and 0 changes nothing.")] = 1.0


class Add(_Controllable, frozen=True, kw_only=True, tag="add"):
    """Add a vector to the residual `h`, which gives `h + strength * vector`."""

    vector: Annotated[Vector, doc("The vector to add, `[width]`. It is not normalized.")]
    strength: Annotated[float, doc("The factor by which the vector is multiplied.")] = 1.0


class Patch(_Edit, frozen=True, kw_only=True, tag="patch"):
    """Replace the residuals at one site, at each of `positions`."""

    vectors: Annotated[list[Vector], doc("The new residuals, `[positions, width]`, one for each position.")]


Intervention = Steer | Ablate | Swap | Add | Patch


class Concept(Struct, frozen=True, omit_defaults=True):
    """Something to score, in standard deviations above ordinary text. Give one of `terms`, `passages` and `vectors`."""

    name: Annotated[str, Meta(min_length=1, max_length=256), doc("The name under which the concept is reported.")]
    terms: Annotated[list[str] | None, doc("Words or phrases. The concept gets the best of their scores.")] = None
    passages: Annotated[list[str] | None, doc("Texts that each end at a point where the concept is meant.")] = None
    vectors: Annotated[
        dict[str, Vector] | None, doc("A direction, `[width]`, for each of some sites, by the site's name.")
    ] = None
    sites: Annotated[list[str] | None, doc("Score the concept only at these sites. The default is all.")] = None


class Input(Struct, frozen=True, kw_only=True):
    """What the model reads. Give exactly one of `prompt`, `chat` and `input_token_ids`; the rest go with `chat`."""

    prompt: Annotated[str | None, doc("Plain text. It gets the special tokens that the tokenizer adds.")] = None
    chat: Annotated[list[ChatMessage] | None, doc("Messages, which go through the model's chat template.")] = None
    input_token_ids: Annotated[list[Natural] | None, doc("Token ids, which are used exactly as given.")] = None
    tools: Annotated[list[dict[str, Any]] | None, doc("The tools' JSON schemas, for the chat template.")] = None
    chat_template_kwargs: Annotated[
        dict[str, Any] | None, doc("Further variables for the chat template, such as `enable_thinking`.")
    ] = None
    add_generation_prompt: Annotated[
        bool | None,
        doc("Whether to open a new assistant turn. By default it does, unless the last message is the assistant's."),
    ] = None
    continue_final_message: Annotated[
        bool | None,
        doc("Whether the model continues the last message. By default it does, if that is the assistant's."),
    ] = None


class Pass(Input, frozen=True, kw_only=True):
    """One run of the model: an input, its interventions, and the lens to use."""

    lens: Annotated[
        str | None,
        doc(
            "The name of the lens that the `jacobian` mode and token directions use. The default is the bundle's first."
        ),
    ] = None
    interventions: Annotated[list[Intervention] | None, doc("Changes to the residuals, applied in order.")] = None
    cache_salt: Annotated[
        Annotated[str, Meta(max_length=256)] | None,
        doc("Any text. Requests share a cached prefix only if their salts are the same."),
    ] = None


class ActivationsRequest(Pass, frozen=True, kw_only=True):
    """A request for residuals and their projections, at some sites and positions."""

    sites: Annotated[
        list[str] | None,
        doc("The sites to read, such as `block.004.post`. The default is all that the lens has, and `[]` reads none."),
    ] = None
    read_positions: Annotated[
        list[Position] | None,
        doc("Read only these positions. A negative one counts from the prompt's end. The default is all."),
    ] = None
    read_from: Annotated[
        Position | None, doc("Read only from this position on. It can't be combined with `read_positions`.")
    ] = None


class AnalyzeRequest(ActivationsRequest, frozen=True, kw_only=True):
    """A request to read an input through the lenses, and to generate from it."""

    max_new_tokens: Annotated[
        Natural, doc("The most tokens to generate. It is lowered to the room left in the context.")
    ] = 64
    temperature: Annotated[
        float,
        Meta(ge=0),
        doc("The sampling temperature. 0 always takes the likeliest token."),
    ] = 0.0
    top_k: Annotated[Positive, doc("How many tokens each readout lists. It does not affect sampling.")] = 8
    modes: Annotated[
        list[Mode], Meta(min_length=1), doc("Which readings to give: `jacobian`, `logit`, or by default both.")
    ] = field(default_factory=lambda: list(MODES))
    filter_non_word_tokens: Annotated[
        bool,
        doc("List only whole, ordinary tokens that hold a letter or a digit."),
    ] = False
    pinned_token_ids: Annotated[
        list[Natural] | None,
        doc("Tokens whose logit and whole-vocabulary rank every result reports, however low they are."),
    ] = None
    seed: Annotated[
        Natural | None, doc("Makes a sample repeatable. The default is a random seed, which `meta` reports.")
    ] = None
    logprobs: Annotated[bool, doc("Add each listed token's log-probability, over the whole vocabulary.")] = False
    probes: Annotated[
        list[Vector] | None,
        doc("Vectors, `[probes, width]`, whose dot product with each residual that is read is reported."),
    ] = None
    stop: Annotated[
        Name | list[Name] | None,
        doc(
            "A text, or up to 16 of up to 256 characters. Generation ends at the first, and the completion leaves "
            "it out."
        ),
    ] = None
    top_p: Annotated[
        Annotated[float, Meta(ge=0, le=1)] | None,
        doc("Sample only among the fewest best tokens whose probabilities add up to this. The default is 1."),
    ] = None
    concepts: Annotated[list[Concept] | None, doc("Concepts to score at each position that is read.")] = None
    concept_sites: Annotated[
        list[str] | None,
        doc(
            "The sites at which concepts are scored. The default is `sites`, or if that is `[]`, all that the lens has."
        ),
    ] = None


class DecomposeRequest(Pass, frozen=True, kw_only=True):
    """A request to write one residual as a weighted sum of a few tokens."""

    site: Annotated[str, doc("The residual's site, such as `block.004.post`.")]
    position: Annotated[Position, doc("The residual's position. A negative one counts from the prompt's end.")] = -1
    k: Annotated[Positive, doc("The most tokens to use.")] = 25


class DirectionRequest(Struct, frozen=True, kw_only=True):
    """A request for the direction along which interventions move one token."""

    token_id: Annotated[Natural, doc("The token.")]
    site: Annotated[str, doc("The site, such as `block.004.post`.")]
    lens: Annotated[str | None, doc("The name of the lens to use. The default is the bundle's first.")] = None


class TokenizeRequest(Struct, frozen=True):
    """A request to split text into tokens.

    The route also takes an `Input`, and then gives the tokens that `analyze` would read.
    """

    text: Annotated[str, doc("The text to split. No special tokens are added.")]
    bytes_base64: Annotated[
        bytes | None, doc("The exact bytes of a token to look up, for one that is only part of a character.")
    ] = None


class TranscriptRequest(Struct, frozen=True):
    """A request to convert one saved transcript into a request's fields."""

    text: Annotated[str, doc("The saved file's text, in the form of OpenAI, Anthropic, ShareGPT, TRL or Inspect.")]
