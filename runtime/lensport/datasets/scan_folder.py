"""A scan's folder: its settings, and its results as Parquet parts that a kill can neither lose nor double."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import msgspec

from lensport.datasets.concepts import Search
from lensport.datasets.scan_part import HITS, RECORDS, ROW_GROUP, Part, replace_durably
from lensport.errors import LensportError, brief, first_line
from lensport.outputs.arrow import arrow

_SETTINGS = "scan.json"


class ScanSettings(msgspec.Struct, frozen=True, kw_only=True):
    """All that decides a scan's rows. `data` is the file's fingerprint."""

    format_version: int = 1
    bundle: str | None
    data: str
    corpus_format: str
    column: str | None
    shards: int
    search: Search


@dataclass(frozen=True, slots=True)
class Summary:
    """`found` counts the records in which a concept is within the rank, by concept and mode."""

    read: int
    hits: int
    skipped: Counter[str]
    found: Counter[tuple[str, str]]


class ScanFolder:
    def __init__(self, folder: Path, settings: ScanSettings, shard: int) -> None:
        self._folder, self._settings = folder, settings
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
            for kind in (HITS, RECORDS):
                (folder / kind).mkdir(exist_ok=True)
            for kind, other in ((HITS, RECORDS), (RECORDS, HITS)):
                for path in self._parts(kind):
                    if not (folder / other / path.name).exists():
                        path.unlink()
            yield
        finally:
            lock.release()

    def done(self) -> list[range]:
        """The runs of records that need no reading, in order."""
        bounds = (path.stem.split("-")[-2:] for path in self._parts(RECORDS))
        return [range(int(first), int(last) + 1) for first, last in bounds]

    def new_part(self, first: int) -> Part:
        return Part(self._folder, self._prefix, first)

    def summary(self) -> Summary:
        read, latest, skipped, found = 0, None, Counter[str](), Counter[tuple[str, str]]()
        for row in self._record_rows():
            if row["skipped"]:
                skipped[re.sub(r"^\w+ \d+: |, but found .*", "", row["skipped"])] += 1
                continue
            read, latest = read + (row["record"] != latest), row["record"]
            found[row["concept"], row["mode"]] += row["best_rank"] <= self._settings.search.max_rank
        hits = sum(arrow().parquet.read_metadata(path).num_rows for path in self._parts(HITS))
        return Summary(read, hits, skipped, found)

    def _record_rows(self) -> Iterator[dict[str, Any]]:
        columns = ["record", "concept", "mode", "best_rank", "skipped"]
        for path in self._parts(RECORDS):
            with arrow().parquet.ParquetFile(path) as file:
                for batch in file.iter_batches(ROW_GROUP, columns=columns, use_threads=False):
                    yield from batch.to_pylist()

    def _parts(self, kind: str) -> list[Path]:
        return sorted((self._folder / kind).glob(f"{self._prefix}-*.parquet"))

    def _adopt_settings(self) -> None:
        path, ours = self._folder / _SETTINGS, _flat(self._settings)
        if not path.exists():
            partial = self._folder / f".{_SETTINGS}"
            partial.write_bytes(msgspec.json.format(msgspec.json.encode(self._settings)) + b"\n")
            replace_durably(partial, path)
        try:
            theirs = _flat(msgspec.json.decode(path.read_bytes(), type=ScanSettings))
        except ValueError as error:
            raise LensportError(f"{path} is not a scan's settings: {first_line(error)}") from error
        for name in ours:
            if ours[name] != theirs[name]:
                change = f"its {name.replace('_', ' ')} changed from {brief(theirs[name])} to {brief(ours[name])}"
                raise LensportError(
                    f"can't continue the scan in {self._folder}: {change}. Undo that, or choose another --out"
                )


def _flat(settings: ScanSettings) -> dict[str, Any]:
    fields = msgspec.structs.asdict(settings)
    return msgspec.structs.asdict(fields.pop("search")) | fields
