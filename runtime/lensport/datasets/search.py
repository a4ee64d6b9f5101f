"""The task of `lensport scan`: look for some concepts in one record, with one pass of the model.

A word that is a single token is *ranked*. Its spellings are pinned, and its rank in a cell is the best of theirs. That
takes a readout of the whole vocabulary in every cell. Any other concept is *scored*, by one small product with the
residual. The table `hits` gets a row for each cell in which a concept shows strongly enough, and `records` gets each
concept's best cell.
"""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from lensport.client.lens import Lens, connection_of
from lensport.client.ranks import RanksAndScores
from lensport.concepts.file import ConceptEntry
from lensport.datasets.kept import KeptColumn
from lensport.datasets.reading import Answer, Rows, TokenizedRecord
from lensport.datasets.records import Record
from lensport.datasets.scan_folder import ScanFolder
from lensport.datasets.scan_part import RECORDS
from lensport.errors import InvalidRequest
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
_CONTEXT_COLUMNS = {"before": "string", "after": "string"}
# A kept column may not take one of these names.
OWN_COLUMNS = frozenset({*HIT_COLUMNS, *RECORD_COLUMNS, *_CONTEXT_COLUMNS, "score", "best_score"})
# This holds some of a row's values, by their columns' names.
_Row = dict[str, Any]


class Search(msgspec.Struct, frozen=True, kw_only=True):
    """What a scan looks for. A field that format 1 lacks has that format's behaviour as its default.

    Attributes:
        concepts: The token ids of each ranked word's spellings.
        max_rank: The worst rank that is still a hit.
        sites: The sites to read.
        modes: The modes in which words are ranked.
        lens: The name of the bundle's lens.
        roles: The roles whose messages are read, or None for every token.
        position_0: Whether the first position is read.
        scored: The scored concepts, each with its threshold.
        context: How many tokens are saved on each side of a hit.
        keep: The dataset's columns that are copied into every row.
    """

    concepts: dict[str, list[int]]
    max_rank: int
    sites: list[str]
    modes: list[Mode]
    lens: str | None
    roles: list[str] | None
    position_0: bool = True
    scored: list[ConceptEntry] = []
    context: int = 0
    keep: list[KeptColumn] = []

    def tables(self) -> Mapping[str, Mapping[str, str]]:
        shared = (_CONTEXT_COLUMNS if self.context else {}) | {column.name: column.kind for column in self.keep}
        return {
            HITS: HIT_COLUMNS | ({"score": "float64"} if self.scored else {}) | shared,
            RECORDS: RECORD_COLUMNS | ({"best_score": "float64"} if self.scored else {}) | shared,
        }

    def read(self, lens: Lens, tokens: TokenizedRecord) -> Answer:
        request = {"sites": self.sites if self.concepts else [], "modes": self.modes, "lens": self.lens}
        request |= {"pinned_token_ids": _pins(self), "max_new_tokens": 0, "top_k": 1, "logprobs": True}
        if self.scored:
            concepts = msgspec.to_builtins([entry.concept for entry in self.scored])
            request |= {"concepts": concepts, "concept_sites": self.sites}
        read = connection_of(lens).ranks(request | tokens.request(), _pin_groups(self))
        places = [_place(tokens, position, self.context) for position in tokens.positions]
        ranked = _ranked_rows(self, places, read)
        scored = _scored_rows(self, places, read)
        rows = {table: ranked[table] + scored[table] for table in (HITS, RECORDS)}
        return Answer(self._as_tuples(tokens.record, rows), read.digest)

    def skipped(self, record: Record, reason: str) -> Rows:
        return self._as_tuples(record, {RECORDS: [{"skipped": reason}]})

    def _as_tuples(self, record: Record, found: Mapping[str, list[_Row]]) -> Rows:
        """Lay rows out in their tables' columns, with the record's number and kept values. Missing ones are null."""
        tables = self.tables()
        shared = {"record": record.number} | {column.name: column.value_in(record) for column in self.keep}
        return {name: [tuple(map((row | shared).get, tables[name])) for row in rows] for name, rows in found.items()}


def records_within_rank(search: Search, folder: ScanFolder) -> Counter[tuple[str, str]]:
    """Count, for each ranked concept and mode, the records in which it has a hit."""
    rows = (row for batch in folder.batches(RECORDS, ["concept", "mode", "best_rank"]) for row in batch.to_pylist())
    return Counter((row["concept"], row["mode"]) for row in rows if 0 < (row["best_rank"] or 0) <= search.max_rank)


