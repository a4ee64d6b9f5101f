"""A reading's numbers as they are reported, alike in a stream and in Python."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lensport.backend.buffers import Floats, Ints
from lensport.backend.readouts.readout import Reading
from lensport_schemas.messages import Probed, Scored

Decimals = NDArray[np.float64]
# Nine digits give back the exact float32.
_LOGIT_DIGITS, _LOGPROB_DIGITS = 9, 7
_SCORE_DECIMALS = 4


@dataclass(frozen=True, slots=True)
class Reported:
    """Each array is `[rows, k + pins]`: a row's top tokens, then its pins. `shown` leaves out missing top tokens."""

    ids: Ints
    logits: Decimals
    ranks: Ints
    logprobs: Decimals | None
    shown: NDArray[np.bool_]
    top_k: int


def report(reading: Reading, rows: slice, pinned_ids: tuple[int, ...]) -> Reported:
    top_ids = reading.ids[rows]
    count, k = top_ids.shape
    logits = np.concatenate([reading.logits[rows], reading.pinned_logits[rows]], 1, dtype=np.float64)
    shown = logits > -np.inf
    logits[~shown] = 0
    logprobs = None
    if reading.log_normalizers is not None:
        logprobs = _rounded(np.minimum(0, logits - reading.log_normalizers[rows, None]), _LOGPROB_DIGITS)
    return Reported(
        ids=np.concatenate([top_ids, np.tile(np.array(pinned_ids, np.int64), (count, 1))], 1),
        logits=_rounded(logits, _LOGIT_DIGITS),
        ranks=np.concatenate([np.tile(np.arange(1, k + 1), (count, 1)), reading.pinned_ranks[rows]], 1),
        logprobs=logprobs,
        shown=shown,
        top_k=k,
    )


def probed(sites: list[str], values: Decimals) -> list[Probed]:
    """From `[sites, probes]`."""
    return [Probed(*pair) for pair in zip(sites, _rounded(values, _LOGIT_DIGITS).tolist(), strict=True)]


def rounded_scores(scores: Floats) -> Decimals:
    return scores.astype(np.float64).round(_SCORE_DECIMALS)


def scored(sites: list[str], scores: Floats) -> list[Scored]:
    """From `[sites, concepts]`, in which NaN stands for no score."""
    values, missing = rounded_scores(scores), np.isnan(scores)
    rows = np.where(missing, np.array(None), values) if missing.any() else values
    return list(map(Scored, sites, rows.tolist()))


_POWERS_OF_TEN = 10.0 ** np.arange(23)


def _rounded(values: Decimals, digits: int) -> Decimals:
    """The nearest doubles to decimals of so many significant digits, which therefore print that short.

    That takes an exact power of ten. Values too small or too large for one stay as they are.
    """
    places = digits - 1 - np.floor(np.log10(np.maximum(np.abs(values), 1e-300))).astype(np.int64)
    kept = places.clip(0, len(_POWERS_OF_TEN) - 1)
    return np.where(places == kept, np.rint(values * _POWERS_OF_TEN[kept]) / _POWERS_OF_TEN[kept], values)
