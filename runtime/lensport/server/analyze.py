"""`POST /v1/lens/analyze`, and the two routes that prepare its input: `tokenize` and `transcript`."""

import json
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial

import falcon

from lensport.engine.job import Job
from lensport.outputs.ndjson import LineEncoder, error_line
from lensport.server.access import Access
from lensport.server.admission import Admission
from lensport.server.bodies import BodyReader, reader_left_of
from lensport.server.metrics import Metrics
from lensport.server.settings import Settings
from lensport.server.streams import STREAM_HEADERS, Stream
from lensport.service.body import typed
from lensport.service.service import Service
from lensport.transcripts.document import transcript_in
from lensport_schemas.requests import TranscriptRequest

NDJSON = "application/x-ndjson"
# A line is sent in pieces of this size.
_PIECE_BYTES = 2**17


class Analyze:
    """The responders of the three routes."""

    def __init__(
        self,
        service: Service,
        settings: Settings,
        access: Access,
        admission: Admission,
        bodies: BodyReader,
        metrics: Metrics,
    ) -> None:
        self._service = service
        self._settings = settings
        self._access = access
        self._admission = admission
        self._metrics = metrics
        self._bodies = bodies
        self._encoder = LineEncoder(service.bundle.prompter.vocabulary)

    def on_post(self, request: falcon.Request, response: falcon.Response) -> None:
        self._access.check(request)
        self._service.engine.require_alive()
        with ExitStack() as stack:
            permits = stack.enter_context(self._admission.acquire())
            prepared = self._bodies.process(request, self._service.prepare, admitted=True)
            permits.grow_to(prepared.request.slots)
            job = self._service.submit(prepared, reader_left_of(request))
            # From here on the stream owns the permits, and gives them back when it closes.
            stack.pop_all()
        response.content_type = NDJSON
        response.set_headers(STREAM_HEADERS)
        lines = self._encoder.stream(prepared, self._service.events(prepared, job, self._settings.heartbeat))
        finish = partial(self._finish, request, job, permits.count)
        response.stream = Stream(_in_pieces(lines, job), error_line, finish)

    def on_post_tokenize(self, request: falcon.Request, response: falcon.Response) -> None:
        self._access.check(request)
        self._service.engine.require_alive()
        response.data = self._bodies.process(request, self._tokenize, admitted=False)

    def _tokenize(self, fields: object) -> bytes:
        found = self._service.checker.tokenize(fields)
        exact = b"null" if found.exact_id is None else self._encoder.tokens([found.exact_id])[1:-1]
        return b'{"tokens":%b,"token":%b,"bundle_digest":"%b","ignored":%b}\n' % (
            self._encoder.tokens(found.encoded.token_ids, found.encoded.messages),
            exact,
            found.bundle_digest.encode(),
            json.dumps(found.encoded.ignored).encode(),
        )

    def on_post_transcript(self, request: falcon.Request, response: falcon.Response) -> None:
        self._access.check(request)
        response.data = self._bodies.process(request, _plain_transcript, admitted=False)

    def _finish(self, request: falcon.Request, job: Job, permits: int, outcome: str) -> None:
        """Stop a stream's job, give back its permits, and record how it ended."""
        left = job.reader_left
        job.cancel()
        self._admission.release(permits)
        outcome = "disconnected" if left and outcome != "done" else outcome
        self._metrics.finish(request, 200, outcome, prompt_tokens=len(job.request.token_ids), positions=job.positions)


def _plain_transcript(fields: object) -> bytes:
    transcript = transcript_in(typed(fields, TranscriptRequest).text)
    return json.dumps(asdict(transcript)).encode() + b"\n"


def _in_pieces(lines: Iterator[bytes], job: Job) -> Generator[bytes, None, None]:
    """Cut lines into pieces. One line can be megabytes, and a slow reader's way through it is progress too."""
    for data in lines:
        for start in range(0, len(data), _PIECE_BYTES):
            yield data[start : start + _PIECE_BYTES]
            job.note_progress()
