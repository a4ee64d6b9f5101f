"""Answer a `Lens`'s requests from a bundle in this process, with the very messages that a server would send."""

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

# A few steps' worth of tokens keep every step full, and more would only take up the cache's memory.
_STEPS_IN_FLIGHT = 8


class Local:
    """A connection to a bundle in this process. It has the same methods as `Remote`.

    A method that takes a `body` takes the JSON of the route of the same name. It goes through the server's own checks,
    but is held to none of a server's limits.

    Attributes:
        service: The bundle with its running engine.
        close: Stops the engine. That also happens when this connection is dropped.
        concurrency: How many requests at once keep the engine's steps full.
        tokens_in_flight: How many tokens at once do the same.
    """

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
        """Run a request to analyze, and yield its messages. Closing the generator stops the request."""
        prepared = self._prepare(body)
        with closing(self.service.events(prepared, self.service.submit(prepared))) as events:
            yield from self._builder.stream(prepared, events)

    def ranks(self, request: dict[str, Any], pin_groups: tuple[int, ...]) -> RanksAndScores:
        """Run a request for a scan, and take its pins' ranks and its scores straight from the engine's arrays.

        The request must ask for log-probabilities, and generate nothing. `pin_groups` has a label for each pin, and the
        engine ranks only the best pin with each label.
        """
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
        """Tokenize a record's prompt or chat, given as plain JSON values."""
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
