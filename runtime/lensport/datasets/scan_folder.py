"""A scan's folder: its settings, and its results as Parquet parts that a kill can neither lose nor double.

A part covers a run of one shard's records. Its hits are written first, and it counts once its records are there.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import msgspec

from lensport.datasets.concepts import HIT_COLUMNS, RECORD_COLUMNS, Findings, Search
from lensport.errors import LensportError, brief, first_line
from lensport.outputs.arrow import arrow, table_of

_SETTINGS, _HITS, _RECORDS = "scan.json", "hits", "records"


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
            for kind in (_HITS, _RECORDS):
                (folder / kind).mkdir(exist_ok=True)
            for kind, other in ((_HITS, _RECORDS), (_RECORDS, _HITS)):
                for path in self._parts(kind):
                    if not (folder / other / path.name).exists():
                        path.unlink()
            yield
        finally:
            lock.release()

    def done(self) -> list[range]:
        """The runs of records that need no reading, in order."""
        bounds = (path.stem.split("-")[-2:] for path in self._parts(_RECORDS))
        return [range(int(first), int(last) + 1) for first, last in bounds]

    def write(self, findings: Sequence[Findings]) -> None:
        name = f"{self._prefix}-{findings[0].record:010d}-{findings[-1].record:010d}.parquet"
        self._write(_HITS, name, table_of(HIT_COLUMNS, [row for each in findings for row in each.hits]))
        self._write(_RECORDS, name, table_of(RECORD_COLUMNS, [row for each in findings for row in each.summaries]))

    def summary(self) -> Summary:
        parquet, read, skipped, found = arrow().parquet, 0, Counter[str](), Counter[tuple[str, str]]()
        for path in self._parts(_RECORDS):
            rows = parquet.ParquetFile(path).read().to_pylist()
            read += len({row["record"] for row in rows if row["skipped"] is None})
            skipped.update(re.sub(r"^\w+ \d+: |, but found .*", "", row["skipped"]) for row in rows if row["skipped"])
            within = (row for row in rows if not row["skipped"] and row["best_rank"] <= self._settings.search.max_rank)
            found.update((row["concept"], row["mode"]) for row in within)
        return Summary(read, sum(parquet.read_metadata(path).num_rows for path in self._parts(_HITS)), skipped, found)

    def _parts(self, kind: str) -> list[Path]:
        return sorted((self._folder / kind).glob(f"{self._prefix}-*.parquet"))

    def _adopt_settings(self) -> None:
        path, ours = self._folder / _SETTINGS, _flat(self._settings)
        if not path.exists():
            _replace(
                path, self._folder / f".{_SETTINGS}", msgspec.json.format(msgspec.json.encode(self._settings)) + b"\n"
            )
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

    def _write(self, kind: str, name: str, table: Any) -> None:
        """Readers of Parquet folders pass over a name that starts with a dot."""
        buffer = arrow().BufferOutputStream()
        arrow().parquet.write_table(table, buffer, compression="zstd")
        _replace(self._folder / kind / name, self._folder / kind / f".{self._prefix}", buffer.getvalue())


def _flat(settings: ScanSettings) -> dict[str, Any]:
    fields = msgspec.structs.asdict(settings)
    return msgspec.structs.asdict(fields.pop("search")) | fields


def _replace(path: Path, partial: Path, data: Any) -> None:
    with partial.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
