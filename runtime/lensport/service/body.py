"""A request's bytes as a typed value, accepting all that the published schema does and nothing else."""

import json
import re
from typing import NoReturn, TypeVar

import msgspec
import numpy as np

from lensport.errors import BodyTooLarge, InvalidRequest, first_line
from lensport.service.limits import Limits

T = TypeVar("T")


def parse_body(body: bytes, kind: type[T], limits: Limits) -> T:
    if len(body) > limits.max_body_bytes:
        raise BodyTooLarge(limits.max_body_bytes)
    try:
        text = body.decode(json.detect_encoding(body))
        if _depth(text) > limits.max_json_depth:
            raise InvalidRequest(f"the JSON nests deeper than the limit of {limits.max_json_depth} (max_json_depth)")
        value = json.loads(text, parse_float=_number, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"the body is not JSON: {first_line(error)}") from error
    try:
        return msgspec.convert(value, kind)
    except UnicodeEncodeError:
        raise InvalidRequest("the request has a lone surrogate, which is no character") from None
    except msgspec.ValidationError as error:
        raise InvalidRequest(re.sub(r"(?s)(.{150}).{4,}(.{100})$", r"\1...\2", str(error), count=1)) from error


def _number(literal: str) -> float | int:
    """To JSON Schema, `8.0` is an integer."""
    value = float(literal)
    return int(value) if value.is_integer() and abs(value) <= 2**63 else value


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _depth(text: str) -> int:
    """Counted before parsing, which would recurse."""
    codes = np.frombuffer(text.replace("\\\\", "").replace('\\"', "").encode(), np.uint8)
    outside = ~np.logical_xor.accumulate(codes == ord('"'))
    opens, closes = (outside & ((codes == ord(a)) | (codes == ord(b))) for a, b in ("[{", "]}"))
    return int((opens.astype(np.int8) - closes).cumsum(dtype=np.int32).max(initial=0))
