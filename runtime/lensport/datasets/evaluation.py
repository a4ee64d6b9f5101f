"""pass@k of both lenses on an evaluation set: how often a concept that the model needs shows at some site."""

import difflib
import itertools
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from lensport.engine.request import EngineRequest, all_columns
from lensport.errors import InvalidRequest, LensportError, brief, first_line
from lensport.service.service import Service
from lensport.terminal import note
from lensport.text.chat import Chat
from lensport_schemas.requests import MODES, ChatMessage

KS = (1, 10, 100)
_RESAMPLES = 2000


class Item(msgspec.Struct, frozen=True):
    prompt: str | list[ChatMessage]
    intermediates: list[str | int]
    target: str | int | None = None


class Estimate(msgspec.Struct, frozen=True):
    """With a 95% interval from resampling the items."""

    mean: float
    low: float
    high: float


class Scores(msgspec.Struct, frozen=True, kw_only=True):
    """`passes` is keyed by mode (or `difference`, Jacobian minus logit), then k; `by_site` by site, mode and k."""

    name: str
    items: int
    scored: int
    unscored: dict[str, int]
    intermediates_left_out: int
    passes: dict[str, dict[int, Estimate]]
    by_site: dict[str, dict[str, dict[int, float]]]


@dataclass(frozen=True, slots=True)
class EvaluationSet:
    name: str
    items: list[Any]


class _Unscored(Exception):
    """Its text is the reason, worded so that alike items count together."""


def read_set(path: Path) -> EvaluationSet:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise LensportError(f"{path} is not JSON: {first_line(error)}") from error
    items = content.get("items") if isinstance(content, dict) else content
    if not isinstance(items, list) or not items:
        raise LensportError(f'{path} has no items; a set is {{"items": [{{"prompt": ..., "intermediates": [...]}}]}}')
    for key in sorted({key for item in items if isinstance(item, dict) for key in item} - set(Item.__struct_fields__)):
        for meant in difflib.get_close_matches(key.strip().lower(), Item.__struct_fields__, 1, 0.75):
            note(f"Warning: {path} has items with {brief(key)}, which is ignored; did you mean {meant!r}?")
    return EvaluationSet(path.stem, items)


def evaluate(service: Service, evaluation: EvaluationSet) -> Scores:
    shares, unscored, left_out = [], Counter[str](), 0
    for entry in evaluation.items:
        try:
            ranks, dropped = _ranks(service, entry)
        except _Unscored as reason:
            unscored[str(reason)] += 1
            continue
        left_out += dropped
        # The best over the sites is kept as one more site: [sites + 1, modes, ks].
        ranks = np.concatenate([ranks, ranks.min(0, keepdims=True)])
        shares.append((ranks[..., None] <= np.array(KS)).mean(2))
    passes, by_site = {}, {}
    if shares:
        overall, sites = np.array(shares)[:, -1], np.mean(shares, 0)[:-1].tolist()
        columns = dict(zip(MODES, overall.swapaxes(0, 1), strict=True)) | {"difference": overall[:, 0] - overall[:, 1]}
        passes = {str(name): dict(zip(KS, map(_estimate, column.T), strict=True)) for name, column in columns.items()}
        for site, modes in zip(service.bundle.sites, sites, strict=True):
            by_site[site] = {str(mode): dict(zip(KS, row, strict=True)) for mode, row in zip(MODES, modes, strict=True)}
    return Scores(
        name=evaluation.name,
        items=len(evaluation.items),
        scored=len(shares),
        unscored=dict(unscored),
        intermediates_left_out=left_out,
        passes=passes,
        by_site=by_site,
    )


def _ranks(service: Service, entry: Any) -> tuple[NDArray[np.int64], int]:
    """`[sites, modes, intermediates]`, and how many of the item's intermediates are not one token."""
    try:
        item = msgspec.convert(entry, Item)
        token_ids = _read_up_to(service, item, entry)
        spellings = [ids for word in item.intermediates if (ids := _spellings(service, str(word)))]
    except msgspec.ValidationError as error:
        raise _Unscored(f"malformed ({error})") from error
    except InvalidRequest as error:
        raise _Unscored(str(error)) from error
    if not spellings:
        raise _Unscored("no intermediate is a single token" if item.intermediates else "no intermediates")
    pins, order = sorted({i for ids in spellings for i in ids}), all_columns(len(service.bundle.sites))
    columns, last_position = tuple(dict.fromkeys(order)), np.array([len(token_ids) - 1])
    request = EngineRequest(token_ids=token_ids, columns=columns, pinned_ids=tuple(pins), read_positions=last_position)
    *_, last = service.engine.run(request)
    assert last.reading is not None
    ranks = last.reading.pinned_ranks[[columns.index(column) for column in order]]
    best = np.stack([ranks[:, [pins.index(i) for i in ids]].min(1) for ids in spellings], 1)
    return best.reshape(-1, len(MODES), len(spellings)), len(item.intermediates) - len(spellings)


def _read_up_to(service: Service, item: Item, entry: Any) -> list[int]:
    """The ids up to the token before the target. A prompt's final space often belongs to the target's first token."""
    prompter = service.bundle.prompter
    if isinstance(item.prompt, str):
        ids = prompter.prompt_ids(item.prompt)
        if item.target is not None:
            pairs = zip(ids, prompter.prompt_ids(f"{item.prompt}{item.target}"), strict=False)
            ids = [token_id for token_id, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
    else:
        ids = prompter.chat_ids(Chat(entry["prompt"]))
    if not 0 < len(ids) <= service.checker.context:
        raise _Unscored("the prompt is longer than the context" if ids else "the prompt is empty")
    if not all(map(prompter.vocabulary.is_real, ids)):
        raise _Unscored("the prompt has a token that the model can't embed")
    return ids


def _spellings(service: Service, word: str) -> list[int]:
    """The word's single tokens, with and without a space before it."""
    vocabulary, word = service.bundle.prompter.vocabulary, word.strip()
    found = [vocabulary.id_of(text.encode(errors="surrogatepass")) for text in (word, f" {word}") if word]
    return [i for i in found if i is not None and i not in vocabulary.special_ids]


def _estimate(values: NDArray[np.float64]) -> Estimate:
    means = np.random.default_rng(0).choice(values, (_RESAMPLES, len(values))).mean(1)
    low, high = np.quantile(means, [0.025, 0.975]).tolist()
    return Estimate(float(values.mean()), low, high)
