"""A request as people write it in Python, and as the protocol wants it."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

import msgspec

from lensport.bundle.sites import Sites, blocks_of
from lensport.concepts.file import read_concepts
from lensport.errors import InvalidRequest, UnsupportedSite, brief
from lensport_schemas.manifest import site_id
from lensport_schemas.requests import Concept

# An id, or a token's exact text or bytes.
TokenLike = int | str | bytes
# A list in which a text is a concept of that one term, or each name's terms, or the path of a concept file.
Concepts = Sequence[str | Concept | Mapping[str, Any]] | Mapping[str, str | Sequence[str]] | PathLike[str]


class HasValues(Protocol):
    """An array of NumPy's, or of any library like it."""

    def tolist(self) -> Any: ...


Array = HasValues | Sequence[Any]


def site_ids(sites: Sites, known: Callable[[], list[str]]) -> list[str]:
    """A name passes as it is, since other servers have their own. A negative number counts from the last site."""
    if hasattr(sites, "tolist"):
        return site_ids(sites.tolist(), known)
    if isinstance(sites, str) and not sites.removeprefix("block.")[:1].isdigit():
        return [sites] if sites else []
    if isinstance(sites, Iterable) and not isinstance(sites, str | bytes):
        return [name for each in sites for name in site_ids(each, known)]
    names = []
    for block in blocks_of(sites):
        if block < 0 and -block > len(known()):
            raise UnsupportedSite(f"no site {block}; there are only {len(known())}")
        names.append(site_id(block) if block >= 0 else known()[block])
    return names


def listed_pins(pins: Any) -> list[Any]:
    """One token or several, in any kind of collection, as a list."""
    pins = pins.tolist() if hasattr(pins, "tolist") else pins
    return list(pins) if isinstance(pins, Iterable) and not isinstance(pins, str | bytes) else [pins]


def on_the_wire(
    fields: dict[str, Any], known: Callable[[], list[str]], id_of: Callable[[str | bytes], int]
) -> dict[str, Any]:
    """With sites as names and tokens as ids, also inside interventions."""
    found = {name: value for name, value in fields.items() if value is not None}
    for name in ("sites", "concept_sites"):
        if name in found:
            found[name] = site_ids(found[name], known)
    if "concepts" in found:
        found["concepts"] = [_concept(each, known) for each in _listed(found["concepts"])]
    if "site" in found:
        names = site_ids(found["site"], known)
        if len(names) != 1:
            raise InvalidRequest(f"give one site, not {brief(found['site'])}")
        found["site"] = names[0]
    for name in ("token_id", "with_token_id"):
        if isinstance(found.get(name), str | bytes):
            found[name] = id_of(found[name])
    if "pinned_token_ids" in found:
        pins = listed_pins(found["pinned_token_ids"])
        found["pinned_token_ids"] = [id_of(pin) if isinstance(pin, str | bytes) else pin for pin in pins]
    if isinstance(found.get("modes"), str):
        found["modes"] = found["modes"].replace("both", "jacobian,logit").split(",")
    if isinstance(edits := found.get("interventions"), Sequence):
        plain = [_plain(edit) if isinstance(edit, msgspec.Struct | Mapping) else edit for edit in edits]
        found["interventions"] = [on_the_wire(edit, known, id_of) if isinstance(edit, dict) else edit for edit in plain]
    return found


def _listed(concepts: Concepts) -> Iterable[Any]:
    if isinstance(concepts, PathLike):
        return [entry.concept for entry in read_concepts(Path(concepts))]
    if isinstance(concepts, str) and concepts.endswith(".toml"):
        raise InvalidRequest(f"a text is a term; for a concept file, give pathlib.Path({brief(concepts)})")
    if isinstance(concepts, Mapping):
        return [{"name": name, "terms": terms} for name, terms in concepts.items()]
    return concepts if isinstance(concepts, Iterable) and not isinstance(concepts, str) else [concepts]


def _concept(given: Any, known: Callable[[], list[str]]) -> Any:
    """With its sites as names. Whatever is no concept passes as it is, for the service to refuse."""
    if isinstance(given, str):
        return {"name": given, "terms": [given]}
    fields = msgspec.structs.asdict(given) if isinstance(given, Concept) else given
    if not isinstance(fields, Mapping):
        return given
    concept = {key: value for key, value in fields.items() if value is not None}
    if isinstance(concept.get("terms"), str):
        concept["terms"] = [concept["terms"]]
    if "sites" in concept:
        concept["sites"] = site_ids(concept["sites"], known)
    if isinstance(vectors := concept.get("vectors"), Mapping):
        concept["vectors"] = {name: vector for sites, vector in vectors.items() for name in site_ids(sites, known)}
    return concept


def require_several(inputs: object) -> None:
    """Refuse what can be iterated, but would give letters, keys or columns in place of inputs."""
    if isinstance(inputs, str | bytes):
        raise InvalidRequest("analyze_many takes several inputs; for one prompt, use analyze")
    if isinstance(inputs, Mapping) or hasattr(inputs, "columns"):
        remedy = 'give one column, such as table["text"], or a list of dictionaries of fields'
        raise InvalidRequest(f"analyze_many can't take a whole {type(inputs).__name__}; {remedy}")


def fields_of(given: Any, number: int, known: Collection[str]) -> dict[str, Any]:
    """The fields of one input of `analyze_many`: a prompt, a chat, or a dictionary of `known` fields."""
    given = given.as_py() if hasattr(given, "as_py") else given
    if isinstance(given, str):
        return {"prompt": given}
    if isinstance(given, Mapping):
        if unknown := [key for key in given if key not in known]:
            raise InvalidRequest(f"input {number} has the key {brief(unknown[0])}, which is no field of analyze")
        return dict(given)
    if not isinstance(given, Iterable):
        raise InvalidRequest(f"input {number} is {brief(given)}, not a prompt, a chat or a dictionary of fields")
    return {"chat": given}


def body_of(fields: dict[str, Any]) -> bytes:
    parts = []
    for name, value in fields.items():
        try:
            parts.append(f'"{name}":{json.dumps(value, default=_plain, allow_nan=False)}')
        except ValueError:
            raise InvalidRequest(f"{name} must be finite") from None
    return ("{" + ",".join(parts) + "}").encode()


def _plain(value: object) -> Any:
    """What `json` does not know, in a form that it does."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, msgspec.Struct):
        return msgspec.to_builtins(value, enc_hook=_plain, builtin_types=(bytes,))
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return list(value)
    raise InvalidRequest(f"{brief(value)} can't be sent as JSON")
