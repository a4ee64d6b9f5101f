"""Measure four statistics by site that mark the workspace, which is the band of sites that are worth reading.

They are those of "Verbalizable Representations Form a Global Workspace in Language Models". Before the band, the
readout is close to noise. After it, the readout is only the model's next token.

The statistics need every token's logit, so each prompt costs one dense readout at every site, on the CPU. Each site
also takes one eigendecomposition of a matrix `[width, width]`.
"""

import itertools
from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from lensport.backend.backend import BackendOptions
from lensport.backend.buffers import Floats, equal_parts
from lensport.backend.memory import HostMemory
from lensport.backend.providers.cpu import CpuProvider
from lensport.bundle import layout
from lensport.bundle.folder import Bundle
from lensport.bundle.tensors import widened
from lensport.client.lens import Lens
from lensport.outputs.chart import STEPS, Chart, Line
from lensport.service.names import lens_index

# Persistence looks this many positions ahead.
NEARBY = 4
SHORTEST_PROMPT = 2 * NEARBY
_SHARE_OF_VARIANCE = 0.9
# A curve that starts near zero doubles at once, so it must also gain this much to count as rising.
_LEAST_RISE = 0.1
# The band is over once the lens's top token is the model's own at this share of the positions.
_MOSTLY = 0.5
# The unembedding is widened to float32 this many rows at a time, to bound the memory.
_ROWS_AT_ONCE = 4096
_NORMAL_KURTOSIS = 3


class SiteStatistics(msgspec.Struct, frozen=True):
    """The statistics of one site.

    Attributes:
        site: The site's name.
        block: Its block's number.
        top_1: The share of the positions at which the lens's top token is the model's own next token.
        top_10: The share at which that token is among the lens's top 10.
        kurtosis: The excess kurtosis of the logits over the vocabulary, at the median position. It is high when a few
            tokens stand out.
        persistence: How much more log-probability a position's top token has at the next few positions than at all the
            others of its prompt.
        dimensions: The share of the residual's dimensions that holds 90% of the variance of the tokens' directions.
    """

    site: str
    block: int
    top_1: float
    top_10: float
    kurtosis: float
    persistence: float
    dimensions: float


