"""The mean-field fit: forwards through the blocks for their mean Jacobians, then backwards to multiply those."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lensport.backend import heap
from lensport.errors import LensportError
from lensport.progress import progress_bar
from lensport.terminal import note
from lensport_exporter.fit.accumulate import valid_positions
from lensport_exporter.fit.checkpoint import Checkpoint, Identity
from lensport_exporter.fit.meanfield.saved import SavedBlocks
from lensport_exporter.fit.meanfield.stream import Batch, BlockStream
from lensport_exporter.fit.meanfield.sublayer import Averager, Positions, sublayers
from lensport_exporter.fit.meanfield.tape import Tape, record
from lensport_exporter.fit.result import Matrices
from lensport_exporter.lenses import convergence
from lensport_exporter.model.structure import ModelStructure

# Where a core takes many backward passes, this many are made at a time.
_PASSES = {"cpu": 2, "cuda": 8}
# The halves of the corpus are compared on about this many rows of J.
_COMPARED_ROWS = 128


def fit_mean_field(
    structure: ModelStructure, checkpoint: Checkpoint, folder: Path, device: torch.device, passes: int | None
) -> Matrices:
    """Fit all the checkpoint's prompts, and return the matrices. Each block is saved as soon as it is done."""
    progress = checkpoint.progress
    identity = checkpoint.progress.identity
    usable = [ids for ids in progress.prompts if valid_positions(ids, identity.skip_first)]
    halves = sorted(filter(None, (usable[0::2], usable[1::2])), key=lambda half: -max(map(len, half)))
    saved = SavedBlocks(folder, progress)
    passes = passes or _PASSES[device.type]
    wanted = range(identity.sites[0] + 1, identity.sites[-1] + 1)
    missing = [block for block in wanted if saved.load(block) is None]
    if len(missing) < len(wanted):
        note(f"Resuming the fit in {folder}, which has {len(wanted) - len(missing)} of its {len(wanted)} blocks")
    if missing or progress.prompts_done < len(progress.prompts):
        try:
            checkpoint.residual_sums[...] = _run_blocks(structure, identity, halves, missing, saved, device, passes)
        except KeyboardInterrupt:
            note(f"The finished blocks are saved in {folder}; run the same command to resume the fit")
            raise
        progress.prompts_done = len(progress.prompts)
        progress.counts = [len(halves[0]), len(usable) - len(halves[0])]
        progress.positions = sum(valid_positions(ids, identity.skip_first) for ids in usable)
        checkpoint.save(folder)
    transports, half_rows = _multiply(saved, identity.sites, progress.counts, structure.width, device)
    agreements = convergence.split_half(identity.sites[:-1], half_rows, progress.counts)
    return Matrices(transports, agreements, device=device.type, batch_size=passes)


@torch.enable_grad()
def _run_blocks(
    structure: ModelStructure,
    identity: Identity,
    halves: list[list[list[int]]],
    missing: list[int],
    saved: SavedBlocks,
    device: torch.device,
    passes: int,
) -> NDArray[np.float64]:
    """Run the prompts through the blocks, and save the sums of the `missing` ones.

    Returns each site's residuals summed over the valid positions, as `[sites, width]`.
    """
    heap.keep_freed_memory()
    stream = BlockStream(structure, halves, identity.skip_first)
    residual_sums = []
    batches = [batch for half in stream.halves for batch in half]
    prompts = sum(map(len, halves))
    with progress_bar("Fitting", (identity.sites[-1] + 1) * prompts) as show:
        done = 0

        def advance(index: int, block: ModelStructure, batch: Batch, where: torch.device) -> Tape:
            nonlocal done
            show(done)
            run = partial(batch.run, index, block.blocks[0])
            tape = record(block, run, batch.residual.to(where), relevance=identity.method == "mean-field-relevance")
            if not tape.output.isfinite().all():
                raise LensportError("the model's residuals are not finite on a prompt of this corpus")
            batch.residual = tape.output.detach().cpu()
            done += len(batch.shares)
            return tape

        for index in range(identity.sites[-1] + 1):
            # A model that is already on GPUs, because it sampled its prompts there, stays where it is.
            where = next((w.device for w in structure.blocks[index].parameters() if w.is_cuda), device)
            with stream.block(index, where) as block:
                run_batch = partial(advance, index, block, where=where)
                if index in missing:
                    saved.save(index, _block_sums(index, stream.halves, run_batch, passes))
                else:
                    for batch in batches:
                        run_batch(batch)
            if index in identity.sites:
                sums = [batch.residual[batch.shares > 0].sum(0, dtype=torch.float64) for batch in batches]
                residual_sums.append(torch.stack(sums).sum(0).numpy())
        show(done)
    heap.return_freed_memory()
    return np.stack(residual_sums)


def _block_sums(
    index: int, halves: list[list[Batch]], run_batch: Callable[[Batch], Tape], passes: int
) -> NDArray[np.float32]:
    """Sum the Jacobians of one block's sublayers over each half of the prompts, as `[halves, sublayers, out, in]`."""
    averagers: list[Averager] = []

    def add(batch: Batch) -> None:
        tapes = sublayers(run_batch(batch))
        if not averagers:
            averagers.extend(Averager(f"a sublayer of block {index}") for _ in tapes)
        for averager, tape in zip(averagers, tapes, strict=True):
            averager.add(tape, Positions(batch.shares.to(tape.input.device), passes))

    sums = []
    for half in halves:
        for batch in half:
            add(batch)
        sums.append([averager.take().cpu().numpy() for averager in averagers])
    found = np.array(sums)
    if not np.isfinite(found).all():
        raise LensportError(f"the mean Jacobian of block {index} is not finite on this corpus")
    return found


def _multiply(
    saved: SavedBlocks, sites: list[int], counts: list[int], width: int, device: torch.device
) -> tuple[list[NDArray[np.float32]], list[list[NDArray[np.float32]]]]:
    """Multiply the mean Jacobians together, from the target block backwards.

    Returns J for each site but the target, and for each of those some rows of the J that each half gives alone.
    """
    whole = torch.eye(width, device=device)
    half_rows: list[Tensor] = [whole[:: max(1, width // _COMPARED_ROWS)] for count in counts if count]
    transports = []
    rows = []
    with progress_bar("Multiplying", sites[-1] - sites[0]) as show:
        for block in range(sites[-1], sites[0], -1):
            if (sums := saved.load(block)) is None:
                raise LensportError(f"{saved.path(block)} changed during the fit; run the same command again")
            for sublayer in reversed(torch.from_numpy(sums).to(device).unbind(1)):
                whole = whole @ (sublayer.sum(0) / sum(counts))
                half_rows = [
                    own @ total / count for own, total, count in zip(half_rows, sublayer, counts, strict=False)
                ]
            if block - 1 in sites:
                transports.append(whole.cpu().numpy())
                rows.append([own.cpu().numpy() for own in half_rows])
            show(sites[-1] - block + 1)
    return transports[::-1], rows[::-1]
