"""Parse lenses as the command line names them: `NAME=SOURCE`, or only `SOURCE`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lensport.errors import LensportError, brief

FIRST_NAME = "jacobian"
# `lensport eval` reports results under these names, beside those of the lenses.
_RESERVED = ("logit", "difference")


@dataclass(frozen=True, slots=True)
class LensArgument:
    """One value of `--lens`. `name` is None if the user gave none."""

    name: str | None
    source: str

    def __str__(self) -> str:
        return self.source if self.name is None else f"{self.name}={self.source}"


def parse_lens(text: str) -> LensArgument:
    """Split `NAME=SOURCE`, and check the name. A path that exists is taken whole, even if it has an equals sign."""
    name, equals, source = text.partition("=")
    if not equals or Path(text).exists() or "/" in name:
        return LensArgument(None, text)
    require_valid(name)
    if not source:
        raise LensportError(f"the lens {name} has no source; write NAME=SOURCE")
    return LensArgument(name, source)


def require_valid(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][\w.+-]{0,39}", name, re.ASCII) or name in _RESERVED:
        rule = f"has up to 40 letters, digits, and . _ + -, and is not {' or '.join(_RESERVED)}"
        raise LensportError(f"a lens can't be named {brief(name)}: a name {rule}")


def require_distinct(names: Sequence[str | None]) -> None:
    for name in filter(None, names):
        if names.count(name) > 1:
            raise LensportError(f"two lenses are named {name}; give each its own, as NAME=SOURCE")
