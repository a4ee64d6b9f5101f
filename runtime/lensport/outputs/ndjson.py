"""Write the protocol's messages as lines of JSON, escaped to ASCII.

Token lines are nearly all of a stream, and one of them has hundreds of entries. So no Python code runs for each entry.
An entry is cut into fragments, which are laid out in a NumPy array of bytes objects and then joined:

    ,{    "id":7,"text":"a","bytes_base64":"YQ==","logit":    12.5    ,"rank":2}

The second fragment is the token's *opening*, which is made once and kept in a table. The numbers of many entries are
formatted by one library call. The other fragments are the same in every row.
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
# This is about a millisecond's work. It is kept short, since the engine's thread may be waiting for the interpreter's
# lock meanwhile.
_ENTRIES_AT_ONCE = 4096
# A line with no results still takes about as long as this many entries.
_ENTRIES_IN_A_BARE_LINE = 8


def encode(value: object) -> bytes:
    """Write any value as one line. It is escaped to ASCII, since some clients also split lines at U+2028."""
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":"), allow_nan=False).encode() + b"\n"


def error_line(error: LensportError) -> bytes:
    """Write the line that reports an error."""
    return encode(messages.Error(error.code, str(error), error.fault))


class LineEncoder:
    """Writes the streams of one bundle, and keeps the opening of each token that has appeared in any of them."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._openings = np.empty(vocabulary.rows, object)
        self._known = np.zeros(vocabulary.rows, np.bool_)

    def stream(self, prepared: PreparedRequest, events: Iterable[Event]) -> Iterator[bytes]:
        """Turn a request's events into pieces of its answer. Each piece is one or more whole lines."""
        for event in events:
            if isinstance(event, RequestOutput):
                yield from self._token_lines(prepared, event)
            else:
                yield HEARTBEAT if event is None else encode(event)
            if isinstance(event, messages.Meta):
                yield b'{"kind":"prompt","tokens":%b}\n' % self.tokens(prepared.request.token_ids, prepared.messages)

    def tokens(self, token_ids: list[int], owners: list[int | None] | None = None) -> bytes:
        """Write some tokens as a JSON list. In a chat, `owners` has the index of each one's message."""
        fields = self._fields(token_ids)
        if owners is not None:
            fields = [
                b'%b,"message":%b' % (own, msgspec.json.encode(owner))
                for own, owner in zip(fields, owners, strict=True)
            ]
        return b"[%b]" % b",".join(b'{"position":%d,%b}' % pair for pair in enumerate(fields))

    def _token_lines(self, prepared: PreparedRequest, output: RequestOutput) -> Iterator[bytes]:
        """Write a line for each position of one output, a few positions at a time."""
        request = prepared.request
        is_read = set(output.read.tolist())
        entries = len(prepared.cells) * (request.top_k + len(request.pinned_ids))
        entries += 0 if output.scores is None else output.scores[0].size
        scores = {} if output.scores is None else dict(zip(output.read.tolist(), output.scores, strict=True))
        at_once = max(1, _ENTRIES_AT_ONCE // max(_ENTRIES_IN_A_BARE_LINE, entries))
        # This counts the positions that were read and are written. Each has a row of the readout for each column.
        done = 0
        for start in range(0, len(output.token_ids), at_once):
            fields = self._fields(output.token_ids[start : start + at_once])
            positions = range(output.first + start, output.first + start + len(fields))
            read = [position for position in positions if position in is_read]
            results, probes = {}, {}
            if read and output.reading is not None:
                rows = slice(done * len(request.columns), (done + len(read)) * len(request.columns))
                reported = report(output.reading, rows, request.pinned_ids)
                results = dict(zip(read, self._results(prepared, reported), strict=True))
                if output.probes is not None:
                    lines = (msgspec.json.encode(probed(prepared.sites, own)) for own in output.probes[done:])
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
        """Write each position's list of results, without the brackets around it."""
        entries = self._entries(reported, prepared.request.pinned_ids)
        by_position = entries.reshape(-1, len(prepared.request.columns), entries[0].size)
        cells = np.empty((len(by_position), len(prepared.cells), entries[0].size + 1), object)
        # A cell's first fragment closes the cell before it, and opens its own. The first cell has none to close.
        cells[:, :, 0] = [
            b']},{"mode":"%b","site":%b,"top":[' % (c.mode.encode(), _text(c.site)) for c in prepared.cells
        ]
        cells[:, 0, 0] = cells[0, 0, 0].removeprefix(b"]},")
        cells[:, :, 1:] = by_position[:, [cell.column for cell in prepared.cells]]
        return [b"".join(fragments) + b"]}" for fragments in cells.reshape(len(cells), -1).tolist()]

    def _entries(self, reported: Reported, pinned_ids: tuple[int, ...]) -> NDArray[Any]:
        """Lay out every entry's fragments, as `[rows, k + pins, fragments]`.

        They are the punctuation before it, its opening, its logit and its rank, and then any log-probability and the
        closing brace. Those of an entry that is not shown are empty.
        """
        k = reported.top_k
        rows, count = reported.ids.shape
        end = b"}" if reported.logprobs is None else b',"logprob":'
        entries = np.empty((rows, count, 4 if reported.logprobs is None else 6), object)
        entries[:, :, 0] = b",{"
        entries[:, 0, 0] = b"{"
        entries[:, :k, 1] = self._openings_of(reported.ids[:, :k])
        entries[:, :, 2] = _texts(reported.logits)
        entries[:, :k, 3] = [b',"rank":%d%b' % (rank, end) for rank in range(1, k + 1)]
        if pinned_ids:
            entries[:, k, 0] = b'],"pinned":[{'
            entries[:, k:, 1] = [b'"id":%d,"logit":' % token_id for token_id in pinned_ids]
            entries[:, k:, 3] = _texts(reported.ranks[:, k:], b',"rank":', end)
        if reported.logprobs is not None:
            entries[:, :, 4] = _texts(reported.logprobs)
            entries[:, :, 5] = b"}"
        if not reported.shown.all():
            entries[~reported.shown] = b""
        return entries

    def _fields(self, token_ids: list[int]) -> list[bytes]:
        """Give each token's `id`, `text` and `bytes_base64` fields, which are its opening without the last key."""
        return [each.removesuffix(b',"logit":') for each in self._openings_of(np.array(token_ids, np.int64)).tolist()]

    def _openings_of(self, ids: Ints) -> NDArray[Any]:
        """Look up the tokens' openings, in the shape of `ids`, and first make those that are not yet in the table."""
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
    """Write each number as JSON, between two fixed texts.

    All the numbers are encoded as one list, which is then split at its commas.
    """
    listed = msgspec.json.encode(numbers.ravel().tolist())[1:-1]
    if before or after:
        texts = (before + listed.replace(b",", after + b"\n" + before) + after).split(b"\n")
    else:
        texts = listed.split(b",")
    return np.fromiter(texts, object, len(texts)).reshape(numbers.shape)
