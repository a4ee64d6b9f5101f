"""What a server sends: one message a line, `meta`, `prompt`, a `token` for each position, then `done`."""

from typing import Any, Final, Literal

from msgspec import UNSET, Struct, UnsetType

from lensport_schemas.requests import Mode, Name, Natural, Positive

PROTOCOL: Final = "blah-lens-http/1"
Fault = Literal["request", "transient", "fatal"]


class _Part(Struct, frozen=True, omit_defaults=True):
    pass


class _Message(_Part, frozen=True, tag_field="kind"):
    pass


class PromptToken(_Part, frozen=True):
    """In a chat, `message` is the index of the token's message, or null for the template's own text."""

    position: Natural
    id: Natural
    text: str
    bytes_base64: str | None = None
    message: Natural | UnsetType | None = UNSET


class NamedToken(_Part, frozen=True):
    """The text of a token that a request's pins or interventions give only by id."""

    id: Natural
    text: str
    bytes_base64: str


class TopToken(_Part, frozen=True):
    id: Natural
    text: str
    logit: float
    rank: Positive
    bytes_base64: str | None = None
    logprob: float | None = None


class PinnedToken(_Part, frozen=True):
    id: Natural
    logit: float
    rank: Positive
    logprob: float | None = None


class Result(_Part, frozen=True):
    """One lens's reading of one site at one position."""

    mode: Mode
    site: Name
    top: list[TopToken]
    pinned: list[PinnedToken] | None = None


class Probed(_Part, frozen=True):
    """The dot product of each of a request's `probes` with one site's residual."""

    site: Name
    values: list[float]


class Scored(_Part, frozen=True):
    """The score of each of a request's `concepts` at one site, or null for one that is not scored there."""

    site: Name
    scores: list[float | None]


class Meta(_Message, frozen=True, tag="meta"):
    """In `interventions`, a vector is the hash of its float32 bytes. `ignored` has the paths of what had no effect."""

    protocol: Literal["blah-lens-http/1"]
    model_repo: Name
    model_revision: Name
    modes: list[Mode]
    sites: list[str]
    vocab_size: Natural
    prompt_length: Natural
    max_new_tokens: Natural
    seed: Natural | None = None
    bundle_digest: str | None = None
    lens: str | None = None
    interventions: list[dict[str, Any]] | None = None
    ignored: list[str] | None = None
    concepts: list[str] | None = None
    concept_sites: list[str] | None = None
    named_tokens: list[NamedToken] | None = None
    approximate: bool = False


class Prompt(_Message, frozen=True, tag="prompt"):
    tokens: list[PromptToken]


class Token(_Message, frozen=True, tag="token"):
    position: Natural
    id: Natural
    text: str
    generated: bool
    results: list[Result]
    bytes_base64: str | None = None
    probes: list[Probed] | None = None
    concepts: list[Scored] | None = None


class Done(_Message, frozen=True, tag="done"):
    """`cached_tokens` is how many of the prompt's tokens came from the prefix cache, and were not computed again."""

    sequence_length: Natural
    prompt_length: Natural
    completion: str
    finish_reason: str | None = None
    cached_tokens: Natural | None = None


class Error(_Message, frozen=True, tag="error"):
    """`fault` says whether the request itself is at fault, it is worth trying again, or the server needs mending."""

    code: Name
    message: Name
    fault: Fault | None = None


Message = Meta | Prompt | Token | Done | Error


class Health(Struct, frozen=True):
    status: Literal["ok"]
    protocol: Literal["blah-lens-http/1"]
    model_revision: Name


class Tokenized(Struct, frozen=True):
    """`token` is the one token whose bytes are exactly those asked about, if there is one.

    `ignored` has the paths of a chat's fields that the template does not read.
    """

    tokens: list[PromptToken]
    token: PromptToken | None = None
    bundle_digest: str | None = None
    ignored: list[str] | None = None


class PlainTranscript(Struct, frozen=True):
    """A saved transcript as a request's fields. `ignored` names what it holds besides."""

    chat: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None
    chat_template_kwargs: dict[str, Any] | None
    ignored: list[str]


class Atom(_Part, frozen=True):
    """A token's part of a residual is `weight * J^T w`, for its row `w` of the unembedding."""

    id: Natural
    text: str
    weight: float
    bytes_base64: str | None = None


class Decomposition(Struct, frozen=True, kw_only=True):
    """`tokens` are in the order in which they were chosen. `share` is the part of `|residual|^2` in their span."""

    site: Name
    position: Natural
    lens: str
    tokens: list[Atom]
    share: float
    bundle_digest: str
    ignored: list[str]


class Direction(Struct, frozen=True):
    """`J^T (w - mean of w)` at unit length."""

    vector: list[float]
