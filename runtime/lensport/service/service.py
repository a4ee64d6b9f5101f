"""A bundle that is ready to answer: the one path that the server, the command line and Python all take."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

from lensport.backend import heap
from lensport.backend.device import Provider
from lensport.backend.loading import Backend, open_device
from lensport.bundle.folder import Bundle
from lensport.engine.engine import Engine
from lensport.engine.job import Job
from lensport.engine.request import ResultChunk
from lensport.engine.runner import ModelRunner
from lensport.engine.scheduler import SPARE_SLOTS
from lensport.service.limits import Limits
from lensport.service.requests import PreparedRequest, RequestChecker
from lensport.service.startup import Proven, load_proven
from lensport_schemas.messages import PROTOCOL, Done, Meta

# None stands for a stretch of silence.
Event = Meta | ResultChunk | Done | None


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    provider: Provider = "auto"
    device_id: int = 0
    threads: int | None = None
    screening: bool = True
    max_running: int = 8
    stall_timeout: float | None = None


@dataclass(frozen=True, slots=True)
class Service:
    bundle: Bundle
    engine: Engine
    checker: RequestChecker
    proven: Proven
    warnings: list[str]

    @property
    def backend(self) -> Backend:
        return self.proven.runner.backend

    def prepare(self, fields: Any) -> PreparedRequest:
        """`fields` is a request as plain JSON values."""
        self.engine.require_alive()
        return self.checker.prepare(fields)

    def submit(self, prepared: PreparedRequest, reader_left: Callable[[], bool] = lambda: False) -> Job:
        return self.engine.submit(prepared.request, reader_left)

    def events(
        self, prepared: PreparedRequest, job: Job, patience: float | None = None
    ) -> Generator[Event, None, None]:
        """`Meta`, the results as arrays, then `Done`. An error is raised, and closing it cancels the job."""
        prompt_length, token_ids = len(prepared.request.token_ids), []
        try:
            yield self.meta(prepared)
            for chunk in job.results(patience):
                token_ids += chunk.token_ids if chunk else []
                yield chunk
        finally:
            job.cancel()
        yield Done(
            len(token_ids), prompt_length, self._completion(prepared, token_ids[prompt_length:]), job.finish_reason
        )

    def _completion(self, prepared: PreparedRequest, generated: list[int]) -> str:
        """Without the EOS, or the stop text and what follows it."""
        eos_ids, vocabulary = self.bundle.manifest.lensport.text.eos_ids, self.bundle.prompter.vocabulary
        text = b"".join(vocabulary.bytes_of(token_id) for token_id in generated if token_id not in eos_ids)
        end = min((text.index(stop) for stop in prepared.request.stop if stop in text), default=None)
        return text[:end].decode(errors="replace")

    def meta(self, prepared: PreparedRequest) -> Meta:
        request, manifest = prepared.request, self.bundle.manifest
        return Meta(
            protocol=PROTOCOL,
            model_repo=manifest.model.repo_id,
            model_revision=manifest.model.revision,
            modes=prepared.modes,
            sites=prepared.sites,
            vocab_size=manifest.tokenizer.vocabulary_size,
            prompt_length=len(request.token_ids),
            max_new_tokens=request.max_new_tokens,
            seed=request.seed if request.temperature > 0 else None,
            bundle_digest=self.bundle.digest,
            lens=self.bundle.lenses[request.lens].name,
            interventions=prepared.interventions,
            ignored=prepared.ignored,
        )


def start_service(bundle: Bundle, limits: Limits, options: EngineOptions) -> Service:
    """Refuses to start if the bundle's golden values don't replay here."""
    context = min(limits.max_context, bundle.manifest.lensport.context_length)
    proven: list[Proven] = []

    def load() -> ModelRunner:
        device = open_device(bundle, options.provider, threads=options.threads, device_id=options.device_id)
        slots = options.max_running + SPARE_SLOTS
        proven.append(load_proven(bundle, device, screening=options.screening, slots=slots, context=context))
        bundle.held.require_in_place()
        return proven[0].runner

    engine = Engine(load, max_running=options.max_running, stall_timeout=options.stall_timeout)
    # Loading frees tens of megabytes that would otherwise stay resident.
    heap.return_freed_memory()
    room, warnings = engine.runner.backend.cache_size.context, []
    if proven[0].unexpected:
        warnings.append(f"the fast path failed, so the slower portable decoder is used: {proven[0].fallback}")
    if room < context:
        warnings.append(f"the GPU's free memory holds a context of {room} tokens, not {context}")
    return Service(bundle, engine, RequestChecker(bundle, limits, min(context, room)), proven[0], warnings)
