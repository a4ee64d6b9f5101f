"""Run one step on a back end: the decoder, then J, then one readout for all the step's sequences."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from lensport.backend.buffers import Floats, Ints
from lensport.backend.decoder import Activations, Feed
from lensport.backend.loading import Backend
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
        kept = self._download(activations, shares, rows)
        return [self._advance(share, readings, own) for share, own in zip(shares, kept, strict=True)]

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
        wanting = [s for s in shares if len(s.read) and max(s.sequence.request.columns) >= self._sites]
        if not wanting:
            return None
        columns = np.array(sorted(set().union(*(share.sequence.request.columns for share in wanting))))
        tokens = np.sort(np.concatenate([share.tokens for share in wanting]))
        return self.backend.projector.project(activations, columns[columns >= self._sites] - self._sites, tokens)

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
            queries.append(Query(rows.ravel(), request.top_k, request.words_only, request.pinned_ids, request.logprobs))
        if sequence.finish_reason or share.end < len(sequence.token_ids):
            return
        greedy = not request.temperature
        is_read = share.readout is not None and share.read[-1] == share.end - 1 and last_site in request.columns
        if is_read and greedy and not request.words_only:
            share.next_token = share.readout
            share.next_row = rows.size - len(request.columns) + request.columns.index(last_site)
            return
        draw = None if greedy else Draw(request.temperature, request.seed, share.end - len(request.token_ids))
        share.next_token = len(queries)
        queries.append(Query(np.array([last_site * activations.tokens + share.last_token]), 1, draw=draw))

    def _download(self, activations: Activations, shares: list[_Share], rows: list[Ints]) -> list[Floats | None]:
        wanted = [share.sequence.request.keep_activations for share in shares]
        if not any(wanted):
            return [None] * len(shares)
        vectors = self.backend.device.memory.read(activations.vectors.rows(0, 2 * self._sites * activations.tokens))
        return [vectors[own] if keep else None for own, keep in zip(rows, wanted, strict=True)]

    def _advance(self, share: _Share, readings: list[Reading], activations: Floats | None) -> Outcome:
        sequence, start = share.sequence, share.sequence.delivered
        reading, ahead = (None if place is None else readings[place] for place in (share.readout, share.next_token))
        if not all(found.finite for found in (reading, ahead) if found is not None):
            where = f"position {start}" if share.end == start + 1 else f"positions {start} to {share.end - 1}"
            return LensportError(f"the model gave non-finite values (NaN or infinity) at {where}")
        sequence.computed = share.end
        if share.end <= start:
            return []
        results = [ResultChunk(start, sequence.token_ids[start : share.end], share.read, reading, activations)]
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
        if token_id in self._eos_ids:
            sequence.finish_reason = "stop"
        elif len(sequence.token_ids) == sequence.max_length:
            sequence.finish_reason = "length"
