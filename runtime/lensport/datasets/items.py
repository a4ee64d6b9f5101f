"""Evaluation sets: prompts, each with concepts that the model needs on the way to its answer."""

import difflib
import hashlib
import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from lensport.errors import InvalidRequest, LensportError, brief, first_line
from lensport.terminal import note
from lensport_schemas.requests import ChatMessage

_TOO_LONG = "the prompt is longer than the context"


class Item(msgspec.Struct, frozen=True):
    prompt: str | list[ChatMessage]
    intermediates: list[str | int]
    target: str | int | None = None


@dataclass(frozen=True, slots=True)
class EvaluationSet:
    name: str
    items: list[Any]


@dataclass(frozen=True, slots=True)
class Question:
    """An item as token ids, to be read at the last. `spellings` has each intermediate that is one token."""

    key: str
    token_ids: list[int]
    spellings: dict[str, list[int]]
    left_out: int


class Unscored(Exception):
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


def key_of(entry: Any) -> str:
    """Knows an item by its prompt, in whichever set or order it comes."""
    prompt = entry.get("prompt") if isinstance(entry, dict) else entry
    text = json.dumps(prompt.strip() if isinstance(prompt, str) else prompt, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def question_of(
    entry: Any, ids_of: Callable[[Any], list[int]], id_of: Callable[[str], int | None], context: int
) -> Question:
    """`ids_of` tokenizes a prompt or a chat, and `id_of` finds the one token with a text, if it counts."""
    try:
        item = msgspec.convert(entry, Item)
        token_ids = ids_of(entry["prompt"])
        if isinstance(item.prompt, str) and item.target is not None:
            # The read is before the target, whose first token often takes the prompt's final space.
            pairs = zip(token_ids, ids_of(f"{item.prompt}{item.target}"), strict=False)
            token_ids = [own for own, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
    except msgspec.ValidationError as error:
        raise Unscored(f"malformed ({error})") from error
    except InvalidRequest as error:
        raise Unscored(_TOO_LONG if "max_context" in str(error) else str(error)) from error
    if not 0 < len(token_ids) <= context:
        raise Unscored(_TOO_LONG if token_ids else "the prompt is empty")
    words = dict.fromkeys(str(word).strip() for word in item.intermediates)
    found = {word: [i for text in (word, f" {word}") if word and (i := id_of(text)) is not None] for word in words}
    spellings = {word: ids for word, ids in found.items() if ids}
    if not spellings:
        raise Unscored("no intermediate is a single token" if words else "no intermediates")
    return Question(key_of(entry), token_ids, spellings, len(words) - len(spellings))
