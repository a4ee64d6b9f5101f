"""A fit's running sums, saved so that the fit can be resumed or extended.

Small sums are kept in `checkpoint.safetensors` itself. Large ones are kept beside it in *shards* of rows, and a save
writes only the shards that changed, under new names. So the old checkpoint stays whole until the file that lists the
shards is replaced. A mean-field fit has no such sums, and keeps a file for each finished block instead.
"""

import shutil
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from lensport.bundle import fingerprints
from lensport.bundle.tensors import TensorFile, write_tensors
from lensport.errors import LensportError, first_line
from lensport_exporter import atomic
from lensport_exporter.fit.clusters import CLUSTERS
from lensport_exporter.lenses.transports import CHECKPOINT
from lensport_schemas.recipe import MEAN_FIELD_METHODS, Estimator, Method

_FORMAT = 3
# Sums that are larger than this go into shards of about this size.
_SHARD_BYTES = 2**27
_SHARDS = "checkpoint-*.npy"
BLOCK_FILES = "checkpoint-block-*.safetensors"
# The checksum covers these tensors, in this order.
_TENSORS = ("halves", "residual_sums", "clusters", "sizes")


class Identity(msgspec.Struct, frozen=True, kw_only=True):
    """The settings that must not change when a fit is resumed.

    `weights` and `config` are fingerprints of the model, and `sites` end with the target block. Centering is not among
    the settings, since the means are always kept.
    """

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
    method: Method = "jacobian"
    target_block: int | None = None
    cluster_prompts: int | None = None


# An error calls these settings by these names. Any other setting is called by its option.
_NAMES = {
    "weights": "model (its weights)",
    "config": "model (its config)",
    "sampled": "corpus (whether it is sampled from the model)",
    "dtype": "--fit-dtype",
}


class Shard(msgspec.Struct, frozen=True):
    """A file with `count` rows from `first` of one part of the sums, at every site. Each save is a new `generation`."""

    part: int
    first: int
    count: int
    generation: int
    crc32: int

    @property
    def name(self) -> str:
        return f"checkpoint-{self.part}-{self.first:05d}-{self.generation}.npy"


class Progress(msgspec.Struct, kw_only=True):
    """How far a fit has come. It is stored as JSON in the checkpoint's metadata.

    `prompts_done` includes skipped prompts, and the next prompt has its first `rows_done` rows summed. `counts` has the
    number of prompts in each half, and `positions` their valid positions in all.
    """

    format_version: int = _FORMAT
    identity: Identity
    libraries: dict[str, str]
    prompts: list[list[int]]
    prompts_done: int = 0
    rows_done: int = 0
    counts: list[int] = msgspec.field(default_factory=lambda: [0, 0])
    positions: int = 0
    shards: list[Shard] = msgspec.field(default=[], name="chunks")
    checksum: str = ""


