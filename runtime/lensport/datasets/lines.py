"""A text file's lines, in whichever Unicode encoding and line ending it was saved with."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from lensport.errors import LensportError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNDECODED = "\udcff"

codecs.register_error("lensport.mark", lambda error: (_UNDECODED, getattr(error, "end", 0)))


class CorpusError(LensportError):
    def __init__(self, path: Path, place: str | None, cause: str) -> None:
        super().__init__(f"{path}, {place}: {cause}" if place else f"{path}: {cause}")


def read_lines(path: Path) -> Iterator[str]:
    """Each line ends in a plain newline, but for the last."""
    encoding = _encoding_of(path)
    with path.open(encoding=encoding, errors="lensport.mark") as file:
        for number, line in enumerate(file, 1):
            if _UNDECODED in line:
                raise CorpusError(path, f"line {number}", f"this is not {encoding.upper()} text; save it as UTF-8")
            if "\0" in line:
                raise CorpusError(path, f"line {number}", "it has a NUL character; is this a text file?")
            # Files joined end to end carry their byte-order marks inside. Ctrl-Z is DOS's end mark.
            yield line.lstrip("\ufeff").removesuffix("\x1a")


def _encoding_of(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(4096)
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 16 and min(even, odd) < max(even, odd) / 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
