"""The engine's input and output: a checked request, and the arrays of its results."""

import hashlib
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from lensport.backend.activations import Column
from lensport.backend.buffers import Floats, Ints
from lensport.backend.decoders.decoder import Edit
from lensport.backend.readouts.readout import Reading
from lensport.engine.logprobs import LogprobsRequest, TokenLogprobs
from lensport.engine.scoring import Scorer
from lensport.engine.slots import CacheKey
from lensport_schemas.requests import MODES, Mode

FinishReason = Literal["stop", "length"]
# Each position counts for this much in a job's queue, so that results with no arrays also fill it.
_BYTES_A_POSITION = 1024


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineRequest:
    """A request that has been checked, with its text tokenized and its names looked up.

    Each position that is read gets a readout of every one of the `columns`. `read_positions` are in ascending order,
    and None reads every position. With `keep_activations`, the columns' vectors are returned in place of their
    readouts. `probes` are multiplied with the residuals at `probe_sites`. `lens` is an index into the bundle's lenses.
    `turn_end` is where a chat's last closed turn ends. The chat's next prompt is sure to be the same up to there.
    """

    token_ids: list[int]
    columns: tuple[Column, ...]
    max_new_tokens: int = 0
    top_k: int = 1
    words_only: bool = False
    pinned_ids: tuple[int, ...] = ()
    pin_groups: tuple[int, ...] = ()  # see `Query`
    logprobs: bool = False
    temperature: float = 0.0
    seed: int = 0
    edits: tuple[Edit, ...] = ()
    read_positions: Ints | None = None
    keep_activations: bool = False
    lens: int = 0
    top_p: float = 1.0
    stop: tuple[bytes, ...] = ()
    probes: Floats | None = None  # [probes, width]
    probe_sites: tuple[int, ...] = ()
    cache_salt: str | None = None
    turn_end: int | None = None
    scorer: Scorer | None = None  # of concepts, at the positions that are read
    token_logprobs: LogprobsRequest | None = None

    @property
    def slots(self) -> int:
        """The number of cache slots that it needs. A swap needs two, since it runs an unedited twin beside itself."""
        return 1 + any(edit.needs_twin for edit in self.edits)

    @property
    def cache_key(self) -> CacheKey:
        """What decides, besides the tokens, how far this request may share a prefix with another."""
        digest = hashlib.sha256()
        for edit in self.edits:
            parts = [edit.vectors, edit.positions, edit.constants]
            shapes = [None if part is None else part.shape for part in parts]
            digest.update(repr((edit.site, edit.needs_twin, shapes)).encode())
            digest.update(b"".join(part.tobytes() for part in parts if part is not None))
        # An edit with no positions spares only position 0, and one token is not worth a copy.
        starts = [0 if edit.positions is None else int(min(edit.positions, default=0)) for edit in self.edits]
        first_edit = min(starts, default=None)
        return CacheKey(salt=self.cache_salt, slots=self.slots, edits=digest.digest(), first_edit=first_edit)

    def positions_read(self, start: int, end: int) -> Ints:
        """The positions from `start` up to `end` at which anything is read or scored."""
        reads = bool(self.columns) or self.scorer is not None
        if not reads:
            return np.arange(0)
        if self.read_positions is None:
            return np.arange(start, end)
        first, last = np.searchsorted(self.read_positions, [start, end])
        return self.read_positions[first:last]


def column_of(site: int, mode: Mode, lens: int, sites: int) -> Column:
    """The column for a site in a mode. The last site has one column for both modes, since its J is the identity."""
    return Column(site, lens if mode == "jacobian" and site < sites - 1 else None)


def all_columns(sites: int) -> list[Column]:
    """The columns of every site in each mode, through the first lens. The last site's appears twice."""
    return [column_of(site, mode, 0, sites) for site in range(sites) for mode in MODES]


@dataclass(frozen=True, slots=True)
class RequestOutput:
    """The results for some consecutive positions of a request, from `first` on.

    `read` lists those of the positions that were read. `reading` has one row for each of them and each column, with the
    columns of one position next to each other.
    """

    first: int
    token_ids: list[int]
    read: Ints
    reading: Reading | None = None
    activations: Floats | None = None  # [read, columns, width]
    probes: NDArray[np.float64] | None = None  # [read, probe sites, probes]
    scores: Floats | None = None  # [read, concept sites, concepts], NaN where a concept is not scored
    token_logprobs: TokenLogprobs | None = None  # of the tokens that these positions predict

    @property
    def nbytes(self) -> int:
        parts = (self.reading, self.activations, self.probes, self.scores, self.token_logprobs)
        arrays = sum(part.nbytes for part in parts if part is not None)
        return _BYTES_A_POSITION * len(self.token_ids) + arrays