def records_at_threshold(search: Search, folder: ScanFolder) -> Counter[tuple[str, bool]]:
    """Count, for each scored concept, the records with a hit (True) and those with only lower scores (False)."""
    thresholds = {entry.concept.name: entry.threshold for entry in search.scored}
    rows = (row for batch in folder.batches(RECORDS, ["concept", "best_score"]) for row in batch.to_pylist())
    scored = (row for row in rows if row["best_score"] is not None)
    return Counter((row["concept"], row["best_score"] >= thresholds[row["concept"]]) for row in scored)


def spellings_of(lens: Lens, word: str) -> list[int]:
    """Find the ids of a word's spellings that are single tokens.

    It is tried as given, in lower case, capitalised and in upper case, each with and without a space before it.
    """
    word = word.strip()
    ids = set()
    if not word:
        raise InvalidRequest("a concept can't be empty")
    for text in {word, word.lower(), word.capitalize(), word.upper()}:
        for spelling in (text, f" {text}"):
            with suppress(InvalidRequest):
                ids.add(lens.token_id(spelling))
    return sorted(ids)


def _pins(search: Search) -> list[int]:
    return sorted({token_id for ids in search.concepts.values() for token_id in ids})


def _pin_groups(search: Search) -> tuple[int, ...]:
    """Label each pin with a group, of which the engine need rank only the best.

    Pins that spell the same concepts share a label, so each concept's best pin is the best of some group.
    """
    spelled: dict[int, tuple[str, ...]] = dict.fromkeys(_pins(search), ())
    for concept, ids in search.concepts.items():
        for token_id in ids:
            spelled[token_id] += (concept,)
    labels = {concepts: label for label, concepts in enumerate(spelled.values())}
    return tuple(labels[concepts] for concepts in spelled.values())


def _place(tokens: TokenizedRecord, position: int, context: int) -> _Row:
    """Give the columns that say where a position is: its token, its role and the text around it.

    The bytes on each side are decoded together, so a character of several tokens is lost only where the context cuts
    it.
    """
    before = b"".join(tokens.spellings[max(0, position - context) : position])
    after = b"".join(tokens.spellings[position + 1 : position + 1 + context])
    return {
        "position": position,
        "token": tokens.texts[position],
        "role": tokens.roles[position],
        "before": before.decode(errors="replace").lstrip("\ufffd"),
        "after": after.decode(errors="replace").rstrip("\ufffd"),
    }


def _ranked_rows(search: Search, places: list[_Row], read: RanksAndScores) -> dict[str, list[_Row]]:
    """Make the ranked concepts' rows. `places` has the columns of each position that was read."""
    pins = _pins(search)
    hits, summaries = [], []
    for concept, ids in search.concepts.items():
        own = [pins.index(token_id) for token_id in ids]
        best = read.ranks[..., own].argmin(-1)[..., None]
        # These are of each cell's best spelling, `[positions, sites, modes]`.
        ranks, logprobs = (
            np.take_along_axis(array[..., own], best, -1)[..., 0] for array in (read.ranks, read.logprobs)
        )
        for at, site, mode in np.argwhere(ranks <= search.max_rank).tolist():
            cell = places[at] | {"site": search.sites[site], "mode": search.modes[mode], "concept": concept}
            hits.append(cell | {"rank": int(ranks[at, site, mode]), "logprob": float(logprobs[at, site, mode])})
        for mode, name in enumerate(search.modes):
            at, site = divmod(int(ranks[..., mode].argmin()), len(search.sites))
            cell = places[at] | {"site": search.sites[site], "mode": name, "concept": concept}
            mean = float(logprobs[..., mode].mean())
            summaries.append(cell | {"best_rank": int(ranks[at, site, mode]), "mean_logprob": mean})
    return {HITS: hits, RECORDS: summaries}


def _scored_rows(search: Search, places: list[_Row], read: RanksAndScores) -> dict[str, list[_Row]]:
    """Make the scored concepts' rows. A record with no token of a concept's roles gets a row with no score."""
    hits, summaries = [], []
    for number, entry in enumerate(search.scored):
        named: _Row = {"concept": entry.concept.name}
        wanted = np.array([entry.roles is None or place["role"] in entry.roles for place in places])
        if not wanted.any():
            summaries.append(named)
            continue
        scores = np.where(wanted[:, None], read.scores[..., number], np.nan)  # [positions, sites]
        for at, site in np.argwhere(scores >= entry.threshold).tolist():
            hits.append(named | places[at] | {"site": search.sites[site], "score": float(scores[at, site])})
        at, site = divmod(int(np.nanargmax(scores)), len(search.sites))
        summaries.append(named | places[at] | {"site": search.sites[site], "best_score": float(scores[at, site])})
    return {HITS: hits, RECORDS: summaries}
