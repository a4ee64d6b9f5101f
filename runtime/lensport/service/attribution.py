"""Split one logit of a lens into the direct effects of the model's pieces.

The logit is affine in the residual (`linear_logit.py`), and the residual is a sum of terms (`splits.py`).
"""

import base64
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from msgspec import UNSET

from lensport.backend.attribution import AttributionDecoder, Cancellation, ResidualTerms
from lensport.backend.buffers import Floats
from lensport.backend.host import usable_cores
from lensport.errors import InvalidRequest, NonFinite, ReaderLeft
from lensport.service.body import typed
from lensport.service.linear_logit import Doubles, LinearLogit
from lensport.service.names import lens_index, require_real, site_indices
from lensport.service.requests import PreparedRequest, unknown_keys
from lensport.service.service import Service
from lensport.service.splits import Term, heads_of, split_by_blocks, split_by_layers
from lensport.service.vectors import VectorService
from lensport_schemas.attribution import AttributeRequest, Attribution, Head, HeadReading, Part
from lensport_schemas.messages import NamedToken, PromptToken, TopToken
from lensport_schemas.requests import Input

_POLL_SECONDS = 0.05
# Of the values for each position, which are most of an answer. float32 has no more to give.
_DECIMALS = 7


@dataclass(frozen=True, slots=True)
class PreparedAttribution:
    """A checked request. `residuals` would read its position at every site up to its own, which is number `site`."""

    request: AttributeRequest
    residuals: PreparedRequest
    site: int
    position: int
    ignored: list[str]


