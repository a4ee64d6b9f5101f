"""A fit's running sums, saved so that it can be resumed or extended."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from lensport.bundle import fingerprints
from lensport.bundle.tensors import TensorFile
from lensport.errors import LensportError, first_line
from lensport_exporter import atomic
from lensport_exporter.lenses.transports import CHECKPOINT
from lensport_exporter.tensorfile import write_tensors
from lensport_schemas.recipe import Estimator

_FORMAT = 1


class Identity(msgspec.Struct, frozen=True, kw_only=True):
    """What must not change between the parts of one fit. Centering may: the means are always kept."""

    weights: str
    config: str
    estimator: Estimator
    sites: list[int]
    max_seq_len: int
    skip_first: int
    seed: int
    add_bos: bool
    dtype: str
    sampled: bool


_NAMES = {
    "weights": "model (its weights)",
    "config": "model (its config)",
    "sampled": "corpus (whether it is sampled from the model)",
    "dtype": "--fit-dtype",
}


class Progress(msgspec.Struct, kw_only=True):
    """`prompts_done` counts skipped prompts too. The next prompt has its first `rows_done` rows summed."""

    format_version: int = _FORMAT
    identity: Identity
    libraries: dict[str, str]
    prompts: list[list[int]]
    prompts_done: int = 0
    rows_done: int = 0
    counts: list[int] = msgspec.field(default_factory=lambda: [0, 0])
    positions: int = 0
    checksum: str = ""


@dataclass(slots=True)
class Checkpoint:
    """Usable prompts go to the two halves in turn, and `progress.counts` says how many each has."""

    progress: Progress
    halves: NDArray[np.float32]  # [2, sites but the last, out, in]
    residual_sums: NDArray[np.float64]  # [sites, width]

    @classmethod
    def empty(cls, identity: Identity, libraries: dict[str, str], width: int) -> Self:
        sites = len(identity.sites)
        progress = Progress(identity=identity, libraries=libraries, prompts=[])
        return cls(progress, np.zeros((2, sites - 1, width, width), np.float32), np.zeros((sites, width)))

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / CHECKPOINT
        try:
            file = TensorFile(path)
            version = msgspec.json.decode(file.metadata["lensport"])["format_version"]
            if version > _FORMAT:
                raise LensportError(f"{path} has checkpoint format {version}, from a newer lensport")
            progress = msgspec.json.decode(file.metadata["lensport"], type=Progress)
            loaded = cls(progress, file["halves"].copy(), file["residual_sums"].copy())
            if loaded._checksum() != progress.checksum:
                raise ValueError("its checksum does not match")
        except (ValueError, KeyError, TypeError) as error:
            raise LensportError(f"{path} is damaged ({first_line(error)}); delete it to start again") from error
        return loaded

    def save(self, folder: Path) -> None:
        self.progress.checksum = self._checksum()
        with atomic.replacing(folder / CHECKPOINT) as file:
            tensors: dict[str, NDArray[Any]] = {"halves": self.halves, "residual_sums": self.residual_sums}
            write_tensors(file, tensors, msgspec.json.encode(self.progress).decode())

    def require_identity(self, wanted: Identity, folder: Path) -> None:
        for field, theirs in msgspec.structs.asdict(self.progress.identity).items():
            if (ours := getattr(wanted, field)) != theirs:
                name = _NAMES.get(field, "--" + field.replace("_", "-"))
                raise _changed(folder, f"the {name} changed from {theirs} to {ours}")

    def adopt_prompts(self, prompts: list[list[int]], folder: Path) -> None:
        """The corpus may grow, but what is already summed must still be its start."""
        used = self.progress.prompts[: self.progress.prompts_done + bool(self.progress.rows_done)]
        for number, (theirs, ours) in enumerate(zip(used, prompts, strict=False), 1):
            if theirs != ours:
                raise _changed(folder, f"the corpus changed at prompt {number}")
        if len(prompts) < len(used):
            raise _changed(folder, f"it has used {len(used)} prompts, and --prompts or the corpus gives {len(prompts)}")
        self.progress.prompts = prompts

    def _checksum(self) -> str:
        counters = msgspec.json.encode(msgspec.structs.replace(self.progress, checksum=""))
        return fingerprints.of_bytes(counters, self.halves.reshape(-1).data, self.residual_sums.reshape(-1).data)


def _changed(folder: Path, what: str) -> LensportError:
    return LensportError(f"can't continue the fit in {folder}: {what}. Undo that, or move the folder away")
