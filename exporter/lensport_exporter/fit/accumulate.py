"""The main loop of an exact fit, which computes rows of J, adds them to the checkpoint, and saves it now and then.

Each prompt's J is computed in *bands* of rows. Under `torchrun`, every process computes its own *stripe* of a band,
which is one sweep, and the leader receives the whole band. For example, two processes with sweeps of 64 rows take rows
0 to 63 and 64 to 127 of the first band.
"""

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

# A checkpoint is saved after every band if that takes at most this share of the time, and otherwise less often.
_SHARE_OF_TIME_SAVING = 0.02
SECONDS_BETWEEN_SAVES = 30
# After 10 seconds the time left can be estimated. If it is over 10 minutes, the quick method is suggested.
_SECONDS_TO_ESTIMATE = 10
_LONG_FIT_SECONDS = 600


@dataclass(frozen=True, slots=True)
class _Band:
    """Finished rows of one prompt's J, from row `first` on. `rows` has the shape of `Sweep.sums`."""

    prompt: int
    first: int
    rows: torch.Tensor
    residual_sums: torch.Tensor
    cluster_sizes: torch.Tensor


@dataclass(frozen=True, slots=True)
class _UnderWay:
    """A report from between two blocks of a sweep. The prompt's work so far is worth `rows_done` whole rows."""

    prompt: int
    rows_done: float
    sweep: Sweep


def valid_positions(token_ids: list[int], skip: int) -> int:
    """Count a prompt's positions that enter the average: all but the first `skip` and the last."""
    return max(0, len(token_ids) - 1 - skip)


def lead(
    structure: ModelStructure, checkpoint: Checkpoint, group: ProcessGroup, batching: RowBatching, folder: Path
) -> None:
    """Run the fit as its leader, until `checkpoint` includes all its prompts. Ctrl-C saves it before stopping."""
    progress = checkpoint.progress
    width = structure.width
    lengths = [valid_positions(ids, progress.identity.skip_first) for ids in progress.prompts]
    saved = time.monotonic()
    cost = 0.0

    def work(prompt: int, rows: float) -> int:
        """Measure the work up to so many rows of a prompt, as rows times positions."""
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
            stopping = interrupted.is_set()
            start = time.monotonic()
            if stopping or start - saved >= wait:
                checkpoint.save(folder)
                cost = time.monotonic() - start
                # Only the leader could save its sweep, so a group uses short sweeps and saves none.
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
    """Compute the bands that `progress` still lacks. Every process runs this, and only the leader gets them whole."""
    identity = progress.identity
    width = structure.width
    first_row = progress.rows_done
    may_restore = group.size == 1
    heap.keep_freed_memory()
    for index in range(progress.prompts_done, len(progress.prompts)):
        ids = progress.prompts[index]
        if not (positions := valid_positions(ids, identity.skip_first)):
            continue
        heap.return_freed_memory()
        signs = random_signs(identity.seed, index, width, positions) if identity.estimator == "same_position" else None
        jacobian = PromptJacobian(
            structure,
            ids,
            blocks=identity.sites,
            skip=identity.skip_first,
            batch=batching.batch,
            signs=signs,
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
            yield _Band(index, first, rows.cpu(), residual_sums=jacobian.residual_sums, cluster_sizes=sizes)
        first_row = 0
        del jacobian
    heap.return_freed_memory()


def _add(checkpoint: Checkpoint, band: _Band, positions: int) -> None:
    """Add a band to the checkpoint. A prompt's last band also counts the prompt, its positions and its residuals."""
    if not band.rows.isfinite().all():
        raise LensportError(
            f"the Jacobian of prompt {band.prompt + 1} is not finite; fit in float32, or drop that prompt"
        )
    progress = checkpoint.progress
    half = sum(progress.counts) % 2
    end = band.first + band.rows.shape[2]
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
    """Show a progress bar, and suggest the mean-field method once if the fit proves long."""
    start = time.monotonic()
    named = False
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
    """Make a first Ctrl-C only set an event, so that the sums are never half updated. A second one is immediate."""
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
