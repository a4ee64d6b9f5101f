"""Check the 16-bit readout against the float32 one, which runs on the CPU, on the same rows.

The golden values can't do that, because a 16-bit decoder's rounding is far larger than the error allowed to a readout.
"""

from dataclasses import replace

import numpy as np

from lensport.backend.buffers import Buffer, Floats
from lensport.backend.memory import HostMemory, Memory
from lensport.backend.readouts.dense import DenseReadout
from lensport.backend.readouts.half import HalfReadout
from lensport.backend.readouts.readout import Query, Reading
from lensport.backend.sampling import SamplingParams, uniform_table
from lensport.bundle.folder import Bundle
from lensport.errors import LensportError

_ROWS = 16
_TOP_K = 8
_DRAWS = 4
# The tolerance is in standard deviations of the row. One bfloat16 product alone is off by more than 0.005.
_TOLERANCE = 1e-3
# This share of the largest logit allows for float32's own rounding, where a row's logits all lie far from zero.
_FLOAT32_TOLERANCE = 1e-5


def require_agreement(
    readout: HalfReadout, memory: Memory, vectors: Buffer, dense: DenseReadout, bundle: Bundle
) -> None:
    """Raise an error unless the two readouts agree on top tokens, pins, normalizers and samples.

    Each shape is run on two sets of random rows, so a captured graph that froze its inputs fails. The rows are written
    to the start of `vectors`, which is the buffer that the readout was captured over.
    """
    residuals = np.random.default_rng(0).standard_normal((2 * _ROWS, bundle.width), np.float32)
    memory.write(vectors.rows(0, len(residuals)), residuals)
    on_host = HostMemory().upload(residuals)
    pins = tuple(bundle.golden.cases[0].pinned_token_ids)
    table = uniform_table(bundle.manifest.lensport.text.embedding_rows)
    for index, rows in enumerate(np.arange(2 * _ROWS).reshape(2, -1)):
        logits = dense.logits(on_host, rows)
        real = logits[:, np.isfinite(logits[0])]
        slack = _TOLERANCE * real.std(1, keepdims=True) + _FLOAT32_TOLERANCE * np.abs(real).max(1, keepdims=True)
        draws = [SamplingParams(temperature=0.5 * (1 + row), seed=row, index=index) for row in range(_DRAWS)]
        sampling = [Query(rows[row : row + 1], 1, sampling=draw) for row, draw in enumerate(draws)]
        plain = Query(rows, _TOP_K)
        for query in (plain, replace(plain, words_only=True), replace(plain, pinned_ids=pins, normalize=True)):
            ours, *sampled = readout.read(vectors, [query, *sampling])
            (theirs,) = dense.read(on_host, [query])
            checks = _compare(ours, theirs, query, logits, slack)
            checks["samples"] = all(
                _is_sample(int(reading.ids[0, 0]), logits[row], draw, table, float(slack[row, 0]))
                for row, (reading, draw) in enumerate(zip(sampled, draws, strict=True))
            )
            if wrong := [name for name, agrees in checks.items() if not agrees]:
                raise LensportError(f"the 16-bit readout's {wrong[0]} are not those of float32")


def _compare(ours: Reading, theirs: Reading, query: Query, logits: Floats, slack: Floats) -> dict[str, bool]:
    """Say for each kind of result whether it agrees. Tokens and ranks may differ only where logits nearly tie."""

    def close(first: Floats, second: Floats) -> bool:
        return bool(np.isclose(first, second, rtol=0, atol=slack).all())

    shown = np.isfinite(theirs.logits)
    at_our_ids = np.take_along_axis(logits, ours.ids.clip(0, logits.shape[1] - 1), 1)
    checks = {
        "top logits": close(ours.logits, theirs.logits),
        "top tokens": close(np.where(shown, at_our_ids, -np.inf), theirs.logits),
        "pinned logits": close(ours.pinned_logits, theirs.pinned_logits),
    }
    for pin, ranks in zip(query.pinned_ids, ours.pinned_ranks.T, strict=True):
        surely_ahead, maybe_ahead = ((logits > logits[:, [pin]] + margin).sum(1) for margin in (slack, -slack))
        checks[f"ranks of token {pin}"] = bool(((surely_ahead < ranks) & (ranks <= maybe_ahead)).all())
    if ours.log_normalizers is not None and theirs.log_normalizers is not None:
        checks["normalizers"] = close(ours.log_normalizers[:, None], theirs.log_normalizers[:, None])
    return checks


def _is_sample(token_id: int, logits: Floats, draw: SamplingParams, table: np.ndarray, slack: float) -> bool:
    """Say whether the token wins the Gumbel-max trick, to within `slack`, under the noise that the device uses."""
    uniform = sum(table[offset : offset + len(logits)] for offset in draw.offsets()) % 1
    perturbed = logits - draw.temperature * np.log(-np.log(uniform))
    return 0 <= token_id < len(logits) and bool(perturbed[token_id] >= perturbed.max() - slack)
