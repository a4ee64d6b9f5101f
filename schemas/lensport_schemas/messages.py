"""What a server sends: one message a line, `meta`, `prompt`, a `token` for each position, then `done`."""

from typing import Final, Literal

from msgspec import Struct

from lensport_schemas.requests import Mode, Name, Natural, Positive

PROTOCOL: Final = "blah-lens-http/1"


class _Part(Struct, frozen=True, omit_defaults=True):
    pass


class _Message(_Part, frozen=True, tag_field="kind"):
    pass


class PromptToken(_Part, frozen=True):
    position: Natural
    id: Natural
    text: str
    bytes_base64: str | None = None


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


class Meta(_Message, frozen=True, tag="meta"):
    protocol: Literal["blah-lens-http/1"]
    model_repo: Name
    model_revision: Name
    modes: list[Mode]
    sites: list[str]
    vocab_size: Natural
    prompt_length: Natural
    max_new_tokens: Natural
    seed: Natural | None = None


class Prompt(_Message, frozen=True, tag="prompt"):
    tokens: list[PromptToken]


class Token(_Message, frozen=True, tag="token"):
    position: Natural
    id: Natural
    text: str
    generated: bool
    results: list[Result]
    bytes_base64: str | None = None


class Done(_Message, frozen=True, tag="done"):
    sequence_length: Natural
    prompt_length: Natural
    completion: str
    finish_reason: str | None = None


class Error(_Message, frozen=True, tag="error"):
    code: Name
    message: Name


Message = Meta | Prompt | Token | Done | Error


class Health(Struct, frozen=True):
    status: Literal["ok"]
    protocol: Literal["blah-lens-http/1"]
    model_revision: Name


class Tokenized(Struct, frozen=True):
    """`token` is the one token whose bytes are exactly those asked about, if there is one."""

    tokens: list[PromptToken]
    token: PromptToken | None = None
