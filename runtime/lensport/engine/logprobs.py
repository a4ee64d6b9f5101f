"""The log-probability that the model gave each token of a sequence, with the likeliest alternatives.

The token at position p is predicted at position p - 1. So each token takes one row of the readout, at the position
before it, with the token itself as that row's only pin. A sampled token is known only after the step's readout, which
is why these rows get a readout of their own.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lensport.backend.buffers import Floats, Ints
from lensport.backend.readouts.readout import Query, Reading, concatenated


@dataclass(frozen=True, slots=True)
class LogprobsRequest:
    """Asks for the tokens from position `first` on, which is at least 1, and for `top` alternatives to each."""

    first: int
    top: int


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    """The log-probabilities of consecutive tokens from position `first` on, at temperature 1."""

    first: int
    chosen: Floats  # [tokens]
    top_ids: Ints  # [tokens, top], best first
    top: Floats  # [tokens, top]

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.chosen).all())

    @property
    def nbytes(self) -> int:
        return self.chosen.nbytes + self.top_ids.nbytes + self.top.nbytes


def queries_for(rows: Ints, token_ids: list[int], top: int) -> list[Query]:
    """One query for each token. `rows` has the row of the model's output that predicts it."""
    return [
        Query(rows[place : place + 1], max(1, top), pinned_ids=(token_id,), normalize=True)
        for place, token_id in enumerate(token_ids)
    ]


def logprobs_of(readings: Sequence[Reading], first: int, token_ids: list[int], top: int) -> TokenLogprobs:
    """Join the answers to `queries_for`."""
    reading = concatenated(readings)
    assert reading.log_normalizers is not None
    # Evaluation harnesses test whether a token is the greedy one by `==`, so a token among the top gets the same bits.
    is_chosen = reading.ids == np.array(token_ids)[:, None]
    among_top = reading.logits[np.arange(len(token_ids)), is_chosen.argmax(1)]
    logits = np.where(is_chosen.any(1), among_top, reading.pinned_logits[:, 0])
    with np.errstate(invalid="ignore"):  # The runner reports values that are not finite.
        chosen = logits - reading.log_normalizers
        alternatives = reading.logits[:, :top] - reading.log_normalizers[:, None]
    return TokenLogprobs(first, chosen, reading.ids[:, :top], alternatives)
