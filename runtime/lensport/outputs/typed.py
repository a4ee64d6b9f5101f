"""Build the protocol's messages as Python objects, straight from the engine's arrays and with no JSON."""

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

# The same few thousand tokens fill most readouts, so their texts are worth keeping.
_SPELLINGS_KEPT = 2**16


class MessageBuilder:
    """Builds the same messages that `LineEncoder` writes as lines, for a bundle in this process."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        @lru_cache(_SPELLINGS_KEPT)
        def spelling(token_id: int) -> tuple[str, str]:
            exact = vocabulary.bytes_of(token_id)
            return exact.decode(errors="replace"), base64.b64encode(exact).decode()

        self._spelling = spelling

    def stream(self, prepared: PreparedRequest, events: Iterable[Event]) -> Iterator[Meta | Prompt | Token | Done]:
        """Turn a request's events into its messages. Heartbeats are dropped."""
        for event in filter(None, events):
            if isinstance(event, RequestOutput):
                yield from self._token_messages(prepared, event)
            else:
                yield event
            if isinstance(event, Meta):
                yield Prompt(self.tokens(prepared.request.token_ids, prepared.messages))

    def tokens(self, token_ids: list[int], owners: list[int | None] | None = None) -> list[PromptToken]:
        """Describe some tokens. In a chat, `owners` has the index of each one's message."""
        return [
            PromptToken(position, i, *self._spelling(i), UNSET if owners is None else owners[position])
            for position, i in enumerate(token_ids)
        ]

    def tokenized(self, found: Tokenization) -> Tokenized:
        """Build the answer to a request to tokenize."""
        exact = None if found.exact_id is None else self.tokens([found.exact_id])[0]
        tokens = self.tokens(found.encoded.token_ids, found.encoded.messages)
        return Tokenized(tokens, exact, found.bundle_digest, found.encoded.ignored)

    def _token_messages(self, prepared: PreparedRequest, output: RequestOutput) -> Iterator[Token]:
        """Build a message for each position of one output. Only a position that was read takes rows of its readout."""
        request = prepared.request
        is_read = set(output.read.tolist())
        rows = self._rows(report(output.reading, slice(None), request.pinned_ids)) if output.reading else iter(())
        probes = {} if output.probes is None else dict(zip(output.read.tolist(), output.probes, strict=True))
        scores = {} if output.scores is None else dict(zip(output.read.tolist(), output.scores, strict=True))
        for position, token_id in enumerate(output.token_ids, output.first):
            own = list(itertools.islice(rows, len(request.columns) if position in is_read else 0))
            results = [Result(cell.mode, cell.site, *own[cell.column]) for cell in prepared.cells if own]
            text, exact = self._spelling(token_id)
            values = probed(prepared.sites, probes[position]) if position in probes else None
            concepts = scored(prepared.concept_sites or [], scores[position]) if position in scores else None
            yield Token(position, token_id, text, position >= len(request.token_ids), results, exact, values, concepts)

    def _rows(self, reported: Reported) -> Iterator[tuple[list[TopToken], list[PinnedToken] | None]]:
        """Yield each row's top tokens, and its pins if there are any."""
        k = reported.top_k
        rows, count = reported.ids.shape
        logprobs = [[None] * count] * rows if reported.logprobs is None else reported.logprobs.tolist()
        arrays = (reported.ids.tolist(), reported.logits.tolist(), reported.ranks.tolist(), logprobs)
        for shown, *row in zip(reported.shown[:, :k].sum(1).tolist(), *arrays, strict=True):
            entries = list(zip(*row, strict=True))
            top = []
            for token_id, logit, rank, logprob in entries[:shown]:
                text, exact = self._spelling(token_id)
                top.append(TopToken(token_id, text, logit, rank, exact, logprob))
            yield top, [PinnedToken(*entry) for entry in entries[k:]] or None
