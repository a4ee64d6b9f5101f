"""Streams held against our JSON Schema and, where LENS_PROTOCOL_SCHEMA names its file, the published one."""

import json
import os
import re
from pathlib import Path

from jsonschema import Draft202012Validator

from lensport_schemas.generate import FOLDER

_PATH = os.environ.get("LENS_PROTOCOL_SCHEMA")
PUBLISHED = json.loads(Path(_PATH).read_text())["endpoints"] if _PATH else None


def validator_of(name):
    return Draft202012Validator(json.loads((FOLDER / f"{name}.schema.json").read_text()))


_VALIDATORS = [validator_of("message")]
if PUBLISHED:
    _VALIDATORS.append(Draft202012Validator(PUBLISHED["POST /v1/lens/analyze"]["response_message"]))
# Validation is slow, so a long stream's token lines are sampled.
_MOST_VALIDATED_BYTES = 50_000


def valid_messages(body):
    """A whole response: ASCII lines of strict JSON, in the protocol's order."""
    assert body.isascii() and body.endswith(b"\n")
    messages = [json.loads(line, parse_constant=_refuse) for line in body.split(b"\n") if line]
    kinds = " ".join(message["kind"] for message in messages)
    assert re.fullmatch(r"error|meta prompt( token)* (done|error)", kinds), kinds
    stride = 1 + len(body) // _MOST_VALIDATED_BYTES
    for message in [*messages[:2], *messages[2:-1:stride], messages[-1]]:
        for validator in _VALIDATORS:
            validator.validate(message)
    return messages


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")
