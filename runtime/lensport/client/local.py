"""A bundle in this process, answering with the very lines that a server would send."""

import json
import weakref
from collections.abc import Generator
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from lensport.engine.job import EngineRequest
from lensport.service.body import parse_body
from lensport.service.limits import Limits
from lensport.service.requests import PreparedRequest
from lensport.service.service import Service
from lensport_schemas.messages import PromptToken
from lensport_schemas.requests import AnalyzeRequest

# A caller's own process needs no guarding, so only the model's context bounds a request.
NO_LIMITS = Limits(**dict.fromkeys(Limits.__dataclass_fields__, 2**31))


class Local:
    def __init__(self, service: Service) -> None:
        self.service = service
        self.close = weakref.finalize(self, service.engine.close)

    def manifest(self) -> dict[str, Any]:
        return dict(json.loads(msgspec.json.encode(self.service.bundle.manifest)))

    def tokenize(self, text: str) -> list[PromptToken]:
        return msgspec.json.decode(
            self.service.lines.tokens(self.service.planner.tokenize(text)), type=list[PromptToken]
        )

    def lines(self, body: bytes) -> Generator[bytes, None, None]:
        planned = self._plan(body)
        job = self.service.engine.submit(planned.plan)
        try:
            yield from self.service.lines.stream(planned, job)
        finally:
            job.cancel()

    def states(self, body: bytes) -> tuple[list[int], NDArray[np.float32]]:
        """The token ids, and `[positions, 2 * sites, width]`: residuals, then projections."""
        asked = self._plan(body).plan
        plan = EngineRequest(token_ids=asked.token_ids, lenses=(), edits=asked.edits, keep_states=True)
        parts = [part.states for part in self.service.engine.run(plan) if part.states is not None]
        return plan.token_ids, np.concatenate(parts, axis=1).swapaxes(0, 1)

    def _plan(self, body: bytes) -> PreparedRequest:
        return self.service.planner.plan(parse_body(body, AnalyzeRequest, NO_LIMITS))
