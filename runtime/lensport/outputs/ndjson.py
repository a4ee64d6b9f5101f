"""The protocol's lines, as ASCII-escaped JSON.

Token lines are nearly all of a stream, so no Python runs for each of their entries. A token's fields come from a
table, all the numbers from one library call, and the fragments are laid out in an array and joined.
"""

import base64
import json
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from lensport.backend.buffers import Floats, Ints
from lensport.engine.request import RequestOutput
from lensport.errors import LensportError
from lensport.outputs.numbers import Reported, probed, report, scored
from lensport.service.requests import PreparedRequest
from lensport.service.service import Event
from lensport.text.vocabulary import Vocabulary
from lensport_schemas import messages

HEARTBEAT = b"\n"
# About a millisecond's work. The engine's thread may be waiting for the interpreter's lock meanwhile.
_ENTRIES_AT_ONCE = 4096


def encode(value: object) -> bytes:
    """Escaped to ASCII, since some clients split lines at U+2028 too."""
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":"), allow_nan=False).encode() + b"\n"


def error_line(error: LensportError) -> bytes:
    return encode(messages.Error(error.code, str(error), error.fault))


class LineEncoder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        # Filled as tokens first appear.
        self._openings = np.empty(vocabulary.rows, object)
        self._known = np.zeros(vocabulary.rows, np.bool_)

    def stream(self, prepared: PreparedRequest, events: Iterable[Event]) -> Iterator[bytes]:
        """Each piece is one or more whole lines."""
        for event in events:
            if isinstance(event, RequestOutput):
                yield from self._token_lines(prepared, event)
            else:
                yield HEARTBEAT if event is None else encode(event)
            if isinstance(event, messages.Meta):
                yield b'{"kind":"prompt","tokens":%b}\n' % self.tokens(prepared.request.token_ids, prepared.messages)

    def tokens(self, token_ids: list[int], owners: list[int | None] | None = None) -> bytes:
        """`owners` are a chat's tokens' messages."""
        fields = self._fields(token_ids)
        if owners is not None:
            fields = [
                b'%b,"message":%b' % (own, msgspec.json.encode(owner))
                for own, owner in zip(fields, owners, strict=True)
            ]
        return b"[%b]" % b",".join(b'{"position":%d,%b}' % pair for pair in enumerate(fields))

    def _token_lines(self, prepared: PreparedRequest, chunk: RequestOutput) -> Iterator[bytes]:
        request, is_read = prepared.request, set(chunk.read.tolist())
        entries = len(prepared.cells) * (request.top_k + len(request.pinned_ids))
        entries += 0 if chunk.scores is None else chunk.scores[0].size
        scores = {} if chunk.scores is None else dict(zip(chunk.read.tolist(), chunk.scores, strict=True))
        at_once, done = max(1, _ENTRIES_AT_ONCE // max(8, entries)), 0
        for start in range(0, len(chunk.token_ids), at_once):
            fields = self._fields(chunk.token_ids[start : start + at_once])
            positions = range(chunk.first + start, chunk.first + start + len(fields))
            read = [position for position in positions if position in is_read]
            results, probes = {}, {}
            if read and chunk.reading is not None:
                rows = slice(done * len(request.columns), (done + len(read)) * len(request.columns))
                reported = report(chunk.reading, rows, request.pinned_ids)
                results = dict(zip(read, self._results(prepared, reported), strict=True))
                if chunk.probes is not None:
                    lines = (msgspec.json.encode(probed(prepared.sites, own)) for own in chunk.probes[done:])
                    probes = {position: b',"probes":' + line for position, line in zip(read, lines, strict=False)}
                done += len(read)
            yield b"".join(
                b'{"kind":"token","position":%d,%b,"generated":%b,"results":[%b]%b%b}\n'
                % (
                    position,
                    own,
                    b"true" if position >= len(request.token_ids) else b"false",
                    results.get(position, b""),
                    probes.get(position, b""),
                    _concepts_field(prepared, scores[position]) if position in scores else b"",
                )
                for position, own in zip(positions, fields, strict=True)
            )

    def _results(self, prepared: PreparedRequest, reported: Reported) -> list[bytes]:
        """Each position's results, without their brackets."""
        entries = self._entries(reported, prepared.request.pinned_ids)
        by_position = entries.reshape(-1, len(prepared.request.columns), entries[0].size)
        cells = np.empty((len(by_position), len(prepared.cells), entries[0].size + 1), object)
        cells[:, :, 0] = [
            b']},{"mode":"%b","site":%b,"top":[' % (c.mode.encode(), _text(c.site)) for c in prepared.cells
        ]
        cells[:, 0, 0] = cells[0, 0, 0].removeprefix(b"]},")
        cells[:, :, 1:] = by_position[:, [cell.column for cell in prepared.cells]]
        return [b"".join(fragments) + b"]}" for fragments in cells.reshape(len(cells), -1).tolist()]

    def _entries(self, reported: Reported, pinned_ids: tuple[int, ...]) -> NDArray[Any]:
        """`[rows, k + pins, fragments]`: an entry's opening, its logit, its rank, and its log-probability if any."""
        k, (rows, count) = reported.top_k, reported.ids.shape
        end = b"}" if reported.logprobs is None else b',"logprob":'
        entries = np.empty((rows, count, 4 if reported.logprobs is None else 6), object)
        entries[:, :, 0] = [b"{", *[b",{"] * (k - 1), *[b'],"pinned":[{', *[b",{"] * count][: count - k]]
        entries[:, :k, 1] = self._openings_of(reported.ids[:, :k])
        entries[:, :, 2] = _texts(reported.logits)
        entries[:, :k, 3] = [b',"rank":%d%b' % (rank, end) for rank in range(1, k + 1)]
        if pinned_ids:
            entries[:, k:, 1] = [b'"id":%d,"logit":' % token_id for token_id in pinned_ids]
            entries[:, k:, 3] = _texts(reported.ranks[:, k:], b',"rank":', end)
        if reported.logprobs is not None:
            entries[:, :, 4], entries[:, :, 5] = _texts(reported.logprobs), b"}"
        if not reported.shown.all():
            entries[~reported.shown] = b""
        return entries

    def _fields(self, token_ids: list[int]) -> list[bytes]:
        return [each.removesuffix(b',"logit":') for each in self._openings_of(np.array(token_ids, np.int64)).tolist()]

    def _openings_of(self, ids: Ints) -> NDArray[Any]:
        for token_id in set(ids[~self._known[ids]].tolist()):
            exact = self._vocabulary.bytes_of(token_id)
            fields = (token_id, _text(exact.decode(errors="replace")), base64.b64encode(exact))
            self._openings[token_id] = b'"id":%d,"text":%b,"bytes_base64":"%b","logit":' % fields
            self._known[token_id] = True
        return self._openings[ids]


def _concepts_field(prepared: PreparedRequest, scores: Floats) -> bytes:
    return b',"concepts":' + msgspec.json.encode(scored(prepared.concept_sites or [], scores))


def _text(text: str) -> bytes:
    return json.dumps(text).encode()


def _texts(numbers: NDArray[Any], before: bytes = b"", after: bytes = b"") -> NDArray[Any]:
    """Each number as JSON, between two fixed texts."""
    listed = msgspec.json.encode(numbers.ravel().tolist())[1:-1]
    if before or after:
        texts = (before + listed.replace(b",", after + b"\n" + before) + after).split(b"\n")
    else:
        texts = listed.split(b",")
    return np.fromiter(texts, object, len(texts)).reshape(numbers.shape)
