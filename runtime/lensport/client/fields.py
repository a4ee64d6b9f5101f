"""A request as people write it in Python, and as the protocol wants it."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import msgspec

from lensport.bundle.sites import Sites, blocks_of
from lensport.errors import InvalidRequest, UnsupportedSite, brief
from lensport_schemas.manifest import site_id

# An id, or a token's exact text or bytes.
TokenLike = int | str | bytes


class HasValues(Protocol):
    """An array of NumPy's, or of any library like it."""

    def tolist(self) -> Any: ...


Array = HasValues | Sequence[Any]


def site_ids(sites: Sites, known: Callable[[], list[str]]) -> list[str]:
    """A name passes as it is, since other servers have their own. A negative number counts from the last site."""
    if isinstance(sites, str) and not sites.removeprefix("block.")[:1].isdigit():
        return [sites] if sites else []
    if isinstance(sites, Iterable) and not isinstance(sites, str):
        return [name for each in sites for name in site_ids(each, known)]
    names = []
    for block in blocks_of(sites):
        if block < 0 and -block > len(known()):
            raise UnsupportedSite(f"no site {block}; there are only {len(known())}")
        names.append(site_id(block) if block >= 0 else known()[block])
    return names


def on_the_wire(
    fields: dict[str, Any], known: Callable[[], list[str]], id_of: Callable[[str | bytes], int]
) -> dict[str, Any]:
    """With sites as names and tokens as ids, also inside interventions."""
    found = {name: value for name, value in fields.items() if value is not None}
    if "sites" in found:
        found["sites"] = site_ids(found["sites"], known)
    if "site" in found:
        names = site_ids(found["site"], known)
        if len(names) != 1:
            raise InvalidRequest(f"give one site, not {brief(found['site'])}")
        found["site"] = names[0]
    for name in ("token_id", "with_token_id"):
        if isinstance(found.get(name), str | bytes):
            found[name] = id_of(found[name])
    if isinstance(pins := found.get("pinned_token_ids"), Iterable):
        listed = [pins] if isinstance(pins, str | bytes) else pins
        found["pinned_token_ids"] = [id_of(pin) if isinstance(pin, str | bytes) else pin for pin in listed]
    if isinstance(found.get("modes"), str):
        found["modes"] = found["modes"].replace("both", "jacobian,logit").split(",")
    if isinstance(edits := found.get("interventions"), Sequence):
        plain = [_plain(edit) if isinstance(edit, msgspec.Struct | Mapping) else edit for edit in edits]
        found["interventions"] = [on_the_wire(edit, known, id_of) if isinstance(edit, dict) else edit for edit in plain]
    return found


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
