"""A scan's folder: its settings, and its results as Parquet parts that a kill can neither lose nor double."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

import filelock
import msgspec
import numpy as np

from lensport.backend.buffers import Ints
from lensport.datasets.reading import Task
from lensport.datasets.scan_part import RECORDS, ROW_GROUP, Part, replace_durably
from lensport.errors import LensportError, brief, first_line
from lensport.outputs.arrow import arrow

_SETTINGS = "scan.json"
# In format 1, position 0 is always read, and a part holds every record of its shard between those in its name.
FORMAT_VERSION = 2
SomeTask = TypeVar("SomeTask")


class _Versioned(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION


class ScanSettings(_Versioned, Generic[SomeTask], frozen=True, kw_only=True):
    """All that decides a scan's rows. `data` is the file's fingerprint."""

    bundle: str | None
    data: str
    corpus_format: str
    column: str | None
    shards: int
    search: SomeTask


@dataclass(frozen=True, slots=True)
class Tally:
    """How many records were read, and how many were skipped for each reason."""

    read: int
    skipped: Counter[str]


@dataclass(frozen=True, slots=True)
class RecordSet:
    """Records' numbers, in order, at 8 bytes each."""

    numbers: Ints

    def __len__(self) -> int:
        return len(self.numbers)

    def __contains__(self, number: int) -> bool:
        at = np.searchsorted(self.numbers, number)
        return bool(at < len(self.numbers) and self.numbers[at] == number)


class ScanFolder:
    """One shard's view of the folder."""

    def __init__(self, folder: Path, settings: ScanSettings[Task], shard: int) -> None:
        self._folder, self._settings = folder, settings
        self._tables = settings.search.tables()
        self._prefix = f"shard-{shard:04d}-of-{settings.shards:04d}"

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Other shards may share the folder, and no second scan of this one may."""
        folder = self._folder
        if folder.is_file() or (not (folder / _SETTINGS).exists() and any(folder.glob("[!.]*"))):
            raise LensportError(f"{folder} exists and is not a scan's folder; choose another --out")
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / ".settings.lock"):
            self._adopt_settings()
        lock = filelock.FileLock(folder / f".{self._prefix}.lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise LensportError(f"another lensport is scanning into {folder}") from None
        try:
            for table in self._tables:
                (folder / table).mkdir(exist_ok=True)
            for path in self._all_parts():
                if not all((folder / table / path.name).exists() for table in self._tables):
                    path.unlink()
            yield
        finally:
            lock.release()

    def done(self) -> RecordSet:
        """The records that need no reading."""
        found = [np.unique(batch["record"].to_numpy()) for batch in self.batches(RECORDS, ["record"])]
        return RecordSet(np.unique(np.concatenate([np.zeros(0, np.int64), *found])))

    def discard(self) -> None:
        for path in self._all_parts():
            path.unlink()

    def new_part(self) -> Part:
        return Part(self._folder, self._prefix, self._tables)

    def tally(self) -> Tally:
        skipped = reasons_in(self.batches(RECORDS, ["skipped"]))
        return Tally(len(self.done()) - skipped.total(), skipped)

    def count(self, table: str) -> int:
        return sum(arrow().parquet.read_metadata(path).num_rows for path in self._parts(table))

    def batches(self, table: str, columns: Sequence[str]) -> Iterator[Any]:
        """Some columns of a table, as Arrow's record batches."""
        for path in self._parts(table):
            with arrow().parquet.ParquetFile(path) as file:
                yield from file.iter_batches(ROW_GROUP, columns=list(columns), use_threads=False)

    def _parts(self, table: str) -> list[Path]:
        return sorted((self._folder / table).glob(f"{self._prefix}-*.parquet"))

    def _all_parts(self) -> list[Path]:
        return [path for table in self._tables for path in self._parts(table)]

    def _adopt_settings(self) -> None:
        path = self._folder / _SETTINGS
        if not path.exists():
            self._write_settings()
        stored = _read_settings(path, _Versioned).format_version
        if stored > FORMAT_VERSION:
            raise LensportError(f"{path} has format {stored}, which a newer lensport wrote; upgrade to continue it")
        ours, theirs = _flat(self._settings), _flat(_read_settings(path, _settings_of(type(self._settings.search))))
        for name in ours:
            if name != "format_version" and ours[name] != theirs[name]:
                change = f"its {name.replace('_', ' ')} changed from {brief(theirs[name])} to {brief(ours[name])}"
                if name == "scored":
                    change = "its phrases, its concept file or their thresholds changed"
                raise LensportError(
                    f"can't continue the scan in {self._folder}: {change}. Undo that, or choose another --out"
                )
        if stored < FORMAT_VERSION:
            self._write_settings()

    def _write_settings(self) -> None:
        partial = self._folder / f".{_SETTINGS}"
        partial.write_bytes(msgspec.json.format(msgspec.json.encode(self._settings)) + b"\n")
        replace_durably(partial, self._folder / _SETTINGS)


def reasons_in(batches: Iterable[Any]) -> Counter[str]:
    """How many records were skipped for each reason, from batches of the column `skipped`."""
    skipped: Counter[str] = Counter()
    for batch in batches:
        # Without its place and its value, a reason is the same for all the records that have it.
        reasons = batch["skipped"].drop_null().to_pylist()
        skipped.update(re.sub(r"^(\w+ \d+|'.*?'): |, but found .*|\[\d+\]", "", reason) for reason in reasons)
    return skipped


def stored_task(folder: Path, kind: type[SomeTask]) -> SomeTask | None:
    """The task of the scan that a folder holds, if it holds one."""
    path = folder / _SETTINGS
    return _read_settings(path, _settings_of(kind)).search if path.is_file() else None


def _settings_of(task: type) -> Any:
    return cast(Any, ScanSettings)[task]


def _read_settings(path: Path, kind: Any) -> Any:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except ValueError as error:
        raise LensportError(f"{path} is not the settings of this kind of scan: {first_line(error)}") from error


def _flat(settings: ScanSettings[Any]) -> dict[str, Any]:
    fields = msgspec.structs.asdict(settings)
    return msgspec.structs.asdict(fields.pop("search")) | fields
