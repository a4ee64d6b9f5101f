"""What a server sends: one message a line, `meta`, `prompt`, a `token` for each position, then `done`."""

from typing import Annotated, Any, Final, Literal

from msgspec import UNSET, Struct, UnsetType

from lensport_schemas.descriptions import doc
from lensport_schemas.requests import Mode, Name, Natural, Positive

PROTOCOL: Final = "blah-lens-http/1"
Fault = Literal["request", "transient", "fatal"]


class _Part(Struct, frozen=True, omit_defaults=True):
    pass


class _Message(_Part, frozen=True, tag_field="kind"):
    pass


class PromptToken(_Part, frozen=True):
    """One token of the input."""

    position: Annotated[Natural, doc("The token's place in the sequence, from 0.")]
    id: Annotated[Natural, doc("The token's id.")]
    text: Annotated[str, doc("The token's bytes as UTF-8, with U+FFFD for part of a character.")]
    bytes_base64: Annotated[str | None, doc("The token's exact bytes, in base64.")] = None
    message: Annotated[
        Natural | UnsetType | None,
        doc("In a chat, the index of the token's message, or null for the template's own text."),
    ] = UNSET


class NamedToken(_Part, frozen=True):
    """The text of a token that a request's pins or interventions give only by id."""

    id: Annotated[Natural, doc("The token's id.")]
    text: Annotated[str, doc("The token's bytes as UTF-8, with U+FFFD for part of a character.")]
    bytes_base64: Annotated[str, doc("The token's exact bytes, in base64.")]


class TopToken(_Part, frozen=True):
    """One of the best tokens of a readout."""

    id: Annotated[Natural, doc("The token's id.")]
    text: Annotated[str, doc("The token's bytes as UTF-8, with U+FFFD for part of a character.")]
    logit: Annotated[float, doc("The logit that the lens gives the token.")]
    rank: Annotated[Positive, doc("The token's place in the list, from 1. Ties go to the lower id.")]
    bytes_base64: Annotated[str | None, doc("The token's exact bytes, in base64.")] = None
    logprob: Annotated[float | None, doc("Its log-probability, if the request asked for `logprobs`.")] = None


class PinnedToken(_Part, frozen=True):
    """How one of the request's pinned tokens fares in a readout."""

    id: Annotated[Natural, doc("The token's id.")]
    logit: Annotated[float, doc("The logit that the lens gives the token.")]
    rank: Annotated[Positive, doc("The token's rank in the whole vocabulary, from 1.")]
    logprob: Annotated[float | None, doc("Its log-probability, if the request asked for `logprobs`.")] = None


class Result(_Part, frozen=True):
    """One lens's reading of one site at one position."""

    mode: Annotated[Mode, doc("Whether this is the Jacobian lens's reading or the logit lens's.")]
    site: Annotated[Name, doc("The site that was read.")]
    top: Annotated[list[TopToken], doc("The `top_k` best tokens, best first.")]
    pinned: Annotated[list[PinnedToken] | None, doc("The pinned tokens, in the request's order.")] = None


class Probed(_Part, frozen=True):
    """The values of a request's probes at one site."""

    site: Annotated[Name, doc("The site that was read.")]
    values: Annotated[list[float], doc("Each probe's dot product with the residual, in the request's order.")]


class Scored(_Part, frozen=True):
    """The scores of a request's concepts at one site."""

    site: Annotated[Name, doc("The site that was scored.")]
    scores: Annotated[
        list[float | None],
        doc("Each concept's score, in the request's order, or null for one that is not scored here."),
    ]


class Meta(_Message, frozen=True, tag="meta"):
    """The first message of a stream. It says which model answers, and what will be read."""

    protocol: Annotated[Literal["blah-lens-http/1"], doc("The protocol's name and version.")]
    model_repo: Annotated[Name, doc("The model's Hub id, or its folder's name.")]
    model_revision: Annotated[Name, doc("The model's commit.")]
    modes: Annotated[list[Mode], doc("The modes of each token's results, in order.")]
    sites: Annotated[list[str], doc("The sites of each token's results, in order.")]
    vocab_size: Annotated[Natural, doc("How many tokens the vocabulary has.")]
    prompt_length: Annotated[Natural, doc("How many tokens the input has.")]
    max_new_tokens: Annotated[
        Natural, doc("The most tokens that will be generated, after lowering to fit the context.")
    ]
    seed: Annotated[Natural | None, doc("The seed that sampling uses.")] = None
    bundle_digest: Annotated[str | None, doc("The digest of the bundle that answers.")] = None
    lens: Annotated[str | None, doc("The name of the lens that the `jacobian` mode uses.")] = None
    interventions: Annotated[
        list[dict[str, Any]] | None,
        doc(
            "The interventions in force. Positions count from the start, and each vector is given as the SHA-256 of "
            "its little-endian float32 bytes."
        ),
    ] = None
    ignored: Annotated[list[str] | None, doc("The paths of the request's fields that had no effect.")] = None
    concepts: Annotated[list[str] | None, doc("The concepts' names, in the order of their scores.")] = None
    concept_sites: Annotated[list[str] | None, doc("The sites at which concepts are scored, in order.")] = None
    named_tokens: Annotated[list[NamedToken] | None, doc("The text of each token that is pinned or edited.")] = None
    approximate: Annotated[bool, doc("Whether the lens is a mean-field approximation.")] = False


