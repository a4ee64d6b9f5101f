"""Parse a request's bytes into a typed value, accepting all that the published schema does and nothing else."""

import json
import re
from typing import Any, NoReturn, TypeVar

import msgspec

from lensport.errors import BodyTooLarge, InvalidRequest, first_line
from lensport.service.limits import Limits
from lensport.transcripts.messages import plain_chat

T = TypeVar("T")
# These fields reach a chat template unchanged, since it would print 8.0 and 8 differently.
_FOR_THE_TEMPLATE = ("chat", "tools", "chat_template_kwargs")
# These fields keep their floats. As an integer, -0.0 would lose its sign and so change its vector's hash.
_VECTORS = ("vector", "vectors", "probes")


def parse_body(body: bytes, limits: Limits) -> Any:
    """Parse JSON into plain values, refusing a body that is too large or nests too deeply."""
    if len(body) > limits.max_body_bytes:
        raise BodyTooLarge(limits.max_body_bytes)
    too_deep = InvalidRequest(f"the JSON nests deeper than the limit of {limits.max_json_depth} (max_json_depth)")
    try:
        value = json.loads(body, parse_constant=_refuse_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InvalidRequest(f"the body is not JSON: {first_line(error)}") from error
    if _depth(value) > limits.max_json_depth:
        raise too_deep
    return value


def typed(value: Any, kind: type[T]) -> T:
    """Check plain JSON values against a request type, and convert them to it. A chat is checked in its plain form.

    JSON Schema counts `8.0` as an integer, so such floats are converted first. msgspec's lax mode would do that, but
    would also accept `"8"`.
    """
    try:
        if isinstance(value, dict):
            value = value | _with_integers({key: item for key, item in value.items() if key not in _FOR_THE_TEMPLATE})
            if isinstance(value.get("chat"), list):
                value["chat"] = plain_chat(value["chat"], "chat").messages
        return msgspec.convert(value, kind)
    except UnicodeEncodeError:
        raise InvalidRequest("the request has a lone surrogate, which is no character") from None
    except (msgspec.ValidationError, RecursionError) as error:
        # A long message is cut in the middle, since its end has the path of the bad field.
        shortened = re.sub(r"(?s)(.{150}).{4,}(.{100})$", r"\1...\2", str(error), count=1)
        raise InvalidRequest(shortened) from error


def _with_integers(value: Any) -> Any:
    """Turn whole floats into integers, at any depth."""
    if isinstance(value, float):
        return int(value) if value.is_integer() and abs(value) <= 2**63 else value
    if isinstance(value, dict):
        return {key: item if key in _VECTORS else _with_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [
            item if type(item) is int or (type(item) is float and item % 1) else _with_integers(item) for item in value
        ]
    return value


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _depth(value: Any) -> int:
    """Measure how deeply lists and objects nest, without recursion."""
    depth = 0
    level = [value]
    while level := [item for item in level if type(item) in (list, dict)]:
        depth += 1
        level = [inner for item in level for inner in (item.values() if type(item) is dict else item)]
    return depth
