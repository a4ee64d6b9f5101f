"""A scan's folder: its settings, and its results as Parquet parts.

    scan.json                                  the settings, which every shard and every later run must match
    records/shard-0000-of-0001-A-B.parquet     the rows of the records from A to B that one part holds
    hits/shard-0000-of-0001-A-B.parquet        the same part's rows of another table

There is no other record of progress. A record is done if `records` has a row for it, so a scan that was killed neither
loses a record nor reads one twice.
"""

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
# This matches what differs between records that were skipped for one reason: the place ("line 3: "), the value that was
# found, and a message's index.
_PARTICULARS = re.compile(r"^(\w+ \d+|'.*?'): |, but found .*|\[\d+\]")
SomeTask = TypeVar("SomeTask")


class _Versioned(msgspec.Struct, frozen=True, kw_only=True):
    """The one field of the settings that every format has, which is read before the others."""

    format_version: int = FORMAT_VERSION


class ScanSettings(_Versioned, Generic[SomeTask], frozen=True, kw_only=True):
    """Everything that decides a scan's rows, as `scan.json` holds it.

    Attributes:
        bundle: The bundle's digest.
        data: The fingerprint of the dataset's file.
        corpus_format: The file's format.
        column: The column of the inputs, if the user named one.
        shards: The number of shards.
        search: The task.
    """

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
    """A set of records' numbers, as a sorted array. That takes 8 bytes for each, far less than a Python set."""

    numbers: Ints

    def __len__(self) -> int:
        return len(self.numbers)

    def __contains__(self, number: int) -> bool:
        at = np.searchsorted(self.numbers, number)
        return bool(at < len(self.numbers) and self.numbers[at] == number)


class ScanFolder:
    """One shard's view of a scan's folder. It reads and writes only that shard's parts."""

    def __init__(self, folder: Path, settings: ScanSettings[Task], shard: int) -> None:
        self._folder = folder
        self._settings = settings
        self._tables = settings.search.tables()
        self._prefix = f"shard-{shard:04d}-of-{settings.shards:04d}"

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Create the folder or check its settings, lock this shard, and remove any part that lacks a file.

        Other shards may use the folder meanwhile, but a second scan of this shard is refused.
        """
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
        """Find the records that are already saved, whether they were read or skipped."""
        found = [np.unique(batch["record"].to_numpy()) for batch in self.batches(RECORDS, ["record"])]
        return RecordSet(np.unique(np.concatenate([np.zeros(0, np.int64), *found])))

    def discard(self) -> None:
        """Remove all of this shard's results."""
        for path in self._all_parts():
            path.unlink()

    def new_part(self) -> Part:
        """Start a part. Only one may be open at a time."""
        return Part(self._folder, self._prefix, self._tables)

    def tally(self) -> Tally:
        """Count the records that were read, and those that were skipped."""
        skipped = reasons_in(self.batches(RECORDS, ["skipped"]))
        return Tally(len(self.done()) - skipped.total(), skipped)

    def count(self, table: str) -> int:
        """Count a table's rows."""
        return sum(arrow().parquet.read_metadata(path).num_rows for path in self._parts(table))

    def batches(self, table: str, columns: Sequence[str]) -> Iterator[Any]:
        """Read some columns of a table, as Arrow's record batches."""
        for path in self._parts(table):
            with arrow().parquet.ParquetFile(path) as file:
                yield from file.iter_batches(ROW_GROUP, columns=list(columns), use_threads=False)

    def _parts(self, table: str) -> list[Path]:
        return sorted((self._folder / table).glob(f"{self._prefix}-*.parquet"))

    def _all_parts(self) -> list[Path]:
        return [path for table in self._tables for path in self._parts(table)]

    def _adopt_settings(self) -> None:
        """Store the settings in a new folder. In an old one, refuse to go on if they have changed."""
        path = self._folder / _SETTINGS
        if not path.exists():
            self._write_settings()
        stored = _read_settings(path, _Versioned).format_version
        if stored > FORMAT_VERSION:
            raise LensportError(f"{path} has format {stored}, which a newer lensport wrote; upgrade to continue it")
        ours = _flat(self._settings)
        theirs = _flat(_read_settings(path, _settings_of(type(self._settings.search))))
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
    """Count the records that were skipped for each reason, from batches of the column `skipped`."""
    skipped: Counter[str] = Counter()
    for batch in batches:
        reasons = batch["skipped"].drop_null().to_pylist()
        skipped.update(_PARTICULARS.sub("", reason) for reason in reasons)
    return skipped


def stored_task(folder: Path, kind: type[SomeTask]) -> SomeTask | None:
    """Read the task of the scan that a folder holds, if it holds one."""
    path = folder / _SETTINGS
    return _read_settings(path, _settings_of(kind)).search if path.is_file() else None


def _settings_of(task: type) -> Any:
    """Make the type of a scan's settings for a type of task, which is known only at run time."""
    return cast(Any, ScanSettings)[task]


def _read_settings(path: Path, kind: Any) -> Any:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except ValueError as error:
        raise LensportError(f"{path} is not the settings of this kind of scan: {first_line(error)}") from error


def _flat(settings: ScanSettings[Any]) -> dict[str, Any]:
    """Put the settings and their task's fields into one dictionary, so that a message can name what changed."""
    fields = msgspec.structs.asdict(settings)
    return msgspec.structs.asdict(fields.pop("search")) | fields
