"""The long loop of a fit: rows of J, shared among the group, summed by the leader and saved as it goes."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from lensport.backend import heap
from lensport.errors import LensportError
from lensport.progress import progress_bar
from lensport.terminal import note
from lensport_exporter.fit import sweep_file
from lensport_exporter.fit.batching import RowBatching
from lensport_exporter.fit.checkpoint import Checkpoint, Progress
from lensport_exporter.fit.jacobian import PromptJacobian, Sweep, random_signs
from lensport_exporter.fit.processes import ProcessGroup
from lensport_exporter.model.structure import ModelStructure
from lensport_schemas.recipe import Method

_SHARE_OF_TIME_SAVING = 0.02
SECONDS_BETWEEN_SAVES = 30
_SECONDS_TO_ESTIMATE, _LONG_FIT_SECONDS = 10, 600


@dataclass(frozen=True, slots=True)
class _Band:
    """Rows `first ..` of one prompt, as a `Sweep`'s sums."""

    prompt: int
    first: int
    rows: torch.Tensor
    residual_sums: torch.Tensor
    cluster_sizes: torch.Tensor


@dataclass(frozen=True, slots=True)
class _UnderWay:
    """This process's sweep between two blocks, when the prompt's `rows_done` are worth that many whole rows."""

    prompt: int
    rows_done: float
    sweep: Sweep


def valid_positions(token_ids: list[int], skip: int) -> int:
    return max(0, len(token_ids) - 1 - skip)


def lead(
    structure: ModelStructure, checkpoint: Checkpoint, group: ProcessGroup, batching: RowBatching, folder: Path
) -> None:
    """Bring `checkpoint` to the end of its prompts. Ctrl-C saves it first."""
    progress, width = checkpoint.progress, structure.width
    lengths = [valid_positions(ids, progress.identity.skip_first) for ids in progress.prompts]
    saved, cost = time.monotonic(), 0.0

    def work(prompt: int, rows: float) -> int:
        return width * sum(lengths[:prompt]) + int(rows * sum(lengths[prompt : prompt + 1]))

    total, done = work(len(lengths), 0), work(progress.prompts_done, progress.rows_done)
    with _progress(progress.identity.method, total, done) as show, _deferred_interrupt() as interrupted:
        for event in bands(structure, progress, checkpoint.clusters, group, batching, folder):
            if isinstance(event, _Band):
                _add(checkpoint, event, lengths[event.prompt])
                show(work(progress.prompts_done, progress.rows_done))
                wait = min(SECONDS_BETWEEN_SAVES, cost / _SHARE_OF_TIME_SAVING)
            else:
                show(work(event.prompt, event.rows_done))
                wait = SECONDS_BETWEEN_SAVES
            stopping, start = interrupted.is_set(), time.monotonic()
            if stopping or start - saved >= wait:
                checkpoint.save(folder)
                cost = time.monotonic() - start
                # A group's sweeps are short, since only the leader could save its own.
                if isinstance(event, _UnderWay) and group.size == 1:
                    sweep_file.save_sweep(folder, progress, event.prompt, event.sweep)
                saved = time.monotonic()
            if stopping:
                note(f"The fit is saved in {folder}; run the same command to resume it")
                raise KeyboardInterrupt
    progress.prompts_done = len(lengths)
    checkpoint.save(folder)
    (folder / sweep_file.NAME).unlink(missing_ok=True)


def bands(
    structure: ModelStructure,
    progress: Progress,
    clusters: NDArray[np.float32],
    group: ProcessGroup,
    batching: RowBatching,
    folder: Path,
) -> Iterator[_Band | _UnderWay]:
    """All that `progress` still lacks. Each member computes its stripe of a band, and the leader gets the sum."""
    identity, width, first_row = progress.identity, structure.width, progress.rows_done
    may_restore = group.size == 1
    heap.keep_freed_memory()
    for index in range(progress.prompts_done, len(progress.prompts)):
        ids = progress.prompts[index]
        if not (positions := valid_positions(ids, identity.skip_first)):
            continue
        heap.return_freed_memory()
        jacobian = PromptJacobian(
            structure,
            ids,
            blocks=identity.sites,
            skip=identity.skip_first,
            batch=batching.batch,
            signs=random_signs(identity.seed, index, width, positions)
            if identity.estimator == "same_position"
            else None,
            relevance=identity.method != "jacobian",
            clusters=torch.from_numpy(clusters) if clusters.size else None,
        )
        sizes = jacobian.members.sum(-1).long()
        for first in range(first_row, width, batching.sweep * group.size):
            count = min(batching.sweep * group.size, width - first)
            rows = torch.zeros(1 + sizes.shape[1], len(identity.sites) - 1, count, width, device=group.device)
            stripe = rows[:, :, group.rank * batching.sweep : (group.rank + 1) * batching.sweep]
            if stripe.numel():
                sweep = jacobian.start(first + group.rank * batching.sweep, stripe.shape[2])
                if may_restore:
                    sweep_file.restore_sweep(folder, progress, index, sweep)
                    may_restore = False
                for share in jacobian.advance(sweep):
                    yield _UnderWay(index, first + share * count, sweep)
                stripe.copy_(sweep.sums)
            group.sum_to_leader(rows)
            yield _Band(index, first, rows.cpu(), jacobian.residual_sums, sizes)
        first_row = 0
        del jacobian
    heap.return_freed_memory()


def _add(checkpoint: Checkpoint, band: _Band, positions: int) -> None:
    if not band.rows.isfinite().all():
        raise LensportError(
            f"the Jacobian of prompt {band.prompt + 1} is not finite; fit in float32, or drop that prompt"
        )
    progress = checkpoint.progress
    half, end = sum(progress.counts) % 2, band.first + band.rows.shape[2]
    checkpoint.add(half, band.first, band.rows.numpy())
    progress.prompts_done, progress.rows_done = band.prompt, end
    if end == band.rows.shape[3]:
        checkpoint.residual_sums += band.residual_sums.numpy()
        if checkpoint.cluster_sizes.size:
            checkpoint.cluster_sizes += band.cluster_sizes.numpy()
        progress.counts[half] += 1
        progress.positions += positions
        progress.prompts_done, progress.rows_done = band.prompt + 1, 0


@contextmanager
def _progress(method: Method, total: int, first: int) -> Iterator[Callable[[int], None]]:
    """A progress bar that, once the fit proves long, names the quick method."""
    start, named = time.monotonic(), False
    quick = "mean-field" if method == "jacobian" else "mean-field-relevance"
    with progress_bar("Fitting", total, first) as show:

        def report(done: int) -> None:
            nonlocal named
            show(done)
            seconds = time.monotonic() - start
            if named or done <= first or seconds < _SECONDS_TO_ESTIMATE:
                return
            if (left := seconds * (total - done) / (done - first)) > _LONG_FIT_SECONDS:
                named = True
                note(
                    f"This exact fit has about {timedelta(seconds=round(left))} left. "
                    f"With another --out, --method {quick} gives an approximation in a small part of that time."
                )

        yield report


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """A first Ctrl-C only sets the event, so that the sums are never caught half updated. A second is immediate."""
    event = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield event
        return

    def defer(_number: int, _frame: object) -> None:
        event.set()
        signal.signal(signal.SIGINT, before)

    before = signal.signal(signal.SIGINT, defer)
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, before)
