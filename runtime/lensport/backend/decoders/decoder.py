"""The interface that all decoders share, and the form in which they take interventions."""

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

# These say where each part of an `Edit` starts among its rows. Decoders of format 1 take only those before `CONSTANT`.
OWN = 0  # A, two rows
TWIN = 2  # B, two rows
WRITE = 4  # W, two rows
PUSH = 6  # u
CONSTANT = 7  # c
DROP = 8  # d
EDIT_ROWS = 9


@dataclass(frozen=True, slots=True)
class Edit:
    """An intervention at one site, in the one form that the graphs compute.

    The residual h becomes `h - d * h + (A h + B twin)^T W + norm(h) u + c`, where `twin` is the same token's residual
    in an unedited run. `engine/edits.py` writes each kind of intervention in this form.

    `positions` are absolute and ascending, and None means every position but 0. `constants` gives each of the positions
    its own c.
    """

    site: int
    vectors: Floats  # [7 or 9, width]: A, B and W of two rows each, then u, c and d
    positions: Ints | None
    needs_twin: bool
    constants: Floats | None = None  # [positions, width]


@dataclass(frozen=True, slots=True)
class SequenceInput:
    """The tokens that one step adds to one cache slot, starting at position `start`.

    If its edits need a twin, the next input of the step must be that twin: the same tokens, in another slot, with no
    edits.
    """

    slot: int
    start: int
    token_ids: list[int]
    max_length: int
    edits: tuple[Edit, ...] = ()

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


class Decoder(Protocol):
    """The part of a backend that runs the model's blocks, and keeps each sequence's state in a numbered slot.

    If the model is `recurrent`, its state can't be cut back to any earlier token, only to a checkpoint.
    """

    recurrent: bool

    def batch_key(self, slot: int, start: int, length: int) -> Hashable:
        """Return a key for `length` tokens from `start` in a slot. Only inputs with equal keys may share a run."""

    def run(self, seqs: Sequence[SequenceInput], *, project: bool) -> StepActivations:
        """Run one step, and return its residuals. If it fails, the caller must release the slots of all the inputs.

        `project` says whether any projection will be asked for, since the portable decoder computes those itself.
        """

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
    """Say whether any layer keeps recurrent state. Only attention's keys and values have a `length` axis."""
    return any("length" not in state.shape for state in states)


def shape_of(state: State, batch: int, length: int) -> tuple[int, ...]:
    """Return a state's shape with numbers in place of its named axes."""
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
    """Build a decoder's three inputs for the edits of a step, whose tokens are numbered across all its sequences.

    - `edit_vectors` is `[edits, rows, width]`, a table of the edits. Entry 0 is zeros, and changes nothing.
    - `edit_index` is `[rounds, sites, tokens]`, the entry that each round applies to each token. A second edit at the
      same site goes in a second round.
    - `edit_twins` is `[tokens]`, the number of each token's twin, or its own number if it has none.

    For example, take a swap at site 5 on three tokens from position 0, followed by their twin. Then `edit_index[0, 5]`
    is `[0, 1, 1, 0, 0, 0]`, and `edit_twins` is `[3, 4, 5, 3, 4, 5]`.
    """
    sites = shape.sites
    width = shape.width
    rows = shape.edit_rows
    counts = Counter((seq.slot, edit.site) for seq in seqs for edit in seq.edits)
    tokens = sum(len(seq.token_ids) for seq in seqs)
    index = np.zeros((max(counts.values(), default=0), sites, tokens), np.int64)
    twins = np.arange(tokens, dtype=np.int64)
    vectors = [np.zeros((rows, width), np.float32)]
    offset = 0
    for seq in seqs:
        own = slice(offset, offset + len(seq.token_ids))
        rounds = Counter[int]()
        positions = np.arange(seq.start, seq.end)
        for edit in seq.edits:
            where = positions > 0 if edit.positions is None else np.isin(positions, edit.positions)
            # One entry serves all the positions, unless each of them has its own constant.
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
