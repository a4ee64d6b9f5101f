"""The protocol's lines, as ASCII-escaped JSON.

Token lines are nearly all of a stream, so they are joined from fragments, and each token's is made once.
"""

import base64
import json
import math
from collections.abc import Generator, Iterator, Sequence
from functools import lru_cache

import msgspec

from lensport.backend.readout import Reading
from lensport.bundle.folder import Bundle
from lensport.engine.job import Job, ResultChunk
from lensport.errors import LensportError
from lensport.service.requests import PreparedRequest
from lensport_schemas import messages

HEARTBEAT = b"\n"


def encode(value: object) -> bytes:
    """Escaped to ASCII, since some clients split lines at U+2028 too."""
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":"), allow_nan=False).encode() + b"\n"


def error_line(error: LensportError) -> bytes:
    return encode(messages.Error(error.code, str(error)))


class Lines:
    def __init__(self, bundle: Bundle) -> None:
        self._manifest, self._vocabulary = bundle.manifest, bundle.prompter.vocabulary
        self._fields = lru_cache(2**16)(self._token_fields)

    def stream(self, planned: PreparedRequest, job: Job, patience: float | None = None) -> Generator[bytes, None, None]:
        """All of a job's lines but an error's, which is raised. A blank one follows `patience` seconds of silence."""
        prompt, generated = planned.plan.token_ids, []
        yield self._meta(planned)
        yield f'{{"kind":"prompt","tokens":{self.tokens(prompt)}}}\n'.encode()
        for positions in job.results(patience):
            if positions is None:
                yield HEARTBEAT
                continue
            generated += positions.token_ids if positions.first >= len(prompt) else []
            yield from self._token_lines(planned, positions)
        completion = self._vocabulary.text_of(*(generated[:-1] if job.finish_reason == "stop" else generated))
        yield encode(messages.Done(len(prompt) + len(generated), len(prompt), completion, job.finish_reason))

    def tokens(self, token_ids: Sequence[int]) -> str:
        return "[" + ",".join(f'{{"position":{n},{self._fields(i)}}}' for n, i in enumerate(token_ids)) + "]"

    def _meta(self, planned: PreparedRequest) -> bytes:
        plan, model = planned.plan, self._manifest.model
        return encode(
            messages.Meta(
                protocol=messages.PROTOCOL,
                model_repo=model.repo_id,
                model_revision=model.revision,
                modes=planned.modes,
                sites=planned.sites,
                vocab_size=self._manifest.tokenizer.vocabulary_size,
                prompt_length=len(plan.token_ids),
                max_new_tokens=plan.max_new_tokens,
                seed=plan.seed if plan.temperature > 0 else None,
            )
        )

    def _token_lines(self, planned: PreparedRequest, positions: ResultChunk) -> Iterator[bytes]:
        plan, reading, count = planned.plan, positions.reading, len(planned.plan.lenses)
        for offset, token_id in enumerate(positions.token_ids):
            position = positions.first + offset
            rows = [self._row(reading, offset * count + lens, plan.pinned_ids) for lens in range(count) if reading]
            results = ",".join(
                f'{{"mode":"{mode}","site":"{site}",{rows[lens]}}}' for site, mode, lens in planned.cells
            )
            generated = "true" if position >= len(plan.token_ids) else "false"
            head = f'"kind":"token","position":{position},{self._fields(token_id)},"generated":{generated}'
            yield f'{{{head},"results":[{results}]}}\n'.encode()

    def _row(self, reading: Reading, row: int, pinned_ids: Sequence[int]) -> str:
        """Nine digits give back the exact float32."""
        normalizer = None if reading.log_normalizers is None else float(reading.log_normalizers[row])

        def scores(logit: float, rank: int) -> str:
            logprob = "" if normalizer is None else f',"logprob":{min(0.0, logit - normalizer):.7g}'
            return f'"logit":{logit:.9g},"rank":{rank}{logprob}}}'

        best = enumerate(zip(reading.ids[row].tolist(), reading.logits[row].tolist(), strict=True), 1)
        top = ",".join([f"{{{self._fields(i)},{scores(logit, rank)}" for rank, (i, logit) in best if logit > -math.inf])
        if not pinned_ids:
            return f'"top":[{top}]'
        pins = zip(pinned_ids, reading.pinned_logits[row].tolist(), reading.pinned_ranks[row].tolist(), strict=True)
        pinned = ",".join([f'{{"id":{i},{scores(logit, rank)}' for i, logit, rank in pins])
        return f'"top":[{top}],"pinned":[{pinned}]'

    def _token_fields(self, token_id: int) -> str:
        exact = self._vocabulary.bytes_of(token_id)
        text = json.dumps(exact.decode(errors="replace"))
        return f'"id":{token_id},"text":{text},"bytes_base64":"{base64.b64encode(exact).decode()}"'
