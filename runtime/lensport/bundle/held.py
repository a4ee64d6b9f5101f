"""A bundle's files, open from the moment that they were hashed.

So a folder that is replaced or removed changes nothing, and weights that are rewritten in place are noticed.
"""

import os
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from lensport.bundle import layout
from lensport.errors import BadBundle


class HeldFiles:
    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        stack = ExitStack()
        weakref.finalize(self, stack.close)
        self._folder = folder
        self.files: dict[str, BinaryIO] = {name: stack.enter_context((folder / name).open("rb")) for name in names}
        self._stats = {name: os.fstat(file.fileno()) for name, file in self.files.items()}
        self._mapped = [name for name in self.files if name.endswith(".safetensors") and name != layout.GOLDEN_TENSORS]

    def require_unchanged(self) -> None:
        """The weights are memory maps, so they follow whatever is written to their files. No other file does."""
        self._require_unchanged(self._mapped)

    def require_in_place(self) -> None:
        """For the end of loading, since ONNX Runtime opens the graphs and their weights by name."""
        self._require_unchanged(self.files)
        for name, before in self._stats.items():
            path = self._folder / name
            if not path.exists() or not os.path.samestat(path.stat(), before):
                raise BadBundle(f"{path} was replaced while the bundle was loading; try again")

    def _require_unchanged(self, names: Iterable[str]) -> None:
        for name in names:
            before, now = self._stats[name], os.fstat(self.files[name].fileno())
            if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                raise BadBundle(f"the bundle's {name} was rewritten while it was open; restart, to check it again")
