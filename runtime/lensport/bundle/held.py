"""Keep a bundle's files open from the moment that they are hashed.

Replacing or removing the folder then changes nothing for a running server, and weights that are rewritten in place are
noticed.
"""

import os
import threading
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from lensport.bundle import layout
from lensport.errors import BadBundle


class HeldFiles:
    """Open files, together with the size and the time of change that each had when it was opened."""

    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        stack = ExitStack()
        weakref.finalize(self, stack.close)
        self._folder = folder
        # A file has one position, so only one thread may read at a time.
        self.reading = threading.Lock()
        self.files: dict[str, BinaryIO] = {name: stack.enter_context((folder / name).open("rb")) for name in names}
        self._stats = {name: os.fstat(file.fileno()) for name, file in self.files.items()}
        self._mapped = [name for name in self.files if name.endswith(".safetensors") and name != layout.GOLDEN_TENSORS]

    def require_unchanged(self) -> None:
        """Raise `BadBundle` if a file of weights was rewritten. Those are memory maps, so the model would change."""
        self._require_unchanged(self._mapped)

    def require_in_place(self) -> None:
        """Raise `BadBundle` unless each file is unchanged and still at its path.

        Call this once loading has ended, since ONNX Runtime opens the graphs and their weights again by name.
        """
        self._require_unchanged(self.files)
        for name, before in self._stats.items():
            path = self._folder / name
            if not path.exists() or not os.path.samestat(path.stat(), before):
                raise BadBundle(f"{path} was replaced while the bundle was loading; try again")

    def _require_unchanged(self, names: Iterable[str]) -> None:
        for name in names:
            before = self._stats[name]
            now = os.fstat(self.files[name].fileno())
            if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                raise BadBundle(f"the bundle's {name} was rewritten while it was open; restart, to check it again")
