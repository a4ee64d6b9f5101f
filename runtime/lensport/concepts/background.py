"""Measure the *background*: how a model's residuals vary on ordinary text. Every concept is scored against it.

The texts, in `ordinary.txt`, were written for lensport by a language model. The even ones whiten directions, and the
odd ones give the standard deviations, because a whitened direction looks too narrow on the text that whitened it.
Changing the texts or the method changes every score, and so moves users' thresholds.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import resources

import numpy as np
from numpy.typing import NDArray

from lensport.backend.buffers import Floats, Ints, ceil_div
from lensport.concepts.passes import Passes
from lensport.errors import InvalidRequest
from lensport.progress import progress_bar
from lensport.text.chat import Chat
from lensport.text.prompts import Prompter

Doubles = NDArray[np.float64]
# Whitening uses this many of the leading principal components.
COMPONENTS = 128
# This share of the mean variance is added in every direction before whitening.
RIDGE = 0.1
# The first positions are attention sinks, and are left out.
SKIPPED_POSITIONS = 4
# A later sink shows by a norm this many times the median.
SINK_NORM = 10
# A model wider than this is measured at this many positions of each half, which bounds the background's size.
_MOST_ROWS = 1024
# No text is read further than this, so all larger contexts give the same background.
LONGEST_TEXT = 1024


@dataclass(frozen=True, slots=True)
class Background:
    """The mean and the covariances of each site's residuals. A covariance is kept as a factor F, and is `F^T F`.

    `spread` is the factor of the odd texts about `mean`. `components` has the leading principal components of the even
    texts, each as long as its standard deviation, and `variance` is their mean variance over all directions.
    """

    mean: Floats  # [sites, width]
    spread: Floats  # [sites, rows, width]
    components: Floats  # [sites, components, width]
    variance: Floats  # [sites]

    def deviations(self, site: int, direction: Doubles) -> float:
        """Return the standard deviation of `direction . residual` on ordinary text."""
        return float(np.linalg.norm(np.vecdot(self.spread[site], direction.astype(np.float32))))

    def whitened(self, site: int, template: Floats, avoided: Floats) -> Doubles:
        """Whiten a template: compute `(S + ridge I)^-1 template`, up to its length.

        S is the covariance of the `components`, plus `avoided^T avoided`. With F the two stacked, `S = F^T F`, and
        Woodbury's identity gives `template - F^T (F F^T + ridge I)^-1 F template`. That needs only a system as large as
        F has rows.
        """
        rows = np.concatenate([self.components[site], avoided], dtype=np.float64)
        system = rows @ rows.T + RIDGE * float(self.variance[site]) * np.eye(len(rows))
        return np.asarray(template - np.linalg.solve(system, rows @ template) @ rows, np.float64)


@dataclass(frozen=True, slots=True)
class Sample:
    """One of the ordinary texts, and the positions at which it is measured."""

    token_ids: list[int]
    positions: Ints


def ordinary_text() -> str:
    return resources.files(__package__).joinpath("ordinary.txt").read_text(encoding="utf-8")


def measure_background(passes: Passes) -> Background:
    """Run the model over the ordinary texts, and summarise their residuals."""
    prompter = passes.bundle.prompter
    samples = [sample_of(prompter, text, passes.context) for text in ordinary_text().strip().split("\n\n")]
    sites = range(len(passes.bundle.sites))
    done = itertools.count(1)
    with progress_bar("Measuring this bundle's background, once", len(samples)) as show:
        even = _residuals(passes, samples[0::2], lambda: show(next(done)))
        even_mean = even.mean(0, dtype=np.float64)
        even_count = len(even)
        components, variance = zip(*(_leading_components(even[:, site]) for site in sites), strict=True)
        del even
        odd = _residuals(passes, samples[1::2], lambda: show(next(done)))
        mean = (even_count * even_mean + odd.sum(0, dtype=np.float64)) / (even_count + len(odd))
        spread = [_factor(odd[:, site] - mean[site]) for site in sites]
    return Background(*(np.array(part, np.float32) for part in (mean, spread, components, variance)))


def sample_of(prompter: Prompter, text: str, context: int) -> Sample:
    """Tokenize an ordinary text. A chat goes through the model's template, and is read from its first message on."""
    token_ids = prompter.prompt_ids(text)
    first = SKIPPED_POSITIONS
    if text.startswith("User: "):
        turns = re.split(r"(?m)^(User|Assistant): ", text)[1:]
        messages = [
            {"role": role.lower(), "content": content.strip()}
            for role, content in zip(turns[0::2], turns[1::2], strict=True)
        ]
        with suppress(InvalidRequest):
            chat = prompter.encode_chat(Chat(messages, add_generation_prompt=False), LONGEST_TEXT)
            if chat.messages is not None and 0 in chat.messages:
                token_ids = chat.token_ids
                first = max(first, chat.messages.index(0))
    end = min(len(token_ids), LONGEST_TEXT, context)
    return Sample(token_ids[:end], np.arange(first, end))


def _residuals(passes: Passes, samples: Sequence[Sample], advance: Callable[[], None]) -> Floats:
    """The samples' residuals as `[positions, sites, width]`, without the attention sinks."""
    samples = [sample for sample in samples if len(sample.positions)]
    bundle = passes.bundle
    total = sum(len(sample.positions) for sample in samples)
    if not total:
        raise InvalidRequest(f"a context of {passes.context} tokens is too short for concepts (max_context)")
    stride = ceil_div(total, _MOST_ROWS) if bundle.width > _MOST_ROWS else 1
    chosen = [sample.positions[::stride] for sample in samples]
    rows = np.empty((sum(map(len, chosen)), len(bundle.sites), bundle.width), np.float32)
    count = 0
    for sample, positions in zip(samples, chosen, strict=True):
        found = passes.residuals(sample.token_ids, positions)
        norms = np.linalg.norm(found, axis=2)
        kept = found[(norms <= SINK_NORM * np.median(norms, axis=0)).all(1)]
        rows[count : count + len(kept)] = kept
        count += len(kept)
        advance()
    return rows[:count]


def _factor(rows: Doubles) -> Floats:
    """Return an F with `F^T F = rows^T rows / count` that has no more rows than columns."""
    factor = _principal_axes(rows) if len(rows) > rows.shape[1] else rows / np.sqrt(len(rows))
    return factor.astype(np.float32)


def _leading_components(rows: Floats) -> tuple[Floats, float]:
    """The leading principal components of the rows, and their mean variance over all directions."""
    centered = rows - rows.mean(0, dtype=np.float64)
    return _principal_axes(centered)[:COMPONENTS].astype(np.float32), float(np.square(centered).mean())


def _principal_axes(rows: Doubles) -> Doubles:
    """The rows' principal axes, longest first. Each is as long as the rows' root mean square along it.

    They come from the smaller of `rows^T rows` and `rows rows^T`, which is several times quicker than an SVD.
    """
    if len(rows) > rows.shape[1]:
        squares, vectors = np.linalg.eigh(rows.T @ rows)
        axes = np.sqrt(squares.clip(0))[:, None] * vectors.T
    else:
        axes = np.linalg.eigh(rows @ rows.T).eigenvectors.T @ rows
    return np.asarray(axes[::-1] / np.sqrt(len(rows)))
