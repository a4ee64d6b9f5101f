"""A checked request to one of OpenAI's routes, and the steps in which its answer arrives."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from lensport.completions.parsing.parser import AnswerParser, Part
from lensport.engine.request import EngineRequest
from lensport.monitoring.alerts import Alert

# A client's seed has at most 64 bits, so no choice draws what another seed's choice would.
SEEDS = 2**64


@dataclass(frozen=True, slots=True, kw_only=True)
class Prompt:
    """One of a request's prompts.

    `roles` has each token's role, for the monitor. `echo` is the text that the answer starts with, if it repeats the
    prompt. The text of the `hidden_ids` is left out of the answer. `drops_space` says that a space at the answer's
    start is the tokenizer's own.
    """

    request: EngineRequest
    roles: list[str | None]
    hidden_ids: frozenset[int]
    new_parser: Callable[[], AnswerParser] = AnswerParser
    echo: str | None = None
    drops_space: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """What to generate: `n` choices for each prompt. `ignored` names the fields that had no effect."""

    is_chat: bool
    prompts: list[Prompt]
    n: int
    stream: bool
    include_usage: bool
    ignored: list[str]
    single_call: bool = False

    @property
    def choices(self) -> int:
        return self.n * len(self.prompts)

    @property
    def has_logprobs(self) -> bool:
        return self.prompts[0].request.token_logprobs is not None

    def prompt_of(self, index: int) -> Prompt:
        """A choice's prompt, with its own seed. A prompt's first choice draws what `analyze` does with that seed."""
        prompt = self.prompts[index // self.n]
        return replace(prompt, request=replace(prompt.request, seed=prompt.request.seed + SEEDS * (index % self.n)))


@dataclass(frozen=True, slots=True)
class ScoredToken:
    """A token with its log-probability, which a prompt's first token lacks, and the likeliest tokens in its place.

    `offset` is the number of characters in the answer's text before it.
    """

    id: int
    logprob: float | None
    top: list[tuple[int, float]]
    offset: int


@dataclass(slots=True)
class Delta:
    """What has been added to one choice. Its last delta has the `finish_reason`."""

    index: int
    parts: list[Part] = field(default_factory=list)
    logprobs: list[ScoredToken] = field(default_factory=list)
    alerts: list[Alert] = field(default_factory=list)
    finish_reason: str | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.parts or self.logprobs or self.alerts or self.finish_reason)

    def extend(self, later: "Delta") -> None:
        self.parts += later.parts
        self.logprobs += later.logprobs
        self.alerts += later.alerts
        self.finish_reason = later.finish_reason
