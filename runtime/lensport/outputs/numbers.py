"""Round a readout's numbers for reporting, so that a stream and Python give exactly the same ones."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lensport.backend.buffers import Floats, Ints
from lensport.backend.readouts.readout import Reading
from lensport_schemas.messages import Probed, Scored

Decimals = NDArray[np.float64]
# Nine digits give back the exact float32.
_LOGIT_DIGITS = 9
# A log-probability is a difference of two float32 numbers, so more digits than these would be noise.
_LOGPROB_DIGITS = 7
_SCORE_DECIMALS = 4
# A double holds the powers of ten exactly up to 10**22.
_POWERS_OF_TEN = 10.0 ** np.arange(23)


@dataclass(frozen=True, slots=True)
class Reported:
    """Some rows of a readout, ready to be sent. Each array is `[rows, k + pins]`, with a row's top tokens first.

    `shown` is false where a row has fewer than k top tokens, as it may under the word filter.
    """

    ids: Ints
    logits: Decimals
    ranks: Ints
    logprobs: Decimals | None
    shown: NDArray[np.bool_]
    top_k: int


def report(reading: Reading, rows: slice, pinned_ids: tuple[int, ...]) -> Reported:
    """Join the top tokens and the pins of some `rows`, work out their log-probabilities, and round the numbers."""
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
    """Make one position's `probes` field from its dot products, `[sites, probes]`."""
    return [Probed(*pair) for pair in zip(sites, _rounded(values, _LOGIT_DIGITS).tolist(), strict=True)]


def rounded_scores(scores: Floats) -> Decimals:
    """Round concepts' scores as a stream does."""
    return scores.astype(np.float64).round(_SCORE_DECIMALS)


def scored(sites: list[str], scores: Floats) -> list[Scored]:
    """Make one position's `concepts` field from its scores, `[sites, concepts]`. A NaN becomes null."""
    values = rounded_scores(scores)
    missing = np.isnan(scores)
    rows = np.where(missing, np.array(None), values) if missing.any() else values
    return list(map(Scored, sites, rows.tolist()))


def _rounded(values: Decimals, digits: int) -> Decimals:
    """Round values to so many significant digits, so that they also print that short.

    A value is scaled by a power of ten, rounded to an integer, and scaled back. That gives the double nearest to the
    decimal only if the power is exact. A value that is too small or too large for an exact power stays as it is.
    """
    # For example, 12.34567 has the exponent 1, so 4 digits leave it 2 decimal places. Zero must avoid log10(0).
    exponents = np.floor(np.log10(np.maximum(np.abs(values), 1e-300))).astype(np.int64)
    places = digits - 1 - exponents
    kept = places.clip(0, len(_POWERS_OF_TEN) - 1)
    return np.where(places == kept, np.rint(values * _POWERS_OF_TEN[kept]) / _POWERS_OF_TEN[kept], values)
