"""What every decoder takes and gives, and interventions as its edit inputs."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from lensport.backend.buffers import Buffer, Floats, Ints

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
class Feed:
    """Tokens for one cache slot, from position `start`. A feed whose edits need a twin is followed by it."""

    slot: int
    start: int
    token_ids: list[int]
    max_length: int
    edits: tuple[Edit, ...] = ()

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


@dataclass(frozen=True, slots=True)
class Activations:
    """One step's vectors on the device, valid until the next step.

    The residual of site s at token t is row `s * tokens + t`, and feed i starts at token `offsets[i]`. The second
    half of the rows in use is for projections. `replayed` says that the step has one of the captured shapes.
    """

    vectors: Buffer  # [rows, width]
    tokens: int
    offsets: list[int]
    replayed: bool = False


class Decoder(Protocol):
    def batch_key(self, slot: int, start: int, length: int) -> Hashable:
        """Feeds may share a run only if their keys are equal."""

    def run(self, feeds: Sequence[Feed], *, project: bool) -> Activations:
        """`project` says that a projection will be asked for. After a failure the feeds' slots must be released."""

    def release(self, slot: int) -> None:
        """Forget the slot's sequence."""


def edit_inputs(feeds: Sequence[Feed], sites: int, width: int) -> dict[str, NDArray[Any]]:
    """`edit_vectors`, `edit_index` `[rounds, sites, tokens]` and `edit_twins` `[tokens]`, over all the feeds."""
    counts = Counter((feed.slot, edit.site) for feed in feeds for edit in feed.edits)
    tokens = sum(len(feed.token_ids) for feed in feeds)
    index = np.zeros((max(counts.values(), default=0), sites, tokens), np.int64)
    twins = np.arange(tokens, dtype=np.int64)
    rows = max((len(edit.vectors) for feed in feeds for edit in feed.edits), default=CONSTANT)
    vectors = [np.zeros((rows, width), np.float32)]
    offset = 0
    for feed in feeds:
        own, rounds = slice(offset, offset + len(feed.token_ids)), Counter[int]()
        positions = np.arange(feed.start, feed.end)
        for edit in feed.edits:
            where = positions > 0 if edit.positions is None else np.isin(positions, edit.positions)
            copies = np.zeros((1 if edit.constants is None else where.sum(), rows, width), np.float32)
            copies[:, : len(edit.vectors)] = edit.vectors
            if edit.constants is not None and edit.positions is not None:
                copies[:, CONSTANT] = edit.constants[np.searchsorted(edit.positions, positions[where])]
            index[rounds[edit.site], edit.site, own][where] = len(vectors) + np.arange(len(copies))
            vectors.extend(copies)
            rounds[edit.site] += 1
        if any(edit.needs_twin for edit in feed.edits):
            twins[own] += len(feed.token_ids)
        offset = own.stop
    return {"edit_vectors": np.stack(vectors), "edit_index": index, "edit_twins": twins}
