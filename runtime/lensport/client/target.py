"""The one number by which an experiment judges a run of the model."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lensport.client.fields import TokenLike
from lensport.client.grid import Grid
from lensport.errors import InvalidRequest
from lensport.outputs.figure import quoted
from lensport_schemas.messages import PromptToken

if TYPE_CHECKING:
    from lensport.client.lens import Lens

# The request's fields that read the model's own prediction of the next token, and nothing else.
NEXT_TOKEN: dict[str, Any] = {"max_new_tokens": 0, "sites": -1, "modes": ["logit"], "read_positions": [-1], "top_k": 1}


@dataclass(frozen=True, slots=True)
class Target:
    """The log-probability that `token` comes next, or with `versus`, the difference of the two tokens' logits.

    One token's logit is not used alone, because adding a constant to every logit changes no prediction.
    """

    token: PromptToken
    versus: PromptToken | None

    @classmethod
    def of(cls, lens: "Lens", token: TokenLike, versus: TokenLike | None) -> "Target":
        """Look up tokens that are given by their ids, texts or bytes."""
        given = [token] if versus is None else [token, versus]
        ids = [lens.token_id(each) if isinstance(each, str | bytes) else each for each in given]
        first, *others = lens.tokenize(input_token_ids=ids)
        if others and others[0].id == first.id:
            raise InvalidRequest(f"the target and the token to compare it with are both {quoted(first)}")
        return cls(first, others[0] if others else None)

    @property
    def fields(self) -> dict[str, Any]:
        """The fields of a request whose result `value` can read."""
        pins = [token.id for token in (self.token, self.versus) if token is not None]
        return NEXT_TOKEN | {"pinned_token_ids": pins, "logprobs": self.versus is None}

    def value(self, grid: Grid) -> float:
        """Read the target from the result of a request that had `fields`."""
        pins = grid.tokens[-1].results[0].pinned or []
        if self.versus is None:
            return float(pins[0].logprob or 0)
        return pins[0].logit - pins[1].logit

    def __str__(self) -> str:
        if self.versus is None:
            return f"the log-probability of {quoted(self.token)}"
        return f"the logit of {quoted(self.token)} minus that of {quoted(self.versus)}"
