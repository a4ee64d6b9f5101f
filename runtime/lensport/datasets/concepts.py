"""Read one record for some concepts. A concept is a word's spellings, and its rank is the best of theirs."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from lensport.client.lens import Lens, backend_of
from lensport.client.ranks import Ranks
from lensport.datasets.records import Record
from lensport.errors import InvalidRequest, LensportError, brief
from lensport_schemas.requests import Mode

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
    """`concepts` has each one's token ids. `roles` None reads every token."""

    concepts: dict[str, list[int]]
    max_rank: int
    sites: list[str]
    modes: list[Mode]
    lens: str | None
    roles: list[str] | None


@dataclass(frozen=True, slots=True)
class Findings:
    """One record's rows, in the order of `HIT_COLUMNS` and `RECORD_COLUMNS`."""

    record: int
    hits: list[tuple[Any, ...]]
    summaries: list[tuple[Any, ...]]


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


def read_record(lens: Lens, search: Search, record: Record) -> Findings:
    """What is wrong with the record becomes its row. Any other error is raised."""
    try:
        if record.fault:
            raise InvalidRequest(record.fault)
        return _findings(search, record.number, *_read(lens, search, record))
    except LensportError as error:
        if error.fault != "request":
            raise
        reason = str(error).encode(errors="backslashreplace").decode()
        return Findings(record.number, [], [(record.number, *[None] * (len(RECORD_COLUMNS) - 2), reason)])


def _read(lens: Lens, search: Search, record: Record) -> tuple[Ranks, Sequence[str | None]]:
    """With the role of each position that was read."""
    backend, chat = backend_of(lens), record.given.get("chat")
    request = {"sites": search.sites, "modes": search.modes, "lens": search.lens, "pinned_token_ids": _pins(search)}
    request |= {"max_new_tokens": 0, "top_k": 1, "logprobs": True}
    if chat is None:
        if search.roles is not None:
            raise InvalidRequest("it is a prompt, which has no roles")
        ranks = backend.ranks(request | record.given, _pin_groups(search))
        return ranks, [None] * len(ranks.positions)
    # A transcript is read as it stands: its last turn is closed, and none is opened.
    tokens = backend.prompt_tokens(record.given | {"add_generation_prompt": False, "continue_final_message": False})
    roles = [chat[token.message]["role"] if isinstance(token.message, int) else None for token in tokens]
    positions = [p for p, role in enumerate(roles) if search.roles is None or role in search.roles]
    if not positions:
        raise InvalidRequest("it has no message of these roles")
    request |= {"input_token_ids": [token.id for token in tokens[: positions[-1] + 1]], "read_positions": positions}
    return backend.ranks(request, _pin_groups(search)), [roles[p] for p in positions]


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


def _findings(search: Search, record: int, read: Ranks, roles: Sequence[str | None]) -> Findings:
    pins, positions, hits, summaries = _pins(search), read.positions.tolist(), [], []
    for concept, ids in search.concepts.items():
        own = [pins.index(token_id) for token_id in ids]
        best = read.ranks[..., own].argmin(-1)[..., None]
        # [positions, sites, modes]
        ranks, logprobs = (
            np.take_along_axis(array[..., own], best, -1)[..., 0] for array in (read.ranks, read.logprobs)
        )
        for at, site, mode in np.argwhere(ranks <= search.max_rank).tolist():
            place = (positions[at], read.texts[at], roles[at], search.sites[site])
            hits.append(
                (
                    record,
                    *place,
                    search.modes[mode],
                    concept,
                    int(ranks[at, site, mode]),
                    float(logprobs[at, site, mode]),
                )
            )
        for mode, name in enumerate(search.modes):
            at, site = divmod(int(ranks[..., mode].argmin()), len(search.sites))
            place = (positions[at], read.texts[at], roles[at], search.sites[site])
            summaries.append(
                (record, concept, name, int(ranks[at, site, mode]), *place, float(logprobs[..., mode].mean()), None)
            )
    return Findings(record, hits, summaries)
