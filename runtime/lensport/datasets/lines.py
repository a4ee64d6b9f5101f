"""Read a text file's lines, whether or not it is compressed."""

import bz2
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lensport.errors import LensportError, first_line

# Python has Zstandard from 3.14 on, also inside zip archives, which Inspect's logs are.
if sys.version_info >= (3, 14):
    import zipfile as zipfile

    from compression import zstd as zstd
else:
    from backports import zstd as zstd
    from backports.zstd import zipfile as zipfile

COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": zstd.open}
# No more characters than this are held at once, so that a file with no newlines can't fill the memory.
LONGEST_TEXT = 32 * 2**20
TOO_LONG = "over the limit of 32 MiB for what is read at once; use JSON Lines, with a prompt on each line"
_NOT_TEXT = "save it as UTF-8, or if it is no text file, name its --corpus-format"


class CorpusError(LensportError):
    """A file can't be read as prompts. The message names the file, and the place in it if that is known."""

    def __init__(self, path: Path, place: str | None, cause: str) -> None:
        super().__init__(f"{path}, {place}: {cause}" if place else f"{path}: {cause}")


def read_lines(path: Path, *, keep_faults: bool = False) -> Iterator[str]:
    """Read a file's lines. Each but the last ends in a plain newline, whatever the file has.

    A line that is too long, or is not text, ends the reading with an error. With `keep_faults` it is yielded, and the
    caller must ask `fault_in` about each line.
    """
    number = 0
    try:
        with COMPRESSIONS.get(path.suffix.lower(), open)(path, "rb") as raw:
            # The standard library tells UTF-8 from UTF-16 by the first four bytes, with or without a byte-order mark.
            file = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), "surrogateescape")
            for number, line in enumerate(iter(lambda: file.readline(LONGEST_TEXT + 1), ""), 1):
                if not keep_faults and (fault := fault_in(line)):
                    raise CorpusError(path, f"line {number}", fault)
                # Files joined end to end carry their byte-order marks inside. Ctrl-Z is DOS's end mark.
                yield line if len(line) > LONGEST_TEXT else line.lstrip("\ufeff").removesuffix("\x1a")
                # The rest of a line that is too long is passed over.
                while len(line) > LONGEST_TEXT and not line.endswith("\n"):
                    line = file.readline(LONGEST_TEXT + 1)
    except UnicodeDecodeError as error:
        place = number + 1 + error.object[: error.start].count(b"\n")
        raise CorpusError(path, f"line {place}", f"this is not {error.encoding.upper()} text; {_NOT_TEXT}") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise CorpusError(path, None, first_line(error)) from error


def read_text(path: Path) -> str:
    """Read a whole file, of at most `LONGEST_TEXT` characters."""
    lines, size = [], 0
    for line in read_lines(path):
        lines.append(line)
        if (size := size + len(line)) > LONGEST_TEXT:
            raise CorpusError(path, None, TOO_LONG)
    return "".join(lines)


def fault_in(line: str) -> str | None:
    """Say why a line can't be used, if it can't. Bytes that were not UTF-8 show in it as lone surrogates."""
    if len(line) > LONGEST_TEXT:
        return TOO_LONG
    if "\0" in line:
        return f"it has a NUL character; {_NOT_TEXT}"
    return f"this is not UTF-8 text; {_NOT_TEXT}" if re.search("[\udc80-\udcff]", line) else None
