"""One turn of the engine: a chunk of one job's prompt, or one step for every generating job."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lensport.backend.growing_cache import Seat
from lensport.backend.loading import Graphs
from lensport.backend.portable_decoder import States
from lensport.backend.readout import Query, Reading
from lensport.backend.sampling import sample
from lensport.bundle.folder import Bundle
from lensport.engine.job import FinishReason, Job, ResultChunk
from lensport.errors import LensportError


@dataclass(frozen=True, slots=True)
class _Chunking:
    """A first chunk is small, for a quick first line. Later ones fill about `rows` rows of readout."""

    first: int
    rows: int
    fewest: int
    most: int


_CHUNKING = {"cpu": _Chunking(4, 1024, 16, 128), "cuda": _Chunking(32, 8192, 64, 512)}
_PINS_AS_DEAR_AS_A_ROW = 8


class Run:
    """A job's progress. `token_ids[done:]` are still to be read."""

    def __init__(self, job: Job) -> None:
        plan = job.plan
        self.job, self.plan = job, plan
        self.token_ids = list(plan.token_ids)
        self.done, self.last_turn = 0, -1
        self.seat = Seat(plan.rows, len(plan.token_ids) + plan.max_new_tokens)
        self.lenses = np.array(plan.lenses, np.int64)
        self.generator = np.random.default_rng(plan.seed)
        self.finish_reason: FinishReason | None = None if plan.max_new_tokens else "length"

    @property
    def generating(self) -> bool:
        return self.done >= len(self.plan.token_ids)


@dataclass(frozen=True, slots=True)
class _Asked:
    """Where a run's answers are among a turn's queries. The next token may share the lenses' query."""

    lenses: int | None
    next_token: int | None
    next_row: int


class Turns:
    def __init__(self, graphs: Graphs, bundle: Bundle) -> None:
        self._graphs, self._sites = graphs, len(bundle.sites)
        self._eos_ids = frozenset(bundle.manifest.lensport.text.eos_ids)
        self._chunking = _CHUNKING[graphs.device.name]

    def chunk_length(self, run: Run) -> int:
        """Equal chunks over the rest of the prompt, so that none is too short for the matrix rate."""
        left, rule = len(run.token_ids) - run.done, self._chunking
        if run.done == 0 and left > 2 * rule.first:
            return rule.first
        length = max(rule.fewest, min(rule.most, rule.rows // max(1, len(run.lenses))))
        length = max(1, length // (1 + len(run.plan.pinned_ids) // _PINS_AS_DEAR_AS_A_ROW))
        return -(-left // -(-left // length))

    def take(self, runs: Sequence[Run], length: int) -> None:
        """Read the next `length` tokens of each run. If it raises, no run has moved on."""
        states = self._decode(runs, length)
        queries: list[Query] = []
        asked = [self._ask(run, states, length, queries) for run in runs]
        readings = self._graphs.readout.read(states.flat, queries)
        for run, places in zip(runs, asked, strict=True):
            reading = None if places.lenses is None else readings[places.lenses]
            ahead = None if places.next_token is None else readings[places.next_token]
            if not all(found.finite for found in (reading, ahead) if found is not None):
                where = f"position {run.done}" if length == 1 else f"positions {run.done} to {run.done + length - 1}"
                run.job.end(LensportError(f"the model gave non-finite values (NaN or infinity) at {where}"))
                continue
            kept = states.buffer.to_host()[:, run.seat.first_row] if run.plan.keep_states else None
            run.job.put(ResultChunk(run.done, run.token_ids[run.done :][:length], reading, kept))
            run.done += length
            if ahead is not None:
                self._extend(run, ahead, places.next_row)
            if run.done == len(run.token_ids) and run.finish_reason:
                run.job.end(run.finish_reason)

    def _decode(self, runs: Sequence[Run], length: int) -> States:
        cache = self._graphs.caches.gather([run.seat for run in runs], max(run.done for run in runs) + length)
        rows = [(run, twin) for run in runs for twin in range(run.plan.rows)]
        token_ids = np.array([run.token_ids[run.done : run.done + length] for run, _ in rows], np.int64)
        positions = np.array([[run.done] for run, _ in rows], np.int64) + np.arange(length)
        edits = [() if twin else run.plan.edits for run, twin in rows]
        project = any(run.plan.keep_states or max(run.plan.lenses, default=0) >= self._sites for run in runs)
        return self._graphs.decoder.run(cache, token_ids, positions, edits, project=project)

    def _ask(self, run: Run, states: States, length: int, queries: list[Query]) -> _Asked:
        plan, row, last_site = run.plan, run.seat.first_row, self._sites - 1
        lenses, at_end = None, run.done + length == len(run.token_ids)
        tokens = np.arange(length - 1 if plan.last_only else 0, length)
        if plan.lenses and (at_end or not plan.last_only):
            lenses = len(queries)
            rows = states.index(run.lenses, row, tokens)
            queries.append(Query(rows, plan.top_k, plan.words_only, plan.pinned_ids, plan.logprobs))
        if run.finish_reason or not at_end:
            return _Asked(lenses, None, 0)
        if last_site in plan.lenses and not plan.words_only and not plan.temperature:
            return _Asked(lenses, lenses, (len(tokens) - 1) * len(plan.lenses) + plan.lenses.index(last_site))
        rows = states.index(np.array([last_site]), row, np.array([length - 1]))
        queries.append(Query(rows, 1, whole=plan.temperature > 0))
        return _Asked(lenses, len(queries) - 1, 0)

    def _extend(self, run: Run, ahead: Reading, row: int) -> None:
        plan = run.plan
        count = len(run.token_ids) - len(plan.token_ids)
        if plan.forced:
            token_id = plan.forced[count]
        elif ahead.whole is not None:
            token_id = sample(ahead.whole[row], plan.temperature, run.generator)
        else:
            token_id = int(ahead.ids[row, 0])
        run.token_ids.append(token_id)
        if token_id in self._eos_ids and not plan.forced:
            run.finish_reason = "stop"
        elif count + 1 == plan.max_new_tokens:
            run.finish_reason = "length"
        if run.finish_reason and not plan.lenses and not plan.keep_states:
            # Nothing is read at the last token, so the decoder need not see it.
            run.job.put(ResultChunk(run.done, [token_id], None))
            run.done += 1
