"""Positions, tokens and output, as the commands take them."""

import json
import os
import re
from pathlib import Path

import msgspec
import numpy as np

from lensport.errors import InvalidRequest, brief, writing_to
from lensport.terminal import note


def positions_of(text: str) -> list[int]:
    """Parse a text such as `3,5-8,-1`, in which a negative position counts from the prompt's end."""
    positions: list[int] = []
    for part in text.split(","):
        found = re.fullmatch(r"(-\d{1,6})|(\d{1,6})(?:-(\d{1,6}))?", part.strip(), re.ASCII)
        if found is None or (found[3] and int(found[3]) < int(found[2])):
            raise InvalidRequest(f"positions are written like 3,5-8,-1, not {brief(part)}")
        positions += [int(found[1])] if found[1] else range(int(found[2]), int(found[3] or found[2]) + 1)
    return positions


def token_of(argument: str) -> str | bytes:
    """A token's text, or its bytes if the shell passed a piece of a character, such as $'\\xe6'."""
    is_text = not any("\udc80" <= character <= "\udcff" for character in argument)
    return argument if is_text else os.fsencode(argument)


def json_text(result: object) -> str:
    """A result with arrays as one line of ASCII JSON, in which NaN is null."""
    return json.dumps(json.loads(msgspec.json.encode(result, enc_hook=np.ndarray.tolist)))


def write_text(path: Path, text: str) -> None:
    """Write a file that an option named, and say so."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with writing_to(path):
        path.write_text(text, encoding="utf-8")
    note(f"Wrote {path}")
