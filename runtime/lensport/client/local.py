"""A bundle in this process, answering with the very messages that a server would send."""

import json
import weakref
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from lensport.client.analysis import StreamMessage
from lensport.engine.request import all_columns
from lensport.outputs.typed import MessageBuilder
from lensport.service.body import parse_body
from lensport.service.limits import NO_LIMITS
from lensport.service.requests import PreparedRequest
from lensport.service.service import Service
from lensport_schemas.messages import Tokenized


class Local:
    def __init__(self, service: Service) -> None:
        self.service = service
        self.close = weakref.finalize(self, service.engine.close)
        self._builder = MessageBuilder(service.bundle.prompter.vocabulary)

    def manifest(self) -> dict[str, Any]:
        return dict(json.loads(msgspec.json.encode(self.service.bundle.manifest)))

    def tokenize(self, body: bytes) -> Tokenized:
        return self._builder.tokenized(self.service.checker.tokenize(parse_body(body, NO_LIMITS)))

    def messages(self, body: bytes) -> Generator[StreamMessage, None, None]:
        prepared = self._prepare(body)
        with closing(self.service.events(prepared, self.service.submit(prepared))) as events:
            yield from self._builder.stream(prepared, events)

    def activations(self, body: bytes) -> tuple[list[int], NDArray[np.float32], NDArray[np.float32]]:
        """The token ids, the residuals and their projections, both `[positions, sites, width]`."""
        columns = tuple(all_columns(len(self.service.bundle.sites)))
        request = replace(self._prepare(body).request, columns=columns, max_new_tokens=0, keep_activations=True)
        chunks = self.service.engine.run(request)
        vectors = np.concatenate([chunk.activations for chunk in chunks if chunk.activations is not None])
        return request.token_ids, vectors[:, 1::2], vectors[:, 0::2]

    def _prepare(self, body: bytes) -> PreparedRequest:
        return self.service.prepare(parse_body(body, NO_LIMITS))
