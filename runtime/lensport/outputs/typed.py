"""The protocol's messages as Python values, made straight from the arrays."""

import base64
import itertools
from collections.abc import Iterable, Iterator
from functools import lru_cache

from msgspec import UNSET

from lensport.engine.request import RequestOutput
from lensport.outputs.numbers import Reported, probed, report, scored
from lensport.service.requests import PreparedRequest, Tokenization
from lensport.service.service import Event
from lensport.text.vocabulary import Vocabulary
from lensport_schemas.messages import Done, Meta, PinnedToken, Prompt, PromptToken, Result, Token, Tokenized, TopToken


class MessageBuilder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        @lru_cache(2**16)
        def spelling(token_id: int) -> tuple[str, str]:
            exact = vocabulary.bytes_of(token_id)
            return exact.decode(errors="replace"), base64.b64encode(exact).decode()

        self._spelling = spelling

    def stream(self, prepared: PreparedRequest, events: Iterable[Event]) -> Iterator[Meta | Prompt | Token | Done]:
        for event in filter(None, events):
            if isinstance(event, RequestOutput):
                yield from self._token_messages(prepared, event)
            else:
                yield event
            if isinstance(event, Meta):
                yield Prompt(self.tokens(prepared.request.token_ids, prepared.messages))

    def tokens(self, token_ids: list[int], owners: list[int | None] | None = None) -> list[PromptToken]:
        return [
            PromptToken(position, i, *self._spelling(i), UNSET if owners is None else owners[position])
            for position, i in enumerate(token_ids)
        ]

    def tokenized(self, found: Tokenization) -> Tokenized:
        exact = None if found.exact_id is None else self.tokens([found.exact_id])[0]
        tokens = self.tokens(found.encoded.token_ids, found.encoded.messages)
        return Tokenized(tokens, exact, found.bundle_digest, found.encoded.ignored)

    def _token_messages(self, prepared: PreparedRequest, chunk: RequestOutput) -> Iterator[Token]:
        request, is_read = prepared.request, set(chunk.read.tolist())
        rows = self._rows(report(chunk.reading, slice(None), request.pinned_ids)) if chunk.reading else iter(())
        probes = {} if chunk.probes is None else dict(zip(chunk.read.tolist(), chunk.probes, strict=True))
        scores = {} if chunk.scores is None else dict(zip(chunk.read.tolist(), chunk.scores, strict=True))
        for position, token_id in enumerate(chunk.token_ids, chunk.first):
            own = list(itertools.islice(rows, len(request.columns) if position in is_read else 0))
            results = [Result(cell.mode, cell.site, *own[cell.column]) for cell in prepared.cells if own]
            text, exact = self._spelling(token_id)
            values = probed(prepared.sites, probes[position]) if position in probes else None
            concepts = scored(prepared.concept_sites or [], scores[position]) if position in scores else None
            yield Token(position, token_id, text, position >= len(request.token_ids), results, exact, values, concepts)

    def _rows(self, reported: Reported) -> Iterator[tuple[list[TopToken], list[PinnedToken] | None]]:
        k, (rows, count) = reported.top_k, reported.ids.shape
        logprobs = [[None] * count] * rows if reported.logprobs is None else reported.logprobs.tolist()
        arrays = (reported.ids.tolist(), reported.logits.tolist(), reported.ranks.tolist(), logprobs)
        for shown, *row in zip(reported.shown[:, :k].sum(1).tolist(), *arrays, strict=True):
            entries, top = list(zip(*row, strict=True)), []
            for token_id, logit, rank, logprob in entries[:shown]:
                text, exact = self._spelling(token_id)
                top.append(TopToken(token_id, text, logit, rank, exact, logprob))
            yield top, [PinnedToken(*entry) for entry in entries[k:]] or None
