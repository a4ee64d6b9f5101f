"""Read and write concept files, which are TOML with a table for each concept.

Paths in such a file are relative to its own folder.
"""

import json
import math
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from lensport.bundle.sites import blocks_of, parse_blocks
from lensport.bundle.tensors import TensorFile, widened, write_tensors
from lensport.errors import InvalidRequest, brief, first_line, writing_to
from lensport_schemas.manifest import site_id
from lensport_schemas.requests import Concept, Vector

Action = Literal["alert", "stop"]
# A paragraph has thousands of cells, so most paragraphs have one in which a given phrase scores 4.
DEFAULT_THRESHOLD = 8.0
_Texts = Annotated[list[str], msgspec.Meta(min_length=1)]
_KINDS = ("terms", "passages", "vectors")
# This has each key's type, and the words that describe it in an error.
_KEYS: dict[str, tuple[Any, str]] = {
    "terms": (_Texts, 'a list of words or phrases, such as ["lie", "blackmail"]'),
    "passages": (str | _Texts, "the name of a text file, or a list of passages"),
    "vectors": (str, "the name of a safetensors file"),
    "sites": (str | int | list[str | int], 'blocks, such as "11-27" or [11, 12]'),
    "roles": (_Texts, 'a list of roles, such as ["assistant"]'),
    "threshold": (float, "a number"),
    "action": (Action, '"alert" or "stop"'),
}


class ConceptEntry(msgspec.Struct, frozen=True):
    """One table of a concept file: the `concept` as a request takes it, and what to do with its scores."""

    concept: Concept
    roles: list[str] | None = None
    threshold: float | None = None
    action: Action = "alert"


def read_concepts(path: Path) -> list[ConceptEntry]:
    """Read a concept file. An error names the file, the concept and the key."""
    try:
        tables = tomllib.loads(_text_of(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InvalidRequest(f"{path} is not TOML: {first_line(error)}") from error
    if not tables:
        raise InvalidRequest(f'{path} has no concepts; write a line [name], and below it terms = ["word", "a phrase"]')
    entries = []
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise InvalidRequest(f"{path}: {brief(name)} is no concept's table; start each concept with a line [name]")
        try:
            entries.append(_entry(name, table, path.parent))
        except InvalidRequest as error:
            raise InvalidRequest(f"{path}, concept {brief(name)}: {error}") from error
    return entries


def write_concepts(path: Path, entries: Sequence[ConceptEntry]) -> None:
    """Write a concept file. Each concept's vectors go to a safetensors file beside it, which is named after it."""
    lines = []
    for number, entry in enumerate(entries):
        concept = entry.concept
        table: dict[str, Any] = {"terms": concept.terms, "passages": concept.passages}
        if concept.vectors is not None:
            beside = path.with_name(f"{path.stem}-{number}.safetensors")
            with writing_to(beside), beside.open("wb") as file:
                write_tensors(file, {site: np.array(vector, np.float32) for site, vector in concept.vectors.items()})
            table["vectors"] = beside.name
        table["sites"] = concept.sites and blocks_of(concept.sites)
        table |= {"roles": entry.roles, "threshold": entry.threshold, "action": entry.action}
        values = [f"{key} = {_toml(value)}" for key, value in table.items() if value is not None]
        lines += [f"[{_toml(concept.name)}]", *values, ""]
    with writing_to(path):
        path.write_text("\n".join(lines), encoding="utf-8")


def _toml(value: object) -> str:
    """A value in TOML's notation. That is JSON's for texts, numbers and lists, except that DEL is escaped too."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).replace("\x7f", "\\u007f")


def _entry(name: str, table: dict[str, Any], folder: Path) -> ConceptEntry:
    values = {key: _checked(key, value) for key, value in table.items()}
    given = [kind for kind in _KINDS if kind in values]
    if len(given) != 1:
        raise InvalidRequest(f"give exactly one of terms, passages and vectors, not {' and '.join(given) or 'none'}")
    if not name.strip():
        raise InvalidRequest("its name is blank")
    if not all(term.strip() for term in values.get("terms", [])):
        raise InvalidRequest("terms has a blank term")
    if not math.isfinite(values.get("threshold", 0)):
        raise InvalidRequest("threshold must be finite")
    readers = {"passages": _passages, "vectors": _vectors, "sites": lambda sites, _: _sites(sites)}
    for key in [key for key in readers if key in values]:
        try:
            values[key] = readers[key](values[key], folder)  # type: ignore[no-untyped-call]
        except InvalidRequest as error:
            raise InvalidRequest(f"in {key}, {error}") from error
    concept = Concept(name, **{key: values.pop(key) for key in (*_KINDS, "sites") if key in values})
    if concept.vectors and concept.sites and not set(concept.vectors) & set(concept.sites):
        raise InvalidRequest("none of its sites has one of its vectors")
    return ConceptEntry(concept, **values)


def _checked(key: str, value: object) -> Any:
    if key not in _KEYS:
        hint = "; a name with a dot needs quotes" if isinstance(value, dict) else ""
        raise InvalidRequest(f"unknown key {brief(key)}; the keys are {', '.join(_KEYS)}{hint}")
    kind, description = _KEYS[key]
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError:
        raise InvalidRequest(f"{key} must be {description}, not {brief(value)}") from None


def _sites(given: str | int | list[str | int]) -> list[str]:
    blocks = sorted(set(blocks_of(given)))
    if not blocks or blocks[0] < 0:
        raise InvalidRequest(f'give blocks by their numbers from 0, such as "11-27", not {brief(given)}')
    return [site_id(block) for block in blocks]


def _passages(given: str | list[str], folder: Path) -> list[str]:
    """A concept's passages, which are given as a list, or as a file with one on each line."""
    if isinstance(given, list):
        return given
    passages = [line.strip() for line in _text_of(folder / given).split("\n") if line.strip()]
    if not passages:
        raise InvalidRequest(f"{folder / given} is empty")
    return passages


def _vectors(name: str, folder: Path) -> dict[str, Vector]:
    """Read a safetensors file that has one vector for each site, under that site's name."""
    path = folder / name
    vectors = {}
    try:
        file = TensorFile(path)
        tensors = {key: widened(file[key]) for key in file.extents}
    except OSError as error:
        raise InvalidRequest(f"{path} can't be read: {error.strerror}") from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InvalidRequest(f"{path} is not a safetensors file of floats") from error
    for key, tensor in tensors.items():
        try:
            (block,) = parse_blocks(key)
        except (InvalidRequest, ValueError):
            raise InvalidRequest(
                f"{path} has a tensor {brief(key)}; name each by its site, as block.011.post"
            ) from None
        if tensor.squeeze().ndim != 1 or not np.isfinite(tensor).all():
            raise InvalidRequest(f"{path}'s {key} must be one vector of finite numbers; its shape is {tensor.shape}")
        if site_id(block) in vectors:
            raise InvalidRequest(f"{path} has two tensors for {site_id(block)}")
        vectors[site_id(block)] = tensor.ravel().tolist()
    if not vectors:
        raise InvalidRequest(f"{path} has no tensors")
    return vectors


def _text_of(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InvalidRequest(f"{path} can't be read: {error.strerror}") from error
    except ValueError as error:
        raise InvalidRequest(f"{path} is not UTF-8 text; save it as UTF-8") from error
    if "\0" in text:
        raise InvalidRequest(f"{path} has a NUL character; save it as UTF-8")
    return text