@dataclass(slots=True)
class Checkpoint:
    """A fit's progress and its sums.

    Usable prompts go to two *halves* in turn, so that comparing the halves shows how settled the lens is. J++ has a
    further sum for each cluster. Each half or cluster is one *part* of `sums`.
    """

    progress: Progress
    sums: NDArray[np.float32]  # [2 halves and any clusters, sites but the target, out, in]
    residual_sums: NDArray[np.float64]  # [sites, width]
    clusters: NDArray[np.float32]  # see `find_clusters`; empty but for J++
    cluster_sizes: NDArray[np.int64]  # [sites but the target, clusters]
    changed: set[tuple[int, int]] = field(default_factory=set)  # parts and rows, since the last save

    @classmethod
    def empty(cls, identity: Identity, libraries: dict[str, str], width: int) -> Self:
        return cls._zeros(Progress(identity=identity, libraries=libraries, prompts=[]), width)

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read a folder's checkpoint, and refuse it if it is damaged or too new."""
        path = folder / CHECKPOINT
        try:
            file = TensorFile(path)
            text = file.metadata["lensport"]
            version = msgspec.json.decode(text)["format_version"]
            if version > _FORMAT:
                raise LensportError(f"{path} has checkpoint format {version}, from a newer lensport")
            progress = msgspec.json.decode(text, type=Progress)
            tensors = {name: file[name] for name in _TENSORS if name in file.extents}
            if _checksum(text.replace(progress.checksum, ""), tensors) != progress.checksum:
                raise ValueError("its checksum does not match")
            loaded = cls._zeros(progress, tensors["residual_sums"].shape[1])
            loaded._fill(tensors, folder)
        except (ValueError, KeyError, TypeError, EOFError, FileNotFoundError) as error:
            raise LensportError(f"{path} is damaged ({first_line(error)}); delete it to start again") from error
        return loaded

    @property
    def halves(self) -> NDArray[np.float32]:
        return self.sums[:2]

    @property
    def cluster_sums(self) -> NDArray[np.float32]:
        return self.sums[2:]

    def add(self, half: int, first: int, rows: NDArray[np.float32]) -> None:
        """Add rows from `first` on, in the shape of `Sweep.sums`, to one half and to the clusters."""
        for part, values in zip((half, *range(2, len(self.sums))), rows, strict=True):
            self.sums[part, :, first : first + rows.shape[2]] += values
            self.changed |= {(part, row) for row in range(first, first + rows.shape[2])}

    def save(self, folder: Path) -> None:
        """Save the checkpoint so that a crash at any moment leaves either the old one or the new one."""
        progress = self.progress
        tensors: dict[str, NDArray[Any]] = {}
        if self.sums.nbytes <= _SHARD_BYTES and not progress.shards:
            tensors["halves"] = self.sums
        else:
            self._write_shards(folder)
        tensors |= {"residual_sums": self.residual_sums, "clusters": self.clusters, "sizes": self.cluster_sizes}
        progress.format_version, progress.checksum = _FORMAT, ""
        progress.checksum = _checksum(msgspec.json.encode(progress).decode(), tensors)
        with atomic.replacing(folder / CHECKPOINT) as file:
            write_tensors(file, tensors, msgspec.json.encode(progress).decode())
        for stale in set(folder.glob(_SHARDS)) - {folder / shard.name for shard in progress.shards}:
            stale.unlink()
        self.changed.clear()

    def require_identity(self, wanted: Identity, folder: Path) -> None:
        """Refuse to continue with other settings, naming the first that differs."""
        # A changed target changes the sites too, so it is named first.
        for setting in ("target_block", *Identity.__struct_fields__):
            if (ours := getattr(wanted, setting)) != (theirs := getattr(self.progress.identity, setting)):
                name = _NAMES.get(setting, "--" + setting.replace("_", "-"))
                raise _changed(folder, f"the {name} changed from {theirs} to {ours}")

    def adopt_prompts(self, prompts: list[list[int]], folder: Path) -> None:
        """Take a new list of prompts. It may be longer, but must start with the prompts that are already summed."""
        used = self.progress.prompts[: self.progress.prompts_done + bool(self.progress.rows_done)]
        for number, (theirs, ours) in enumerate(zip(used, prompts, strict=False), 1):
            if theirs != ours:
                raise _changed(folder, f"the corpus changed at prompt {number}")
        if len(prompts) < len(used):
            raise _changed(folder, f"it has used {len(used)} prompts, and --prompts or the corpus gives {len(prompts)}")
        self.progress.prompts = prompts

    @classmethod
    def _zeros(cls, progress: Progress, width: int) -> Self:
        sources = len(progress.identity.sites) - 1
        clusters = CLUSTERS if progress.identity.method == "jpp" else 0
        parts = 0 if progress.identity.method in MEAN_FIELD_METHODS else 2 + clusters
        return cls(
            progress=progress,
            sums=np.zeros((parts, sources, width, width), np.float32),
            residual_sums=np.zeros((sources + 1, width)),
            clusters=np.zeros(0, np.float32),
            cluster_sizes=np.zeros((sources, clusters), np.int64),
        )

    def _fill(self, tensors: dict[str, NDArray[Any]], folder: Path) -> None:
        """Copy in the saved sums, from the checkpoint's own tensors or from its shards."""
        self.residual_sums[...] = tensors["residual_sums"]
        self.clusters = tensors.get("clusters", self.clusters).copy()
        self.cluster_sizes[...] = tensors.get("sizes", 0)
        if "halves" in tensors:
            self.sums[...] = tensors["halves"]
            self.changed = {(part, row) for part in range(len(self.sums)) for row in range(self.sums.shape[2])}
        for shard in self.progress.shards:
            values = np.load(folder / shard.name)
            if zlib.crc32(values.data) != shard.crc32:
                raise ValueError(f"the checksum of {shard.name} does not match")
            self.sums[shard.part, :, shard.first : shard.first + shard.count] = values

    def _write_shards(self, folder: Path) -> None:
        """Write a new generation of each shard that has a changed row."""
        shards = {(shard.part, shard.first): shard for shard in self.progress.shards}
        count = next((shard.count for shard in shards.values()), max(1, _SHARD_BYTES // self.sums[0, :, 0].nbytes))
        generation = 1 + max((shard.generation for shard in shards.values()), default=0)
        for part, first in sorted({(part, row - row % count) for part, row in self.changed}):
            values = np.ascontiguousarray(self.sums[part, :, first : first + count])
            shards[part, first] = Shard(part, first, count, generation, zlib.crc32(values.data))
            with atomic.replacing(folder / shards[part, first].name) as file:
                np.save(file, values)
        self.progress.shards = list(shards.values())


def copy_checkpoint(source: Path, folder: Path) -> None:
    for path in (*source.glob(_SHARDS), *source.glob(BLOCK_FILES), source / CHECKPOINT):
        with path.open("rb") as original, atomic.replacing(folder / path.name) as copy:
            shutil.copyfileobj(original, copy)


def remove_checkpoint(folder: Path) -> None:
    for path in (folder / CHECKPOINT, *folder.glob(_SHARDS), *folder.glob(BLOCK_FILES)):
        path.unlink(missing_ok=True)


def _checksum(progress: str, tensors: dict[str, NDArray[Any]]) -> str:
    return fingerprints.of_bytes(progress.encode(), *(tensor.tobytes() for tensor in tensors.values()))


def _changed(folder: Path, what: str) -> LensportError:
    return LensportError(f"can't continue the fit in {folder}: {what}. Undo that, or move the folder away")
