"""A request's progress through the model, the chunks of it that steps take, and the results of those chunks."""

from dataclasses import dataclass, field
from enum import Enum, auto

from lensport.engine.request import EngineRequest, FinishReason, RequestOutput

# This many pins, or this many top tokens, cost about as much as one more row of the readout.
_PINS_PER_ROW_COST = 8
_TOP_TOKENS_PER_ROW_COST = 16


class Status(Enum):
    """Where a sequence is in its life. A running one goes back to waiting if it loses its slots."""

    WAITING = auto()
    RUNNING = auto()
    FINISHED = auto()


class Reader(Enum):
    """How a sequence's reader is keeping up.

    A sequence sits out the steps while its reader is `BEHIND`, and may lose its slots once the reader has `STALLED`.
    """

    READY = auto()
    BEHIND = auto()
    STALLED = auto()


@dataclass(frozen=True, slots=True)
class ChunkResult:
    """What a step gave for one sequence, whose slots now hold `computed` tokens.

    `outputs` go to the reader. `finish_reason` is set if `next_token` is the last one.
    """

    computed: int
    outputs: list[RequestOutput]
    next_token: int | None = None
    finish_reason: FinishReason | None = None


@dataclass(eq=False, slots=True)
class Sequence:
    """A request's progress. Only the scheduler changes it.

    The slots hold `token_ids[:computed]`, and results have been handed out for `token_ids[:delivered]`. A sequence that
    loses its slots computes its tokens again, and reads nothing until it has caught up. One that has been in a failed
    step is `isolated`, and shares no step and no cached prefix. `cached_tokens` came from the prefix cache, and
    `checkpoint` is the length at which its recurrent state was copied.
    """

    request: EngineRequest
    token_ids: list[int] = field(init=False)
    status: Status = Status.WAITING
    reader: Reader = Reader.READY
    computed: int = 0
    delivered: int = 0
    slots: tuple[int, ...] = ()
    cached_tokens: int = 0
    checkpoint: int = 0
    finish_reason: FinishReason | None = None
    isolated: bool = False

    def __post_init__(self) -> None:
        self.token_ids = list(self.request.token_ids)
        if not self.request.max_new_tokens:
            self.finish_reason = "length"

    @property
    def max_length(self) -> int:
        return len(self.request.token_ids) + self.request.max_new_tokens

    @property
    def pending(self) -> int:
        """How many tokens are known but not computed yet: the rest of the prompt, or the one last generated."""
        return len(self.token_ids) - self.computed

    @property
    def complete(self) -> bool:
        """Whether the results of every position have been sent."""
        return self.finish_reason is not None and self.delivered == len(self.token_ids)

    @property
    def reusable(self) -> int:
        """How many tokens may come from a cached prefix: those before the first that is read, and never the last."""
        read = self.request.positions_read(self.delivered, len(self.token_ids))
        count = int(read[0]) if len(read) else len(self.token_ids) - 1
        if (logprobs := self.request.token_logprobs) is not None:
            # A token's log-probability is read at the position before it.
            count = min(count, max(logprobs.first - 1, self.delivered))
        return 0 if self.isolated else count

    @property
    def read_cost(self) -> int:
        """What it costs to read one position, counted in rows of a plain readout."""
        request = self.request
        extra = len(request.pinned_ids) // _PINS_PER_ROW_COST + request.top_k // _TOP_TOKENS_PER_ROW_COST
        return len(request.columns) * (1 + extra)

    def advance(self, result: ChunkResult) -> None:
        self.computed = result.computed
        self.delivered += sum(len(output.token_ids) for output in result.outputs)
        if result.next_token is not None:
            self.token_ids.append(result.next_token)
            self.finish_reason = result.finish_reason


@dataclass(frozen=True, slots=True)
class Chunk:
    """A sequence's share of one step, its next `length` tokens. With `checkpoint`, recurrent state is then copied."""

    sequence: Sequence
    length: int
    checkpoint: bool = False
