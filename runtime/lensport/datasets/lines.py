"""A text file's lines, compressed or not."""

import bz2
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lensport.errors import LensportError, first_line

COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
LONGEST_TEXT = 32 * 2**20
_NOT_TEXT = "save it as UTF-8, or if it is no text file, name its --corpus-format"


class CorpusError(LensportError):
    def __init__(self, path: Path, place: str | None, cause: str) -> None:
        super().__init__(f"{path}, {place}: {cause}" if place else f"{path}: {cause}")


def read_lines(path: Path) -> Iterator[str]:
    """Each line ends in a plain newline, but for the last."""
    number = 0
    try:
        with COMPRESSIONS.get(path.suffix.lower(), open)(path, "rb") as raw:
            # The standard library's rule for UTF-8 and UTF-16, with or without a byte-order mark.
            file = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]))
            for number, line in enumerate(iter(lambda: file.readline(LONGEST_TEXT + 1), ""), 1):
                if len(line) > LONGEST_TEXT:
                    raise too_long(path, f"line {number}")
                if "\0" in line:
                    raise CorpusError(path, f"line {number}", f"it has a NUL character; {_NOT_TEXT}")
                # Files joined end to end carry their byte-order marks inside. Ctrl-Z is DOS's end mark.
                yield line.lstrip("\ufeff").removesuffix("\x1a")
    except UnicodeDecodeError as error:
        place = number + 1 + error.object[: error.start].count(b"\n")
        raise CorpusError(path, f"line {place}", f"this is not {error.encoding.upper()} text; {_NOT_TEXT}") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise CorpusError(path, None, first_line(error)) from error


def too_long(path: Path, place: str | None) -> CorpusError:
    limit = f"over the limit of {LONGEST_TEXT // 2**20} MiB for what is read at once"
    return CorpusError(path, place, f"{limit}; use JSON Lines, with a prompt on each line")
