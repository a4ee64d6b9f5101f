"""A bundle in this process, answering with the very messages that a server would send."""

import dataclasses
import json
import weakref
from collections.abc import Generator
from contextlib import closing
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from lensport.backend.readouts.readout import concatenated
from lensport.bundle.lenses import listed_lenses
from lensport.client.answers import StreamMessage
from lensport.client.ranks import RanksAndScores
from lensport.outputs.numbers import report, rounded_scores
from lensport.outputs.typed import MessageBuilder
from lensport.service.attribution import AttributionService
from lensport.service.body import parse_body
from lensport.service.limits import NO_LIMITS
from lensport.service.requests import PreparedRequest
from lensport.service.service import Service
from lensport.service.vectors import Vectors, VectorService
from lensport_schemas.attribution import Attribution
from lensport_schemas.messages import Decomposition, Direction, Tokenized

_STEPS_IN_FLIGHT = 8


class Local:
    """`concurrency` requests at once keep its batches full, and so do `tokens_in_flight` tokens."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.close = weakref.finalize(self, service.engine.close)
        self.concurrency = service.backend.cache_size.slots
        self.tokens_in_flight = _STEPS_IN_FLIGHT * service.backend.step_sizes.tokens
        self._vectors = VectorService(service)
        self._attributions = AttributionService(service)
        self._builder = MessageBuilder(service.bundle.prompter.vocabulary)

    def manifest(self) -> dict[str, Any]:
        manifest = self.service.bundle.manifest
        build = replace(manifest.lensport, lenses=listed_lenses(manifest))
        return dict(json.loads(msgspec.json.encode(replace(manifest, lensport=build))))

    def tokenize(self, body: bytes) -> Tokenized:
        return self._builder.tokenized(self.service.checker.tokenize(parse_body(body, NO_LIMITS)))

    def messages(self, body: bytes) -> Generator[StreamMessage, None, None]:
        prepared = self._prepare(body)
        with closing(self.service.events(prepared, self.service.submit(prepared))) as events:
            yield from self._builder.stream(prepared, events)

    def ranks(self, request: dict[str, Any], pin_groups: tuple[int, ...]) -> RanksAndScores:
        """Straight from the engine's arrays. The request asks for log-probabilities, and generates nothing."""
        prepared = self.service.prepare(request)
        asked = dataclasses.replace(prepared.request, top_k=0, pin_groups=pin_groups)
        outputs = list(self.service.run(dataclasses.replace(prepared, request=asked)))
        by_position = [own for output in outputs if output.scores is not None for own in output.scores]
        scores = rounded_scores(np.array(by_position))
        if not asked.columns:
            return RanksAndScores(self.digest(), np.zeros(0, np.int64), np.zeros(0), scores)
        reading = concatenated([output.reading for output in outputs if output.reading])
        reported = report(reading, slice(None), asked.pinned_ids)
        columns = [cell.column for cell in prepared.cells]

        def by_cell(rows: NDArray[Any]) -> NDArray[Any]:
            """Turn `[positions * columns, pins]` into `[positions, sites, modes, pins]`. Cells may share a column."""
            cells = rows.reshape(-1, len(asked.columns), len(asked.pinned_ids))[:, columns]
            return cells.reshape(len(cells), len(prepared.sites), len(prepared.modes), -1)

        assert reported.logprobs is not None
        return RanksAndScores(self.digest(), by_cell(reported.ranks), by_cell(reported.logprobs), scores)

    def tokenize_input(self, fields: dict[str, Any]) -> Tokenized:
        return self._builder.tokenized(self.service.checker.tokenize(fields))

    def digest(self) -> str | None:
        return self.service.bundle.digest

    def activations(self, body: bytes) -> Vectors:
        return self._vectors.activations(self.service.checker.prepare_activations(parse_body(body, NO_LIMITS)))

    def decompose(self, body: bytes) -> Decomposition:
        return self._vectors.decomposition(self._vectors.prepare_decomposition(parse_body(body, NO_LIMITS)))

    def attribute(self, body: bytes) -> Attribution:
        return self._attributions.attribution(self._attributions.prepare(parse_body(body, NO_LIMITS)))

    def direction(self, body: bytes) -> Direction:
        return self._vectors.direction(parse_body(body, NO_LIMITS))

    def _prepare(self, body: bytes) -> PreparedRequest:
        return self.service.prepare(parse_body(body, NO_LIMITS))
