"""Replay PyTorch's golden values through the engine, to prove the numbers on this provider and machine."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from lensport.engine.engine import Engine
from lensport.engine.job import EngineRequest, Job, lens_index
from lensport.errors import LensportError
from lensport_schemas.reports import GoldenCase
from lensport_schemas.requests import MODES


@dataclass(frozen=True, slots=True)
class Replayed:
    """`error` is the largest logit error over its row's standard deviation; infinite if the run failed."""

    name: str
    error: float
    failure: str | None = None


def all_lenses(sites: int) -> list[int]:
    """For each site, then each mode: the order of golden values."""
    return [lens_index(site, mode, sites) for site in range(sites) for mode in MODES]


def replay(engine: Engine, cases: Sequence[GoldenCase], *, together: bool = True) -> list[Replayed]:
    """Each case with its pins, through the dense readout, and without, through the screen if there is one.

    `together` submits all at once, so that their steps are batched.
    """
    sites = len(engine.bundle.sites)
    jobs: Iterable[tuple[GoldenCase, Job]]
    jobs = ((case, engine.submit(_plan(case, sites, pins))) for case in cases for pins in (case.pinned_token_ids, []))
    return [_outcome(job, case, sites) for case, job in (list(jobs) if together else jobs)]


def require_replay(engine: Engine) -> float:
    """The short replay that doubles as a warm-up. Gives its error, or refuses wrong numbers."""
    golden = engine.bundle.golden
    worst = max(replay(engine, golden.cases[:1]), key=lambda result: result.error)
    if worst.error > golden.tolerance:
        cause = worst.failure or f"logits are off by {worst.error:.3g} standard deviations, over {golden.tolerance:.3g}"
        raise LensportError(f"the replay of PyTorch's golden values failed on {engine.graphs.device.provider}: {cause}")
    return worst.error


def _plan(case: GoldenCase, sites: int, pins: list[int]) -> EngineRequest:
    forced = tuple(case.token_ids[case.prompt_length :])
    return EngineRequest(
        token_ids=case.token_ids[: case.prompt_length],
        lenses=tuple(dict.fromkeys(all_lenses(sites))),
        max_new_tokens=len(forced),
        top_k=len(case.positions[0].top_logits[0]),
        pinned_ids=tuple(pins),
        forced=forced,
    )


def _outcome(job: Job, case: GoldenCase, sites: int) -> Replayed:
    kind = "top and pinned" if job.plan.pinned_ids else "top"
    name = f"{kind} logits of {case.prompt_length} prompt tokens and {len(job.plan.forced)} steps"
    try:
        return Replayed(name, _error(job, case, sites))
    except LensportError as failure:
        return Replayed(name, np.inf, str(failure))


def _error(job: Job, case: GoldenCase, sites: int) -> float:
    readings = [part.reading for part in job.results() if part is not None and part.reading is not None]
    top = np.concatenate([reading.logits for reading in readings])
    pinned = np.concatenate([reading.pinned_logits for reading in readings])
    order = np.array([job.plan.lenses.index(lens) for lens in all_lenses(sites)])
    errors = []
    for golden in case.positions:
        rows, spread = golden.position * len(job.plan.lenses) + order, np.array(golden.spread)[:, None]
        errors.append(np.abs(top[rows] - golden.top_logits) / spread)
        if job.plan.pinned_ids:
            errors.append(np.abs(pinned[rows] - golden.pinned_logits) / spread)
    return float(np.nan_to_num(np.concatenate(errors, axis=None), nan=np.inf, posinf=np.inf).max())
