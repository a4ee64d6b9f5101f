"""Read evaluation sets: prompts, each with the concepts that the model needs on the way to its answer."""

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
# A key that is this much like a field's name, by difflib's measure, is probably a slip for it.
_LIKENESS_OF_A_SLIP = 0.75


class Item(msgspec.Struct, frozen=True):
    """One entry of an evaluation set, as its file has it.

    Attributes:
        prompt: A text or a chat.
        intermediates: The words that the model should think of, such as "France" for the capital of the Louvre's
            country.
        target: The answer that follows the prompt. It only decides where the prompt's tokens end.
    """

    prompt: str | list[ChatMessage]
    intermediates: list[str | int]
    target: str | int | None = None


@dataclass(frozen=True, slots=True)
class EvaluationSet:
    """A file's name and its items. They are not yet checked, so that a malformed one is counted and skipped."""

    name: str
    items: list[Any]


@dataclass(frozen=True, slots=True)
class Question:
    """An item that is ready to be scored.

    Attributes:
        key: The hash by which the item is known.
        token_ids: The prompt's tokens. The last one is read.
        spellings: For each intermediate that is a single token, its ids with and without a space before it.
        left_out: How many intermediates are not single tokens.
    """

    key: str
    token_ids: list[int]
    spellings: dict[str, list[int]]
    left_out: int


class Unscored(Exception):
    """An item can't be scored. The message gives the reason without particulars, so that like items count together."""


def read_set(path: Path) -> EvaluationSet:
    """Read a set from a JSON file, and warn of any key that looks like a misspelled field."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise LensportError(f"{path} is not JSON: {first_line(error)}") from error
    items = content.get("items") if isinstance(content, dict) else content
    if not isinstance(items, list) or not items:
        raise LensportError(f'{path} has no items; a set is {{"items": [{{"prompt": ..., "intermediates": [...]}}]}}')
    fields = Item.__struct_fields__
    keys = {key for item in items if isinstance(item, dict) for key in item}
    for key in sorted(keys - set(fields)):
        for meant in difflib.get_close_matches(key.strip().lower(), fields, n=1, cutoff=_LIKENESS_OF_A_SLIP):
            note(f"Warning: {path} has items with {brief(key)}, which is ignored; did you mean {meant!r}?")
    return EvaluationSet(path.stem, items)


def key_of(entry: Any) -> str:
    """Hash an item's prompt, so that the item is recognised in whichever set or order it comes."""
    prompt = entry.get("prompt") if isinstance(entry, dict) else entry
    text = json.dumps(prompt.strip() if isinstance(prompt, str) else prompt, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def question_of(
    entry: Any, ids_of: Callable[[Any], list[int]], id_of: Callable[[str], int | None], context: int | None
) -> Question:
    """Check and tokenize one item, or raise `Unscored`.

    Args:
        entry: The item, as plain JSON values.
        ids_of: Tokenizes a prompt or a chat.
        id_of: Finds the one token with a text, or gives None if there is none that counts.
        context: The most tokens that a prompt may have. None leaves it to `ids_of` to refuse a long one.
    """
    try:
        item = msgspec.convert(entry, Item)
        token_ids = ids_of(entry["prompt"])
        if isinstance(item.prompt, str) and item.target is not None:
            # The position to read is the one before the target, whose first token often takes the prompt's final space.
            # So only those tokens are kept that the prompt also has when the target follows it.
            pairs = zip(token_ids, ids_of(f"{item.prompt}{item.target}"), strict=False)
            token_ids = [own for own, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
    except msgspec.ValidationError as error:
        raise Unscored(f"malformed ({error})") from error
    except InvalidRequest as error:
        raise Unscored(_TOO_LONG if "max_context" in str(error) else str(error)) from error
    if not token_ids:
        raise Unscored("the prompt is empty")
    if context is not None and len(token_ids) > context:
        raise Unscored(_TOO_LONG)
    words = dict.fromkeys(str(word).strip() for word in item.intermediates)
    spellings = {}
    for word in filter(None, words):
        if ids := [token_id for token_id in map(id_of, (word, f" {word}")) if token_id is not None]:
            spellings[word] = ids
    if not spellings:
        raise Unscored("no intermediate is a single token" if words else "no intermediates")
    return Question(key_of(entry), token_ids, spellings, len(words) - len(spellings))
