"""Scan a dataset for concepts: read the records that a folder still lacks, and save the findings as they come."""

import bisect
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lensport.bundle import fingerprints
from lensport.client.batches import in_order
from lensport.client.lens import Lens, backend_of
from lensport.datasets.concepts import Findings, Search, read_record
from lensport.datasets.lines import CorpusError
from lensport.datasets.records import Record, read_records
from lensport.datasets.scan_folder import ScanFolder, ScanSettings, Summary
from lensport.datasets.scan_part import Part
from lensport.errors import writing_to
from lensport.progress import progress_bar
from lensport.terminal import note

# Gives each record's findings, in order.
Reader = Callable[[Iterator[Record]], Iterable[Findings]]
# Parts start small, so that little is lost early on, and grow, so that a long scan leaves few files.
_FIRST_PART_SECONDS, _PART_SECONDS = 0.5, 30


@dataclass(frozen=True, slots=True)
class Dataset:
    """Shard `shard` of `shards` is the records whose number leaves that remainder."""

    path: Path
    kind: str
    column: str | None
    shard: int
    shards: int

    def records(self) -> Iterator[Record]:
        return (
            each for each in read_records(self.path, self.kind, self.column) if each.number % self.shards == self.shard
        )

    def count(self) -> int:
        """A file with no usable record at all is refused, with its first fault."""
        count, fault, usable = 0, "it holds no records", False
        for record in read_records(self.path, self.kind, self.column):
            count += record.number % self.shards == self.shard
            usable = usable or record.fault is None
            fault = record.fault if record.fault and not record.number else fault
        if not usable:
            raise CorpusError(self.path, None, fault)
        return count


def read_here(lens: Lens, search: Search, records: Iterable[Record]) -> Iterator[Findings]:
    return in_order(partial(read_record, lens, search), records, backend_of(lens).concurrency)


def scan(dataset: Dataset, total: int, search: Search, digest: str | None, read: Reader, out: Path) -> Summary:
    settings = ScanSettings(
        bundle=digest,
        data=fingerprints.of_file(dataset.path),
        corpus_format=dataset.kind,
        column=dataset.column,
        shards=dataset.shards,
        search=search,
    )
    folder = ScanFolder(out, settings, dataset.shard)
    with writing_to(out), folder.opened():
        runs = folder.done()
        done = sum(len(run[:: dataset.shards]) for run in runs)
        if done:
            note(f"Resuming the scan in {out} after {done} of {total} records")
        starts = [run.start for run in runs]
        lacking = (
            r for r in dataset.records() if not runs or r.number not in runs[bisect.bisect(starts, r.number) - 1]
        )
        with progress_bar("Scanning", total, done) as show:
            _save(read(lacking), folder, dataset.shards, lambda count: show(done + count))
        return folder.summary()


def _save(findings: Iterable[Findings], folder: ScanFolder, stride: int, show: Callable[[int], None]) -> None:
    """Whatever ends the scan, what was read is saved. A part never spans a gap, where another part lies."""
    part: Part | None = None
    patience, deadline = _FIRST_PART_SECONDS, 0.0
    try:
        for count, found in enumerate(findings, 1):
            if part is None or part.last != found.record - stride or time.monotonic() >= deadline:
                if part is not None:
                    part.close()
                part, deadline = folder.new_part(found.record), time.monotonic() + patience
                patience = min(2 * patience, _PART_SECONDS)
            part.add(found)
            show(count)
    finally:
        if part is not None:
            part.close()
