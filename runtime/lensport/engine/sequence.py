"""A request's progress through the model."""

from dataclasses import dataclass, field

from lensport.engine.request import EngineRequest, FinishReason

_PINS_PER_ROW_COST, _TOP_TOKENS_PER_ROW_COST = 8, 16


@dataclass(eq=False, slots=True)
class Sequence:
    """The cache holds `token_ids[:computed]`, and results have left for `token_ids[:delivered]`.

    A sequence that loses its slots computes its tokens again, and reads nothing until it has caught up. It is `paused`
    while its reader is behind, and `stalled` once that has lasted. One that has been in a failed step is `isolated`.
    """

    request: EngineRequest
    token_ids: list[int] = field(init=False)
    computed: int = 0
    delivered: int = 0
    slots: tuple[int, ...] = ()
    finish_reason: FinishReason | None = None
    paused: bool = False
    stalled: bool = False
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
        """Tokens that are known and not yet computed: the rest of a prompt, or the one last generated."""
        return len(self.token_ids) - self.computed

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None and self.delivered == len(self.token_ids)

    @property
    def read_cost(self) -> int:
        """Of reading one position, in rows of a plain readout."""
        request = self.request
        extra = len(request.pinned_ids) // _PINS_PER_ROW_COST + request.top_k // _TOP_TOKENS_PER_ROW_COST
        return len(request.columns) * (1 + extra)
