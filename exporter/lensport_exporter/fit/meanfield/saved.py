"""Keep each finished block's sums in a file beside the checkpoint, so that a fit can be resumed."""

import zlib
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from lensport.bundle import fingerprints
from lensport.bundle.tensors import TensorFile, write_tensors
from lensport.errors import LensportError
from lensport_exporter import atomic
from lensport_exporter.fit.checkpoint import BLOCK_FILES, Progress


class SavedBlocks:
    """The saved sums of one fit. A block's sums are `[halves, sublayers, out, in]`."""

    def __init__(self, folder: Path, progress: Progress) -> None:
        self.folder = folder
        self._key = fingerprints.of_bytes(msgspec.json.encode([progress.identity, progress.prompts]))

    def save(self, block: int, sums: NDArray[np.float32]) -> None:
        with atomic.replacing(self.path(block)) as file:
            write_tensors(file, {"sums": sums}, self._stamp(block, sums))

    def load(self, block: int) -> NDArray[np.float32] | None:
        """Return a block's sums, or None if its file is missing, is damaged or belongs to another fit."""
        try:
            file = TensorFile(self.path(block))
            sums = np.array(file["sums"])
            return sums if file.metadata["lensport"] == self._stamp(block, sums) else None
        except (LensportError, ValueError, KeyError, TypeError, EOFError, FileNotFoundError):
            return None

    def path(self, block: int) -> Path:
        return self.folder / BLOCK_FILES.replace("*", f"{block:03d}")

    def _stamp(self, block: int, sums: NDArray[np.float32]) -> str:
        return f"{self._key} block {block} crc32 {zlib.crc32(sums.data)}"
