"""The long loop of a fit: rows of J, shared among the group, summed by the leader and saved as it goes."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from lensport.backend import heap
from lensport.errors import LensportError
from lensport.terminal import note
from lensport_exporter.fit.batching import RowBatching
from lensport_exporter.fit.checkpoint import Checkpoint, Progress
from lensport_exporter.fit.jacobian import PromptJacobian, random_signs
from lensport_exporter.fit.processes import ProcessGroup
from lensport_exporter.model.structure import ModelStructure
from lensport_exporter.progress import progress_bar

_SHARE_OF_TIME_SAVING = 0.02


@dataclass(frozen=True, slots=True)
class _Band:
    """Rows `first ..` of one prompt's J `[sites but the last, rows, width]`."""

    prompt: int
    first: int
    rows: torch.Tensor
    residual_sums: torch.Tensor


def valid_positions(token_ids: list[int], skip: int) -> int:
    return max(0, len(token_ids) - 1 - skip)


def lead(
    structure: ModelStructure, checkpoint: Checkpoint, group: ProcessGroup, batching: RowBatching, folder: Path
) -> None:
    """Bring `checkpoint` to the end of its prompts. Ctrl-C saves it first, and only the band under way is lost."""
    progress, width = checkpoint.progress, structure.width
    lengths = [valid_positions(ids, progress.identity.skip_first) for ids in progress.prompts]
    due = 0.0

    def work(prompt: int, rows: float) -> int:
        return width * sum(lengths[:prompt]) + int(rows * sum(lengths[prompt : prompt + 1]))

    with (
        progress_bar("Fitting", work(len(lengths), 0), work(progress.prompts_done, progress.rows_done)) as show,
        _deferred_interrupt() as interrupted,
    ):

        def report(prompt: int, rows: float) -> None:
            show(work(prompt, rows))
            if interrupted.is_set():
                checkpoint.save(folder)
                note(f"The fit is saved in {folder}; run the same command to resume it")
                raise KeyboardInterrupt

        for band in bands(structure, progress, group, batching, report):
            _add(checkpoint, band, lengths[band.prompt])
            if (start := time.monotonic()) >= due:
                checkpoint.save(folder)
                due = start + (time.monotonic() - start) / _SHARE_OF_TIME_SAVING
            report(progress.prompts_done, progress.rows_done)
    progress.prompts_done = len(lengths)
    checkpoint.save(folder)


def bands(
    structure: ModelStructure,
    progress: Progress,
    group: ProcessGroup,
    batching: RowBatching,
    report: Callable[[int, float], None] = lambda *_: None,
) -> Iterator[_Band]:
    """All that `progress` still lacks. Each member computes its stripe of a band, and the leader gets the sum.

    `report` gets a prompt's index, and how many of its rows are done.
    """
    identity, width, first_row = progress.identity, structure.width, progress.rows_done
    heap.keep_freed_memory()

    def report_share(share: float) -> None:
        report(index, first + share * rows.shape[1])

    for index in range(progress.prompts_done, len(progress.prompts)):
        ids = progress.prompts[index]
        if not (positions := valid_positions(ids, identity.skip_first)):
            continue
        heap.return_freed_memory()
        signs = random_signs(identity.seed, index, width, positions) if identity.estimator == "same_position" else None
        jacobian = PromptJacobian(
            structure, ids, blocks=identity.sites, skip=identity.skip_first, batch=batching.batch, signs=signs
        )
        for first in range(first_row, width, batching.sweep * group.size):
            count = min(batching.sweep * group.size, width - first)
            rows = torch.zeros(len(identity.sites) - 1, count, width, device=group.device)
            stripe = rows[:, group.rank * batching.sweep : (group.rank + 1) * batching.sweep]
            if stripe.numel():
                stripe.copy_(jacobian.rows(first + group.rank * batching.sweep, stripe.shape[1], report_share))
            group.sum_to_leader(rows)
            yield _Band(index, first, rows.cpu(), jacobian.residual_sums)
        first_row = 0
        del jacobian
    heap.return_freed_memory()


def _add(checkpoint: Checkpoint, band: _Band, positions: int) -> None:
    if not band.rows.isfinite().all():
        raise LensportError(
            f"the Jacobian of prompt {band.prompt + 1} is not finite; fit in float32, or drop that prompt"
        )
    progress = checkpoint.progress
    half, end = sum(progress.counts) % 2, band.first + band.rows.shape[1]
    checkpoint.halves[half, :, band.first : end] += band.rows.numpy()
    progress.prompts_done, progress.rows_done = band.prompt, end
    if end == band.rows.shape[2]:
        checkpoint.residual_sums += band.residual_sums.numpy()
        progress.counts[half] += 1
        progress.positions += positions
        progress.prompts_done, progress.rows_done = band.prompt + 1, 0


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
