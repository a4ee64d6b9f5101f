"""What every decoder takes and gives, and interventions as its edit inputs."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from lensport.backend.activations import StepActivations
from lensport.backend.buffers import Floats, Ints
from lensport.bundle.folder import Bundle
from lensport_schemas.manifest import State

# Where each part of an edit starts among its rows. The decoders of format 1 take only the rows before `CONSTANT`.
OWN, TWIN, WRITE, PUSH, CONSTANT, DROP, EDIT_ROWS = 0, 2, 4, 6, 7, 8, 9


@dataclass(frozen=True, slots=True)
class Edit:
    """`h - d * h + (A h + B twin)^T W + norm(h) u + c` at one site. `twin` is the same token's unedited residual.

    `positions` are absolute and ascend; None means all but 0. With `constants`, each position has its own c.
    """

    site: int
    vectors: Floats  # [7 or 9, width]: A, B and W of two rows each, then u, c and d
    positions: Ints | None
    needs_twin: bool
    constants: Floats | None = None  # [positions, width]


@dataclass(frozen=True, slots=True)
class SequenceInput:
    """Tokens for one cache slot, from position `start`. A seq whose edits need a twin is followed by it."""

    slot: int
    start: int
    token_ids: list[int]
    max_length: int
    edits: tuple[Edit, ...] = ()

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


class Decoder(Protocol):
    """Runs the model's blocks, and keeps each sequence's state in a numbered slot.

    A `recurrent` model's state can't be cut back to an earlier token, only to a checkpoint.
    """

    recurrent: bool

    def batch_key(self, slot: int, start: int, length: int) -> Hashable:
        """Inputs may share a run only if their keys are equal."""

    def run(self, seqs: Sequence[SequenceInput], *, project: bool) -> StepActivations:
        """`project` says that a projection will be asked for. After a failure the seqs' slots must be released."""

    def release(self, slot: int) -> None:
        """Forget the slot's sequence."""

    def checkpoint(self, slot: int) -> None:
        """Keep a copy of the slot's recurrent state as it is now, in place of any earlier copy."""

    def reuse(self, source: int, target: int, length: int) -> None:
        """Make `target` hold the first `length` tokens of `source`, and no trace of any later one.

        `target` is an empty slot, or `source` itself. For a recurrent model it is `source`, and `length` is either all
        that the slot holds or the length at its checkpoint.
        """


def is_recurrent(states: Sequence[State]) -> bool:
    return any("length" not in state.shape for state in states)


def shape_of(state: State, batch: int, length: int) -> tuple[int, ...]:
    sizes = {"batch": batch, "length": length}
    return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in state.shape)


@dataclass(frozen=True, slots=True)
class DecoderShape:
    """The sizes of a decoder's inputs and outputs. `edit_rows` is how many rows of an edit its graph takes."""

    sites: int
    width: int
    edit_rows: int

    @classmethod
    def of(cls, bundle: Bundle) -> "DecoderShape":
        return cls(len(bundle.sites), bundle.width, bundle.manifest.lensport.edit_rows)


def edit_inputs(seqs: Sequence[SequenceInput], shape: DecoderShape) -> dict[str, NDArray[Any]]:
    """`edit_vectors`, `edit_index` `[rounds, sites, tokens]` and `edit_twins` `[tokens]`, over all the seqs."""
    sites, width, rows = shape.sites, shape.width, shape.edit_rows
    counts = Counter((seq.slot, edit.site) for seq in seqs for edit in seq.edits)
    tokens = sum(len(seq.token_ids) for seq in seqs)
    index = np.zeros((max(counts.values(), default=0), sites, tokens), np.int64)
    twins = np.arange(tokens, dtype=np.int64)
    vectors = [np.zeros((rows, width), np.float32)]
    offset = 0
    for seq in seqs:
        own, rounds = slice(offset, offset + len(seq.token_ids)), Counter[int]()
        positions = np.arange(seq.start, seq.end)
        for edit in seq.edits:
            where = positions > 0 if edit.positions is None else np.isin(positions, edit.positions)
            copies = np.zeros((1 if edit.constants is None else where.sum(), rows, width), np.float32)
            copies[:, : len(edit.vectors)] = edit.vectors
            if edit.constants is not None and edit.positions is not None:
                copies[:, CONSTANT] = edit.constants[np.searchsorted(edit.positions, positions[where])]
            index[rounds[edit.site], edit.site, own][where] = len(vectors) + np.arange(len(copies))
            vectors.extend(copies)
            rounds[edit.site] += 1
        if any(edit.needs_twin for edit in seq.edits):
            twins[own] += len(seq.token_ids)
        offset = own.stop
    return {"edit_vectors": np.stack(vectors), "edit_index": index, "edit_twins": twins}
