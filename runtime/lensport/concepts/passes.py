"""Run the model to get the residuals that directions are made from.

These passes go through the engine like any other request, so they share its steps with users' requests.
"""

from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from lensport.backend.activations import Column
from lensport.backend.buffers import Floats, Ints
from lensport.bundle.folder import Bundle
from lensport.engine.engine import Engine
from lensport.engine.job import Job
from lensport.engine.request import EngineRequest, RequestOutput

# This many short texts fill a step, and are few enough that a request which comes later does not wait long.
_IN_FLIGHT = 16


class Passes:
    """Runs short texts through the engine. `context` is the most tokens that one of them may have."""

    def __init__(self, engine: Engine, bundle: Bundle, context: int) -> None:
        self.bundle = bundle
        self.context = context
        self._engine = engine
        self._columns = tuple(Column(site) for site in range(len(bundle.sites)))

    def residuals(self, token_ids: list[int], positions: Ints) -> Floats:
        """The residuals at some positions of one text, as `[positions, sites, width]`."""
        outputs = self._engine.run(self._reading(token_ids, positions))
        return np.concatenate([output.activations for output in outputs if output.activations is not None])

    def last_residuals(self, texts: Iterable[list[int]]) -> Iterator[Floats]:
        """The residuals at the last token of each text, as `[sites, width]`."""
        requests = (self._reading(token_ids, np.array([len(token_ids) - 1])) for token_ids in texts)
        return (output.activations[0] for output in self._run(requests) if output.activations is not None)

    def likeliest_words(self, token_ids: list[int], count: int) -> list[int]:
        """Return the word tokens that the model most expects next, best first."""
        request = EngineRequest(
            token_ids=token_ids,
            columns=self._columns[-1:],
            top_k=count,
            words_only=True,
            read_positions=np.array([len(token_ids) - 1]),
        )
        (reading,) = [output.reading for output in self._engine.run(request) if output.reading is not None]
        return list(reading.ids[0, reading.logits[0] > -np.inf].tolist())

    def _reading(self, token_ids: list[int], positions: Ints) -> EngineRequest:
        return EngineRequest(
            token_ids=token_ids, columns=self._columns, read_positions=positions, keep_activations=True
        )

    def _run(self, requests: Iterable[EngineRequest]) -> Iterator[RequestOutput]:
        """Yield the requests' results in order, with several requests running at a time."""
        jobs: deque[Job] = deque()
        try:
            for request in requests:
                jobs.append(self._engine.submit(request))
                if len(jobs) == _IN_FLIGHT:
                    yield from filter(None, jobs.popleft().results())
            while jobs:
                yield from filter(None, jobs.popleft().results())
        finally:
            for job in jobs:
                job.cancel()