class Workspace(msgspec.Struct, frozen=True):
    """Every site's statistics. `band` is the first and the last block to read, or None if they mark no band."""

    model: str
    lens: str
    prompts: int
    positions: int
    sites: list[SiteStatistics]
    band: tuple[int, int] | None

    def svg(self) -> str:
        """Draw the four statistics as two rows of two charts, with the band shaded."""
        panels = {
            "Excess kurtosis of the readout": {"median position": "kurtosis"},
            "Agreement with the model's next token": {"top 1": "top_1", "top 10": "top_10"},
            "Persistence of the top token, in nats": {f"next {NEARBY} positions, less all others": "persistence"},
            "Share of the dimensions in use": {"for 90% of the directions' variance": "dimensions"},
        }
        blocks = [each.block for each in self.sites]
        parts = []
        for number, (title, fields) in enumerate(panels.items()):
            lines = [Line(name, [getattr(each, field) for each in self.sites]) for name, field in fields.items()]
            chart = Chart(title=title, blocks=blocks, lines=lines, limits=_limits(lines), marked=self.band)
            parts.append(chart.svg(number % 2 * chart.width, number // 2 * chart.height))
        size = f'width="{2 * chart.width}" height="{2 * chart.height}"'
        return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


def measure_workspace(
    lens: Lens, bundle: Bundle, name: str | None, prompts: Sequence[list[int]], show: Callable[[int], None]
) -> Workspace:
    """Measure every site of one lens. Position 0 is left out, since it is an attention sink.

    Args:
        lens: The open bundle, which runs the model.
        bundle: The same bundle, for its weights.
        name: The lens's name, or None for the first.
        prompts: The prompts' token ids. Each has at least `SHORTEST_PROMPT`.
        show: Is told how many steps are done. Each site has one step for each prompt, and one more.
    """
    chosen = bundle.lenses[lens_index(bundle, name)]
    sites = [bundle.sites[site] for site in chosen.sites]
    logits_of = _whole_readout(bundle)
    measured: list[list[np.ndarray]] = [[] for _ in sites]
    for done, token_ids in enumerate(prompts):
        projections = lens.activations(input_token_ids=token_ids, sites=sites, read_from=1, lens=name).projections
        # The last site gives the model's own logits.
        next_tokens = logits_of(projections[:, -1]).argmax(1)
        for site, own in enumerate(measured):
            own.append(_by_position(logits_of(projections[:, site]), next_tokens))
            show(done * len(sites) + site + 1)
    scatter = _scatter_of_unembedding(bundle)
    found = []
    for site, own in zip(chosen.sites, measured, strict=True):
        ranks, kurtosis, persistence = np.concatenate(own, 1)
        found.append(
            SiteStatistics(
                site=bundle.sites[site],
                block=bundle.manifest.sites[site].order,
                top_1=float((ranks == 1).mean()),
                top_10=float((ranks <= 10).mean()),
                kurtosis=float(np.median(kurtosis)),
                persistence=float(np.nanmean(persistence)),
                dimensions=_dimensions(scatter, chosen.matrix(site)),
            )
        )
        show(len(prompts) * len(sites) + len(found))
    return Workspace(bundle.manifest.model.repo_id, chosen.name, len(prompts), len(ranks), found, suggest_band(found))


def suggest_band(sites: Sequence[SiteStatistics]) -> tuple[int, int] | None:
    """Choose the first and the last block of the band, if the statistics mark one.

    It starts at the rise in kurtosis or in persistence, whichever is earlier, and ends before the top token is mostly
    the model's own. The paper marks the start by the kurtosis alone, but in small models that rises only as the band
    ends.
    """
    before_output = list(itertools.takewhile(lambda each: each.top_1 < _MOSTLY, sites))
    rises = [_rise([getattr(each, name) for each in before_output]) for name in ("kurtosis", "persistence")]
    starts = [rise for rise in rises if rise is not None]
    return (before_output[min(starts)].block, before_output[-1].block) if starts else None


def _rise(curve: list[float]) -> int | None:
    """Find where a curve last passes a quarter of the way from its early level to its peak.

    The early level is the median of its first quarter. A curve that does not more than double from there has no rise.
    """
    if not curve:
        return None
    early = float(np.median(curve[: 1 + len(curve) // 4]))
    peak = int(np.argmax(curve))
    if curve[peak] - early <= max(abs(early), _LEAST_RISE):
        return None
    level = early + (curve[peak] - early) / 4
    return 1 + max((place for place in range(peak) if curve[place] < level), default=-1)


def _whole_readout(bundle: Bundle) -> Callable[[Floats], Floats]:
    """Make a function from projections `[rows, width]` to the logits of every real token.

    The engine can't serve here, since it hands out only the top tokens.
    """
    readout = CpuProvider(bundle, BackendOptions(screening=False)).dense_readout()
    real = bundle.prompter.vocabulary.real

    def logits_of(projections: Floats) -> Floats:
        return readout.logits(HostMemory().upload(projections.copy()), np.arange(len(projections))).compress(real, 1)

    return logits_of


def _by_position(logits: Floats, next_tokens: np.ndarray) -> np.ndarray:
    """Measure one site at each position of a prompt, from its logits `[positions, tokens]`.

    The result is `[3, positions]`: the next token's rank, the kurtosis, and the persistence. The last few positions
    have too few after them for a persistence, and get NaN.
    """
    count = len(logits)
    ranks = 1 + (logits > logits[np.arange(count), next_tokens, None]).sum(1)
    squares = np.square(logits - logits.mean(1, keepdims=True))
    kurtosis = np.square(squares).mean(1) / np.square(squares.mean(1)).clip(1e-30) - _NORMAL_KURTOSIS
    shifted = logits - logits.max(1, keepdims=True)
    # Row t has the log-probability of position t's top token, at every position.
    logprobs = shifted[:, logits.argmax(1)].T - np.log(np.exp(shifted).sum(1))
    persistence = np.full(count, np.nan)
    for t, row in enumerate(logprobs[: count - NEARBY]):
        persistence[t] = row[t + 1 : t + 1 + NEARBY].mean() - np.delete(row, t).mean()
    return np.stack([ranks, kurtosis, persistence])


def _scatter_of_unembedding(bundle: Bundle) -> Floats:
    """Compute `W^T W`, where W has the real tokens' rows of the unembedding, less their mean."""
    real = np.flatnonzero(bundle.prompter.vocabulary.real)
    mean = bundle.embeddings[layout.UNEMBEDDING_MEAN_KEY]
    scatter = np.zeros((bundle.width, bundle.width), np.float32)
    for part in equal_parts(len(real), _ROWS_AT_ONCE):
        rows = widened(bundle.unembedding[real[part]]) - mean
        scatter += rows.T @ rows
    return scatter


def _dimensions(scatter: Floats, matrix: Floats) -> float:
    """Find the share of the dimensions that holds most of the variance of the tokens' directions.

    The directions are the rows of `W J`, so their variances along the principal axes are the eigenvalues of `J^T W^T W
    J`.
    """
    largest_first = np.linalg.eigvalsh(matrix.T @ scatter @ matrix)[::-1].clip(0)
    explained = np.cumsum(largest_first, dtype=np.float64)
    return float(np.searchsorted(explained, _SHARE_OF_VARIANCE * explained[-1]) + 1) / len(explained)


def _limits(lines: Sequence[Line]) -> tuple[float, float]:
    """Choose the ends of a chart's axis: the smallest round steps whose ticks span 0 and all the values."""
    values = [0.0, *(value for line in lines for value in line.values)]
    low, high = min(values), max(values)
    for step in (factor * 10.0**power for power in range(-3, 7) for factor in (1, 2, 2.5, 5)):
        start = float(np.floor(low / step)) * step
        if start + STEPS * step >= high:
            break
    return start, start + STEPS * step
