"""Turn a request as people write it in Python into the JSON that the protocol wants.

Python takes block numbers for sites, texts for tokens, and the arrays of any library. Values that fit none of these
forms pass through unchanged, so that the service refuses them with the same message as over HTTP.
"""

import json
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

import msgspec

from lensport.bundle.sites import Sites, blocks_of
from lensport.concepts.file import read_concepts
from lensport.errors import InvalidRequest, UnsupportedSite, brief
from lensport_schemas.manifest import site_id
from lensport_schemas.requests import ChatMessage, Concept, Intervention

Chat = Sequence[ChatMessage | Mapping[str, Any]]
# One of many inputs is a prompt, a chat, or a dictionary of a request's fields.
AnyInput = str | Chat | Mapping[str, Any]
Interventions = Sequence[Intervention | Mapping[str, Any]]
# A token is given by its id, or by its exact text or bytes.
TokenLike = int | str | bytes
# Concepts are a list, in which a text is a concept with that one term; a dictionary from each concept's name to its
# terms; or the path of a concept file.
Concepts = Sequence[str | Concept | Mapping[str, Any]] | Mapping[str, str | Sequence[str]] | PathLike[str]


class HasValues(Protocol):
    """An array of NumPy, PyTorch, or any other library whose arrays have `tolist`."""

    def tolist(self) -> Any: ...


Array = HasValues | Sequence[Any]


def site_ids(sites: Sites, known: Callable[[], list[str]]) -> list[str]:
    """Turn sites as people write them into the protocol's names.

    A name passes as it is, since other servers have names of their own. A negative number counts from the end of
    `known()`, which is called only then.
    """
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
    """Make a list of one token, or of several in any kind of collection."""
    pins = pins.tolist() if hasattr(pins, "tolist") else pins
    return list(pins) if isinstance(pins, Iterable) and not isinstance(pins, str | bytes) else [pins]


def on_the_wire(
    fields: dict[str, Any], known: Callable[[], list[str]], id_of: Callable[[str | bytes], int]
) -> dict[str, Any]:
    """Give a request's fields with sites as names and tokens as ids, also inside its interventions and concepts.

    `known()` lists the model's sites, and `id_of` looks a token up. Fields that are None are left out.
    """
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
    """Give one concept as a dictionary, with its sites as names."""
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


def warn_of_ignored(ignored: list[str] | None, stacklevel: int = 3) -> None:
    """Warn of a request's fields that had no effect. By default, the warning points at the caller of `Lens`."""
    if ignored:
        warnings.warn(f"these had no effect: {', '.join(ignored)}", UserWarning, stacklevel=stacklevel)


def body_of(fields: dict[str, Any]) -> bytes:
    """Encode fields as a JSON object. Each is encoded alone, so that an error can name the one that holds a NaN."""
    parts = []
    for name, value in fields.items():
        try:
            parts.append(f'"{name}":{json.dumps(value, default=_plain, allow_nan=False)}')
        except ValueError:
            raise InvalidRequest(f"{name} must be finite") from None
    return ("{" + ",".join(parts) + "}").encode()


def _plain(value: object) -> Any:
    """Convert a value that `json` can't encode into one that it can."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, msgspec.Struct):
        return msgspec.to_builtins(value, enc_hook=_plain, builtin_types=(bytes,))
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return list(value)
    raise InvalidRequest(f"{brief(value)} can't be sent as JSON")
