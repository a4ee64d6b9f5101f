"""A bundle that is ready to answer. The server, the command line and Python all go through it."""

from base64 import b64encode
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

from lensport.backend import heap
from lensport.backend.backend import Backend, BackendOptions
from lensport.backend.providers.provider import Provider
from lensport.bundle.folder import Bundle
from lensport.concepts.directions import Directions
from lensport.concepts.passes import Passes
from lensport.engine.engine import Engine
from lensport.engine.job import Job
from lensport.engine.request import RequestOutput
from lensport.engine.runner import ModelRunner
from lensport.engine.scheduler import SPARE_SLOTS
from lensport.service.concepts import submit_scored
from lensport.service.limits import Limits
from lensport.service.requests import PreparedRequest, RequestChecker
from lensport.service.startup import VerifiedBackend, load_verified
from lensport_schemas.messages import PROTOCOL, Done, Meta, NamedToken

# None means that no result came within the caller's patience, so it may send a heartbeat.
Event = Meta | RequestOutput | Done | None


@dataclass(frozen=True, kw_only=True)
class EngineOptions(BackendOptions):
    """The backend's options, together with the engine's own.

    At most `max_running` requests run at once. `stall_timeout` is how many seconds a reader may take nothing before its
    request is ended.
    """

    prefix_cache: bool = True
    max_running: int = 8
    stall_timeout: float | None = None


@dataclass(frozen=True, slots=True)
class Service:
    """A bundle with its running engine. A request goes through `prepare`, `submit` and then `events`."""

    bundle: Bundle
    engine: Engine
    checker: RequestChecker
    verified: VerifiedBackend
    warnings: list[str]
    directions: Directions

    @property
    def backend(self) -> Backend:
        return self.verified.runner.backend

    def prepare(self, fields: Any) -> PreparedRequest:
        """Check a request that is given as plain JSON values."""
        self.engine.require_alive()
        return self.checker.prepare(fields)

    def submit(self, prepared: PreparedRequest, reader_left: Callable[[], bool] = lambda: False) -> Job:
        """Queue a request, and return its job at once. The work stops if `reader_left` ever returns true."""
        if prepared.concepts is not None:
            return submit_scored(self.engine, self.directions, prepared.request, prepared.concepts, reader_left)
        return self.engine.submit(prepared.request, reader_left)

    def run(
        self, prepared: PreparedRequest, reader_left: Callable[[], bool] = lambda: False
    ) -> Iterator[RequestOutput]:
        """Submit a request, and yield its outputs as they become ready."""
        return filter(None, self.submit(prepared, reader_left).results())

    def events(
        self, prepared: PreparedRequest, job: Job, patience: float | None = None
    ) -> Generator[Event, None, None]:
        """Yield `Meta`, then the results as arrays, then `Done`, with None after each `patience` seconds of silence.

        An error is raised, not yielded. Closing the generator cancels the job.
        """
        prompt_length = len(prepared.request.token_ids)
        token_ids = []
        try:
            yield self.meta(prepared)
            for output in job.results(patience):
                token_ids += output.token_ids if output else []
                yield output
        finally:
            job.cancel()
        completion = self._completion(prepared, token_ids[prompt_length:])
        yield Done(len(token_ids), prompt_length, completion, job.finish_reason, job.cached_tokens)

    def _completion(self, prepared: PreparedRequest, generated: list[int]) -> str:
        """Decode the generated text, without the EOS, and without a stop text or anything after it."""
        eos_ids = self.bundle.manifest.lensport.text.eos_ids
        vocabulary = self.bundle.prompter.vocabulary
        text = b"".join(vocabulary.bytes_of(token_id) for token_id in generated if token_id not in eos_ids)
        end = min((text.index(stop) for stop in prepared.request.stop if stop in text), default=None)
        return text[:end].decode(errors="replace")

    def meta(self, prepared: PreparedRequest) -> Meta:
        """Build the first message of a request's answer."""
        request = prepared.request
        manifest = self.bundle.manifest
        lens = self.bundle.lenses[request.lens].name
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
            lens=lens,
            approximate=any(each.name == lens and each.approximate for each in manifest.lensport.lenses),
            interventions=prepared.interventions,
            ignored=prepared.ignored,
            concepts=None if prepared.concepts is None else [concept.name for concept in prepared.concepts.concepts],
            concept_sites=prepared.concept_sites,
            named_tokens=self._named_tokens(prepared) or None,
        )

    def _named_tokens(self, prepared: PreparedRequest) -> list[NamedToken]:
        """Spell out the tokens that the request pins or edits with."""
        vocabulary = self.bundle.prompter.vocabulary
        edited = [edit.get(key) for edit in prepared.interventions for key in ("token_id", "with_token_id")]
        ids = dict.fromkeys(each for each in (*prepared.request.pinned_ids, *edited) if each is not None)
        return [NamedToken(i, vocabulary.text_of(i), b64encode(vocabulary.bytes_of(i)).decode()) for i in ids]


def start_service(bundle: Bundle, limits: Limits, options: EngineOptions) -> Service:
    """Load a bundle and start its engine. It refuses to start if the golden values don't replay on this machine."""
    context = min(limits.max_context, bundle.manifest.lensport.context_length)
    loaded: list[VerifiedBackend] = []

    def load() -> tuple[Provider, ModelRunner]:
        loaded.append(load_verified(bundle, options, slots=options.max_running + SPARE_SLOTS, context=context))
        bundle.held.require_in_place()
        return loaded[0].provider, loaded[0].runner

    engine = Engine(
        load, max_running=options.max_running, stall_timeout=options.stall_timeout, prefix_cache=options.prefix_cache
    )
    # Loading frees tens of megabytes that would otherwise stay resident.
    heap.return_freed_memory()
    (verified,) = loaded
    room = verified.runner.backend.cache_size.context
    warnings = [*verified.warnings, *verified.provider.warnings]
    if room < context:
        warnings.append(f"the GPU's free memory holds a context of {room} tokens, not {context}")
    checker = RequestChecker(bundle, limits, min(context, room))
    directions = Directions(Passes(engine, bundle, checker.context))
    return Service(bundle, engine, checker, verified, warnings, directions)
