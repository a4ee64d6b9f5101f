"""Four statistics by site that mark the workspace: the band of sites whose readout is worth reading.

They are those of "Verbalizable Representations Form a Global Workspace in Language Models". Before the band, the
readout is close to noise. After it, the readout is only the model's next token.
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
from lensport.outputs.chart import Chart, Line
from lensport.service.names import lens_index

# Persistence looks this many positions ahead.
NEARBY = 4
SHORTEST_PROMPT = 2 * NEARBY
_SHARE_OF_VARIANCE, _LEAST_RISE, _ROWS_AT_ONCE = 0.9, 0.1, 4096


class SiteStatistics(msgspec.Struct, frozen=True):
    """`top_1` and `top_10` are the shares of positions where the lens ranks the model's own next token that high.

    `kurtosis` is the median position's excess kurtosis of the logits, over the vocabulary. `persistence` is how much
    more log-probability a position's top token has at the next few positions than at all the others of its prompt.
    `dimensions` is the share of the residual's dimensions that holds 90% of the variance of the tokens' directions.
    """

    site: str
    block: int
    top_1: float
    top_10: float
    kurtosis: float
    persistence: float
    dimensions: float


class Workspace(msgspec.Struct, frozen=True):
    """`band` is the first and the last block to read, or None where the statistics mark none."""

    model: str
    lens: str
    prompts: int
    positions: int
    sites: list[SiteStatistics]
    band: tuple[int, int] | None

    def svg(self) -> str:
        panels = {
            "Excess kurtosis of the readout": {"median position": "kurtosis"},
            "Agreement with the model's next token": {"top 1": "top_1", "top 10": "top_10"},
            "Persistence of the top token, in nats": {f"next {NEARBY} positions, less all others": "persistence"},
            "Share of the dimensions in use": {"for 90% of the directions' variance": "dimensions"},
        }
        blocks, parts = [each.block for each in self.sites], []
        for number, (title, fields) in enumerate(panels.items()):
            lines = [Line(name, [getattr(each, field) for each in self.sites]) for name, field in fields.items()]
            chart = Chart(title=title, blocks=blocks, lines=lines, limits=_limits(lines), marked=self.band)
            parts.append(chart.svg(number % 2 * chart.width, number // 2 * chart.height))
        size = f'width="{2 * chart.width}" height="{2 * chart.height}"'
        return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


def measure_workspace(
    lens: Lens, bundle: Bundle, name: str | None, prompts: Sequence[list[int]], show: Callable[[int], None]
) -> Workspace:
    """`lens` has `bundle` open. Position 0 is left out. `show` is told how many prompts and sites are done."""
    chosen = bundle.lenses[lens_index(bundle, name)]
    sites, logits_of = [bundle.sites[site] for site in chosen.sites], _whole_readout(bundle)
    measured: list[list[np.ndarray]] = [[] for _ in sites]
    for done, token_ids in enumerate(prompts):
        projections = lens.activations(input_token_ids=token_ids, sites=sites, read_from=1, lens=name).projections
        next_tokens = logits_of(projections[:, -1]).argmax(1)
        for site, own in enumerate(measured):
            own.append(_by_position(logits_of(projections[:, site]), next_tokens))
            show(done * len(sites) + site + 1)
    scatter, found = _scatter_of_unembedding(bundle), []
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
    """From the earlier of the rises in kurtosis and in persistence, until the top token is mostly the model's own.

    The paper marks the start by the kurtosis, but in small models that rises only as the band ends.
    """
    before_output = list(itertools.takewhile(lambda each: each.top_1 < 0.5, sites))
    rises = [_rise([getattr(each, name) for each in before_output]) for name in ("kurtosis", "persistence")]
    starts = [rise for rise in rises if rise is not None]
    return (before_output[min(starts)].block, before_output[-1].block) if starts else None


def _rise(curve: list[float]) -> int | None:
    """Where a curve last passes a quarter of the way from its early level to its peak, if it more than doubles."""
    if not curve:
        return None
    early, peak = float(np.median(curve[: 1 + len(curve) // 4])), int(np.argmax(curve))
    if curve[peak] - early <= max(abs(early), _LEAST_RISE):
        return None
    level = early + (curve[peak] - early) / 4
    return 1 + max((place for place in range(peak) if curve[place] < level), default=-1)


def _whole_readout(bundle: Bundle) -> Callable[[Floats], Floats]:
    """From projections `[rows, width]` to every real token's logit. The engine hands out only the top ones."""
    readout = CpuProvider(bundle, BackendOptions(screening=False)).dense_readout()
    real = bundle.prompter.vocabulary.real

    def logits_of(projections: Floats) -> Floats:
        return readout.logits(HostMemory().upload(projections.copy()), np.arange(len(projections))).compress(real, 1)

    return logits_of


def _by_position(logits: Floats, next_tokens: np.ndarray) -> np.ndarray:
    """`[3, positions]`: the next token's rank, the kurtosis, and the persistence, which the last few positions lack."""
    count = len(logits)
    ranks = 1 + (logits > logits[np.arange(count), next_tokens, None]).sum(1)
    squares = np.square(logits - logits.mean(1, keepdims=True))
    kurtosis = np.square(squares).mean(1) / np.square(squares.mean(1)).clip(1e-30) - 3
    shifted = logits - logits.max(1, keepdims=True)
    # Row t has the log-probability of position t's top token, at every position.
    logprobs = shifted[:, logits.argmax(1)].T - np.log(np.exp(shifted).sum(1))
    persistence = np.full(count, np.nan)
    for t, row in enumerate(logprobs[: count - NEARBY]):
        persistence[t] = row[t + 1 : t + 1 + NEARBY].mean() - np.delete(row, t).mean()
    return np.stack([ranks, kurtosis, persistence])


def _scatter_of_unembedding(bundle: Bundle) -> Floats:
    """`W^T W`, for the real tokens' rows less their mean."""
    real, mean = np.flatnonzero(bundle.prompter.vocabulary.real), bundle.embeddings[layout.UNEMBEDDING_MEAN_KEY]
    scatter = np.zeros((bundle.width, bundle.width), np.float32)
    for part in equal_parts(len(real), _ROWS_AT_ONCE):
        rows = widened(bundle.unembedding[real[part]]) - mean
        scatter += rows.T @ rows
    return scatter


def _dimensions(scatter: Floats, matrix: Floats) -> float:
    """The tokens' directions are the rows of `W J`, so their variances are the eigenvalues of `J^T W^T W J`."""
    explained = np.cumsum(np.linalg.eigvalsh(matrix.T @ scatter @ matrix)[::-1].clip(0), dtype=np.float64)
    return float(np.searchsorted(explained, _SHARE_OF_VARIANCE * explained[-1]) + 1) / len(explained)


def _limits(lines: Sequence[Line]) -> tuple[float, float]:
    """The least four round steps that span 0 and all the values."""
    values = [0.0, *(value for line in lines for value in line.values)]
    low, high = min(values), max(values)
    for step in (factor * 10.0**power for power in range(-3, 7) for factor in (1, 2, 2.5, 5)):
        start = float(np.floor(low / step)) * step
        if start + 4 * step >= high:
            break
    return start, start + 4 * step