class Prompt(_Message, frozen=True, tag="prompt"):
    """The second message of a stream. It gives the input as tokens."""

    tokens: Annotated[list[PromptToken], doc("The input's tokens, in order.")]


class Token(_Message, frozen=True, tag="token"):
    """The message for one position, of the input or of the completion."""

    position: Annotated[Natural, doc("The token's place in the sequence, from 0.")]
    id: Annotated[Natural, doc("The id of the token at this position.")]
    text: Annotated[str, doc("The token's bytes as UTF-8, with U+FFFD for part of a character.")]
    generated: Annotated[bool, doc("Whether the model generated the token.")]
    results: Annotated[
        list[Result], doc("A readout for each site, and within it each mode. It is empty if the position was not read.")
    ]
    bytes_base64: Annotated[str | None, doc("The token's exact bytes, in base64.")] = None
    probes: Annotated[list[Probed] | None, doc("The probes' values at each site that is read.")] = None
    concepts: Annotated[list[Scored] | None, doc("The concepts' scores at each of `concept_sites`.")] = None


class Done(_Message, frozen=True, tag="done"):
    """The last message of a stream that succeeded."""

    sequence_length: Annotated[Natural, doc("How many tokens there were, the input's and the generated ones together.")]
    prompt_length: Annotated[Natural, doc("How many tokens the input had.")]
    completion: Annotated[str, doc("The generated text, without an end-of-sequence token or a stop text.")]
    finish_reason: Annotated[str | None, doc("Why generation ended: `stop` or `length`.")] = None
    cached_tokens: Annotated[Natural | None, doc("How many of the input's tokens came from the prefix cache.")] = None


class Error(_Message, frozen=True, tag="error"):
    """The last message of a stream that failed, or the only one of a request that was refused."""

    code: Annotated[Name, doc("The kind of error, such as `invalid_request`.")]
    message: Annotated[Name, doc("What went wrong, for a person to read.")]
    fault: Annotated[
        Fault | None,
        doc(
            "`request` if the same request would fail again, `transient` if it is worth retrying, and `fatal` if "
            "the server needs mending."
        ),
    ] = None


Message = Meta | Prompt | Token | Done | Error


class Health(Struct, frozen=True):
    """The answer of a server that is ready."""

    status: Annotated[Literal["ok"], doc("Always `ok`. A server that is not ready answers 503.")]
    protocol: Annotated[Literal["blah-lens-http/1"], doc("The protocol's name and version.")]
    model_revision: Annotated[Name, doc("The model's commit.")]


class Tokenized(Struct, frozen=True):
    """A text or a chat as tokens."""

    tokens: Annotated[list[PromptToken], doc("The tokens, in order.")]
    token: Annotated[
        PromptToken | None, doc("The one token whose bytes are exactly those asked about, if there is one.")
    ] = None
    bundle_digest: Annotated[str | None, doc("The digest of the bundle that answered.")] = None
    ignored: Annotated[list[str] | None, doc("The paths of a chat's fields that the template does not read.")] = None


class PlainTranscript(Struct, frozen=True):
    """A saved transcript as a request's fields."""

    chat: Annotated[list[dict[str, Any]], doc("The messages, in the form that transformers documents.")]
    tools: Annotated[list[dict[str, Any]] | None, doc("The tools' JSON schemas, if the transcript has any.")]
    chat_template_kwargs: Annotated[dict[str, Any] | None, doc("Its further variables for the chat template, if any.")]
    ignored: Annotated[list[str], doc("The names of the transcript's other fields, which the model is not given.")]


class Atom(_Part, frozen=True):
    """One token of a decomposition. It contributes `weight * J^T w`, where `w` is its row of the unembedding."""

    id: Annotated[Natural, doc("The token's id.")]
    text: Annotated[str, doc("The token's bytes as UTF-8, with U+FFFD for part of a character.")]
    weight: Annotated[float, doc("The token's weight in the sum. It is never negative.")]
    bytes_base64: Annotated[str | None, doc("The token's exact bytes, in base64.")] = None


class Decomposition(Struct, frozen=True, kw_only=True):
    """One residual, written as a weighted sum of a few tokens."""

    site: Annotated[Name, doc("The residual's site.")]
    position: Annotated[Natural, doc("The residual's position, counted from the start.")]
    lens: Annotated[str, doc("The name of the lens whose J was used.")]
    tokens: Annotated[list[Atom], doc("The tokens, in the order in which they were chosen.")]
    share: Annotated[float, doc("The share of the residual's squared length that lies in the tokens' span.")]
    bundle_digest: Annotated[str, doc("The digest of the bundle that answered.")]
    ignored: Annotated[list[str], doc("The paths of the request's fields that had no effect.")]


class Direction(Struct, frozen=True):
    """The direction along which interventions move one token at one site."""

    vector: Annotated[
        list[float], doc("`J^T (w - mean of w)` at unit length, `[width]`, for the token's row `w` of the unembedding.")
    ]