class AttributionService:
    """Answers requests for attribution. It loads nothing and starts no thread until the first one comes."""

    def __init__(self, service: Service) -> None:
        self._service, self._bundle = service, service.bundle
        self._graph = service.bundle.manifest.lensport.attribution
        # One run at a time, since each has a cache of its own and uses all the threads.
        self._worker = futures.ThreadPoolExecutor(1, "lensport-attribution")

    def prepare(self, fields: Any) -> PreparedAttribution:
        """Check a request, which is given as plain JSON values."""
        request, bundle = typed(fields, AttributeRequest), self._bundle
        if fields.get("interventions"):
            raise InvalidRequest("attribution explains an unedited pass, so it takes no interventions")
        lens = bundle.lenses[lens_index(bundle, request.lens)]
        (site,) = site_indices(bundle, [request.site], lens if request.mode == "jacobian" else None)
        require_real(bundle, [request.token_id], "token_id")
        self._check_heads(request, bundle.manifest.sites[site].order)
        own = {key: fields[key] for key in (*Input.__struct_fields__, "lens", "cache_salt", "top_k") if key in fields}
        reading = {"sites": bundle.sites[: site + 1], "modes": ["logit"], "read_positions": [request.position]}
        residuals = self._service.prepare(own | reading | {"max_new_tokens": 0})
        length = len(residuals.request.token_ids)
        if not -length <= request.position < length:
            raise InvalidRequest(f"position {request.position} is outside this input of {length} tokens")
        ignored = [*unknown_keys(fields, request), *residuals.ignored]
        if request.top_heads and self._graph is None:
            ignored.append("top_heads")
        residuals = replace(residuals, request=replace(residuals.request, keep_activations=True))
        return PreparedAttribution(request, residuals, site, request.position % length, ignored)

    def attribution(
        self, prepared: PreparedAttribution, reader_left: Callable[[], bool] = lambda: False
    ) -> Attribution:
        """Answer a checked request. The work stops when `reader_left` gives true."""
        request, bundle = prepared.request, self._bundle
        lens = bundle.lenses[prepared.residuals.request.lens]
        logit = LinearLogit(bundle, lens if request.mode == "jacobian" else None, prepared.site, request.token_id)
        residual, terms = self._split(prepared, logit.direction, reader_left)
        if not np.isfinite(residual).all() or not all(np.isfinite(term.vectors).all() for term in terms):
            raise NonFinite(f"the model's residual at position {prepared.position} is not finite")
        slope = logit.slope(residual)
        constant = logit.constant(slope)
        parts = [_part(term, logit.direction, slope) for term in terms]
        if constant:
            parts.append(Part("constant", None, constant))
        readings = self._head_readings(request, terms, logit, slope, reader_left)
        # The weights are memory maps, so no answer may leave if their files have changed meanwhile.
        self._require_wanted(reader_left)
        uncapped = slope * float(logit.direction @ residual) + constant
        return Attribution(
            site=request.site,
            position=prepared.position,
            mode=request.mode,
            lens=lens.name,
            token=NamedToken(request.token_id, *self._spelling(request.token_id)),
            logit=logit.capped(uncapped),
            uncapped_logit=uncapped,
            parts=parts,
            head_readings=readings,
            tokens=self._tokens(prepared),
            bundle_digest=bundle.digest,
            ignored=prepared.ignored,
        )

    def _check_heads(self, request: AttributeRequest, last_block: int) -> None:
        count, limit = len(request.read_heads) + request.top_heads, self._service.checker.limits.max_head_readings
        if count > limit:
            raise InvalidRequest(
                f"read_heads and top_heads ask for {count} heads, over the limit of {limit} (max_head_readings)"
            )
        if not request.read_heads:
            return
        if self._graph is None:
            raise InvalidRequest("this bundle has no attribution graph, so it can't read heads; export it again")
        known = [head for heads in heads_of(self._graph) for head in heads]
        for head in request.read_heads:
            if head.block > last_block:
                raise InvalidRequest(f"block {head.block} comes after {request.site}, so its heads add nothing there")
            if head not in known:
                heads = sum(each.block == head.block for each in known)
                raise InvalidRequest(f"no head {head.head} in block {head.block}, which has {heads}, counted from 0")

    def _split(
        self, prepared: PreparedAttribution, direction: Doubles, reader_left: Callable[[], bool]
    ) -> tuple[Floats, list[Term]]:
        """The residual that is read, and its terms."""
        blocks = [site.order for site in self._bundle.manifest.sites[: prepared.site + 1]]
        if self._graph is None:
            (residuals,) = VectorService(self._service).activations(prepared.residuals, reader_left).residuals
            return residuals[-1], list(split_by_blocks(blocks, residuals))
        token_ids = prepared.residuals.request.token_ids[: prepared.position + 1]
        found = self._run(token_ids, direction.astype(np.float32), reader_left)
        return found.residuals[blocks[-1]], list(split_by_layers(self._graph, found, blocks[-1]))

    def _run(self, token_ids: list[int], direction: Floats, reader_left: Callable[[], bool]) -> ResidualTerms:
        """The run is on the worker's thread, so that this one can watch for the reader's leaving."""
        cancellation = Cancellation()

        def run() -> ResidualTerms:
            self._require_wanted(reader_left)
            return self._decoder.run(token_ids, direction, cancellation)

        task = self._worker.submit(run)
        try:
            while not futures.wait([task], _POLL_SECONDS).done:
                self._require_wanted(reader_left)
            return task.result()
        finally:
            task.cancel()
            cancellation.cancel()

    @cached_property
    def _decoder(self) -> AttributionDecoder:
        return AttributionDecoder(self._bundle, self._service.verified.provider.options.threads or usable_cores())

    def _head_readings(
        self,
        request: AttributeRequest,
        terms: list[Term],
        logit: LinearLogit,
        slope: float,
        reader_left: Callable[[], bool],
    ) -> list[HeadReading]:
        places = {head: (term, row) for term in terms for row, head in enumerate(term.heads)}
        values = {head: slope * float(term.vectors[row] @ logit.direction) for head, (term, row) in places.items()}
        others = sorted((head for head in places if head not in request.read_heads), key=lambda h: -abs(values[h]))
        chosen: list[Head] = [*request.read_heads, *others[: request.top_heads]]
        if not chosen:
            return []
        vectors = np.stack([term.vectors[row] for term, row in map(places.__getitem__, chosen)])
        top_ids, products = logit.top_tokens(vectors, request.top_k, lambda: self._require_wanted(reader_left))
        readings = []
        for head, ids, logits in zip(chosen, top_ids.tolist(), (slope * products).tolist(), strict=True):
            term, row = places[head]
            attention = None if term.attention is None else _listed(term.attention[row])
            sources = None if term.sources is None else _listed(slope * term.sources[row])
            readings.append(
                HeadReading(head.block, head.head, values[head], self._top(ids, logits), attention, sources)
            )
        return readings

    def _top(self, ids: list[int], logits: list[float]) -> list[TopToken]:
        top = []
        for rank, (token_id, logit) in enumerate(zip(ids, logits, strict=True), 1):
            text, exact = self._spelling(token_id)
            top.append(TopToken(token_id, text, logit, rank, exact))
        return top

    def _tokens(self, prepared: PreparedAttribution) -> list[PromptToken]:
        token_ids, owners = prepared.residuals.request.token_ids[: prepared.position + 1], prepared.residuals.messages
        return [
            PromptToken(position, token_id, *self._spelling(token_id), UNSET if owners is None else owners[position])
            for position, token_id in enumerate(token_ids)
        ]

    def _spelling(self, token_id: int) -> tuple[str, str]:
        """A token's text, and its bytes in base64."""
        exact = self._bundle.prompter.vocabulary.bytes_of(token_id)
        return exact.decode(errors="replace"), base64.b64encode(exact).decode()

    def _require_wanted(self, reader_left: Callable[[], bool]) -> None:
        self._service.engine.require_alive()
        if reader_left():
            raise ReaderLeft


def _part(term: Term, direction: Doubles, slope: float) -> Part:
    values = slope * (term.vectors @ direction)
    sources = None if term.sources is None else _listed(slope * term.sources.sum(0))
    return Part(term.kind, term.block, float(values.sum()), values.tolist() if term.heads else None, sources)


def _listed(values: Floats | Doubles) -> list[float]:
    rounded: list[float] = values.astype(np.float64).round(_DECIMALS).tolist()
    return rounded
