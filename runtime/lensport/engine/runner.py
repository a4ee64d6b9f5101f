"""Run one step on a back end: the decoder, then J, then one readout for all the step's sequences."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lensport.backend.buffers import Floats, Ints
from lensport.backend.decoder import Activations, Feed
from lensport.backend.loading import Backend
from lensport.backend.projection import Wanted
from lensport.backend.readout import Query, Reading
from lensport.backend.sampling import Draw
from lensport.bundle.folder import Bundle
from lensport.engine.request import ResultChunk
from lensport.engine.scheduler import Chunk
from lensport.engine.sequence import Sequence
from lensport.errors import LensportError

Outcome = list[ResultChunk] | LensportError


@dataclass(slots=True)
class _Share:
    """One chunk's part of a step. Its answers are at `readout` and `next_token` among the step's queries."""

    sequence: Sequence
    end: int
    read: Ints  # positions
    tokens: Ints  # the same, as the step's tokens
    last_token: int
    readout: int | None = None
    next_token: int | None = None
    next_row: int = 0
    activations: Floats | None = None
    probes: NDArray[np.float64] | None = None


class ModelRunner:
    def __init__(self, backend: Backend, bundle: Bundle) -> None:
        self.backend, self.bundle = backend, bundle
        self._sites = len(bundle.sites)
        self._eos_ids = frozenset(bundle.manifest.lensport.text.eos_ids)

    def batches(self, chunks: list[Chunk]) -> list[list[Chunk]]:
        """The chunks in groups that can each be one `step`."""
        groups: dict[Hashable, list[Chunk]] = defaultdict(list)
        for chunk in sorted(chunks, key=lambda chunk: chunk.sequence.slots):
            sequence = chunk.sequence
            key = self.backend.decoder.batch_key(sequence.slots[0], sequence.computed, chunk.length)
            groups[sequence if sequence.isolated else key].append(chunk)
        return list(groups.values())

    def step(self, chunks: list[Chunk]) -> list[Outcome]:
        """Move each sequence on, and give its new results or its error.

        If it raises, no sequence has moved on, but their slots may have: recurrent state can't be stepped twice.
        """
        activations, shares = self._decode(chunks)
        projected = self._project(activations, shares)
        rows = [self._rows(share, activations, projected) for share in shares]
        queries: list[Query] = []
        for share, own in zip(shares, rows, strict=True):
            self._ask(share, own, activations, queries)
        readings = self.backend.readout.read(activations.vectors, queries, replay=activations.replayed)
        for share, own in zip(shares, rows, strict=True):
            self._download(activations, share, own)
        return [self._advance(share, readings) for share in shares]

    def _decode(self, chunks: list[Chunk]) -> tuple[Activations, list[_Share]]:
        feeds: list[Feed] = []
        firsts = []
        for chunk in chunks:
            sequence, start = chunk.sequence, chunk.sequence.computed
            token_ids, (own, *twins) = sequence.token_ids[start : start + chunk.length], sequence.slots
            firsts.append(len(feeds))
            feeds.append(Feed(own, start, token_ids, sequence.max_length, sequence.request.edits))
            feeds += [Feed(twin, start, token_ids, sequence.max_length) for twin in twins]
        project = any(max(chunk.sequence.request.columns, default=0) >= self._sites for chunk in chunks)
        activations, shares = self.backend.decoder.run(feeds, project=project), []
        for chunk, first in zip(chunks, firsts, strict=True):
            sequence, end = chunk.sequence, feeds[first].end
            read = sequence.request.positions_read(sequence.delivered, end)
            shift = activations.offsets[first] - sequence.computed
            shares.append(_Share(sequence, end, read, read + shift, end - 1 + shift))
        return activations, shares

    def _project(self, activations: Activations, shares: list[_Share]) -> Ints | None:
        by_lens: dict[int, list[_Share]] = defaultdict(list)
        for share in shares:
            if len(share.read) and max(share.sequence.request.columns) >= self._sites:
                by_lens[share.sequence.request.lens].append(share)
        wanted = []
        for lens, own in by_lens.items():
            columns = np.array(sorted(set().union(*(share.sequence.request.columns for share in own))))
            tokens = np.sort(np.concatenate([share.tokens for share in own]))
            wanted.append(Wanted(lens, columns[columns >= self._sites] - self._sites, tokens))
        return self.backend.projector.project(activations, wanted) if wanted else None

    def _rows(self, share: _Share, activations: Activations, projected: Ints | None) -> Ints:
        """`[positions read, columns]`, as rows of the activations."""
        columns = np.array(share.sequence.request.columns, np.int64)
        sites, tokens = columns % self._sites, share.tokens[:, None]
        residuals = sites * activations.tokens + tokens
        return residuals if projected is None else np.where(columns == sites, residuals, projected[sites, tokens])

    def _ask(self, share: _Share, rows: Ints, activations: Activations, queries: list[Query]) -> None:
        sequence, request, last_site = share.sequence, share.sequence.request, self._sites - 1
        if rows.size and not request.keep_activations:
            share.readout = len(queries)
            wanted = request.top_k, request.words_only, request.pinned_ids, request.logprobs
            queries.append(Query(rows.ravel(), *wanted, pin_groups=request.pin_groups))
        if sequence.finish_reason or share.end < len(sequence.token_ids):
            return
        greedy = not request.temperature
        is_read = share.readout is not None and share.read[-1] == share.end - 1 and last_site in request.columns
        if is_read and greedy and not request.words_only:
            share.next_token = share.readout
            share.next_row = rows.size - len(request.columns) + request.columns.index(last_site)
            return
        index = share.end - len(request.token_ids)
        draw = None if greedy else Draw(request.temperature, request.seed, index, request.top_p)
        share.next_token = len(queries)
        queries.append(Query(np.array([last_site * activations.tokens + share.last_token]), 1, draw=draw))

    def _download(self, activations: Activations, share: _Share, rows: Ints) -> None:
        request = share.sequence.request
        if request.keep_activations and rows.size:
            share.activations = self._vectors(activations, rows)
        if request.probes is not None and rows.size:
            residuals = self._vectors(
                activations, np.array(request.probe_sites) * activations.tokens + share.tokens[:, None]
            )
            share.probes = np.einsum("tsw,pw->tsp", residuals, request.probes, dtype=np.float64)

    def _vectors(self, activations: Activations, rows: Ints) -> Floats:
        """`[positions, columns, width]`. Each column's rows ascend and lie close, so they come in one copy."""
        memory, vectors = self.backend.device.memory, activations.vectors
        spans = [memory.read(vectors.rows(int(own[0]), int(own[-1] - own[0]) + 1))[own - own[0]] for own in rows.T]
        return np.stack(spans, 1)

    def _advance(self, share: _Share, readings: list[Reading]) -> Outcome:
        sequence, start = share.sequence, share.sequence.delivered
        reading, ahead = (None if place is None else readings[place] for place in (share.readout, share.next_token))
        finite = [found.finite for found in (reading, ahead) if found is not None]
        finite += [bool(np.isfinite(found).all()) for found in (share.activations, share.probes) if found is not None]
        if not all(finite):
            where = f"position {start}" if share.end == start + 1 else f"positions {start} to {share.end - 1}"
            return LensportError(f"the model gave non-finite values (NaN or infinity) at {where}")
        sequence.computed = share.end
        if share.end <= start:
            return []
        results = [
            ResultChunk(
                start, sequence.token_ids[start : share.end], share.read, reading, share.activations, share.probes
            )
        ]
        sequence.delivered = share.end
        if ahead is not None:
            self._extend(sequence, int(ahead.ids[share.next_row, 0]))
            unread = sequence.request.positions_read(share.end, share.end + 1)
            if sequence.finish_reason and not len(unread):
                # Nothing is read at the last token, so the decoder need not see it.
                results.append(ResultChunk(share.end, sequence.token_ids[-1:], unread))
                sequence.delivered += 1
        return results

    def _extend(self, sequence: Sequence, token_id: int) -> None:
        sequence.token_ids.append(token_id)
        if token_id in self._eos_ids or self._reached_stop(sequence):
            sequence.finish_reason = "stop"
        elif len(sequence.token_ids) == sequence.max_length:
            sequence.finish_reason = "length"

    def _reached_stop(self, sequence: Sequence) -> bool:
        """Each token has a byte or more, so a stop text that has just ended lies within that many last tokens."""
        request = sequence.request
        if not request.stop:
            return False
        start = max(len(request.token_ids), len(sequence.token_ids) - max(map(len, request.stop)))
        tail = b"".join(map(self.bundle.prompter.vocabulary.bytes_of, sequence.token_ids[start:]))
        return any(stop in tail for stop in request.stop)
