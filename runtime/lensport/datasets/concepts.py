"""Read one record for some concepts. A concept is a word's spellings, and its rank is the best of theirs."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

import msgspec
import numpy as np

from lensport.client.lens import Lens, backend_of
from lensport.client.ranks import Ranks
from lensport.datasets.reading import Answer, Rows, TokenizedRecord
from lensport.datasets.records import Record
from lensport.datasets.scan_folder import ScanFolder
from lensport.datasets.scan_part import RECORDS
from lensport.errors import InvalidRequest, brief
from lensport_schemas.requests import Mode

HITS = "hits"
HIT_COLUMNS = {
    "record": "int64",
    "position": "int32",
    "token": "string",
    "role": "string",
    "site": "string",
    "mode": "string",
    "concept": "string",
    "rank": "int32",
    "logprob": "float64",
}
RECORD_COLUMNS = {
    "record": "int64",
    "concept": "string",
    "mode": "string",
    "best_rank": "int32",
    "position": "int32",
    "token": "string",
    "role": "string",
    "site": "string",
    "mean_logprob": "float64",
    "skipped": "string",
}


class Search(msgspec.Struct, frozen=True, kw_only=True):
    """A scan's task. `concepts` has each one's token ids. Format 1 stores no `position_0`, and always reads it."""

    concepts: dict[str, list[int]]
    max_rank: int
    sites: list[str]
    modes: list[Mode]
    lens: str | None
    roles: list[str] | None
    position_0: bool = True

    def tables(self) -> Mapping[str, Mapping[str, str]]:
        return {HITS: HIT_COLUMNS, RECORDS: RECORD_COLUMNS}

    def read(self, lens: Lens, tokens: TokenizedRecord) -> Answer:
        request = {"sites": self.sites, "modes": self.modes, "lens": self.lens, "pinned_token_ids": _pins(self)}
        request |= {"max_new_tokens": 0, "top_k": 1, "logprobs": True}
        ranks = backend_of(lens).ranks(request | tokens.request(), _pin_groups(self))
        return Answer(_rows(self, tokens, ranks), ranks.digest)

    def skipped(self, record: Record, reason: str) -> Rows:
        return {RECORDS: [(record.number, *[None] * (len(RECORD_COLUMNS) - 2), reason)]}


def records_within_rank(search: Search, folder: ScanFolder) -> Counter[tuple[str, str]]:
    """For each concept and mode, the number of records in which it has a hit."""
    rows = (row for batch in folder.batches(RECORDS, ["concept", "mode", "best_rank"]) for row in batch.to_pylist())
    return Counter((row["concept"], row["mode"]) for row in rows if 0 < (row["best_rank"] or 0) <= search.max_rank)


def spellings_of(lens: Lens, word: str) -> list[int]:
    """With and without a space before it: as given, in lower case, capitalised and in upper case."""
    word, ids = word.strip(), set()
    if not word:
        raise InvalidRequest("a concept can't be empty")
    for text in {word, word.lower(), word.capitalize(), word.upper()}:
        for spelling in (text, f" {text}"):
            with suppress(InvalidRequest):
                ids.add(lens.token_id(spelling))
    if not ids:
        pieces = brief([token.text for token in lens.tokenize(f" {word}")], 200)
        raise InvalidRequest(f"no spelling of {brief(word)} is one token; it is {pieces}, so choose another word")
    return sorted(ids)


def _pins(search: Search) -> list[int]:
    return sorted({token_id for ids in search.concepts.values() for token_id in ids})


def _pin_groups(search: Search) -> tuple[int, ...]:
    """Pins that spell the same concepts share a label, so that each concept's best pin is the best of some group."""
    spelled: dict[int, tuple[str, ...]] = dict.fromkeys(_pins(search), ())
    for concept, ids in search.concepts.items():
        for token_id in ids:
            spelled[token_id] += (concept,)
    labels = {concepts: label for label, concepts in enumerate(spelled.values())}
    return tuple(labels[concepts] for concepts in spelled.values())


def _rows(search: Search, tokens: TokenizedRecord, read: Ranks) -> Rows:
    pins, record, hits, summaries = _pins(search), tokens.record.number, [], []
    places = [(position, tokens.texts[position], tokens.roles[position]) for position in tokens.positions]
    for concept, ids in search.concepts.items():
        own = [pins.index(token_id) for token_id in ids]
        best = read.ranks[..., own].argmin(-1)[..., None]
        # [positions, sites, modes]
        ranks, logprobs = (
            np.take_along_axis(array[..., own], best, -1)[..., 0] for array in (read.ranks, read.logprobs)
        )
        for at, site, mode in np.argwhere(ranks <= search.max_rank).tolist():
            rank, logprob = int(ranks[at, site, mode]), float(logprobs[at, site, mode])
            hits.append((record, *places[at], search.sites[site], search.modes[mode], concept, rank, logprob))
        for mode, name in enumerate(search.modes):
            at, site = divmod(int(ranks[..., mode].argmin()), len(search.sites))
            rank, mean = int(ranks[at, site, mode]), float(logprobs[..., mode].mean())
            summaries.append((record, concept, name, rank, *places[at], search.sites[site], mean, None))
    return {HITS: hits, RECORDS: summaries}
