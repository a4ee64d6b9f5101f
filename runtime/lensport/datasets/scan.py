"""Scan a dataset: read the records that a folder still lacks, and save the findings as they come."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from lensport.bundle import fingerprints
from lensport.datasets.reading import Findings, Task
from lensport.datasets.records import Dataset, Record
from lensport.datasets.saver import Saver
from lensport.datasets.scan_folder import ScanFolder, ScanSettings
from lensport.errors import LensportError, brief, writing_to
from lensport.progress import progress_bar
from lensport.terminal import note

Reader = Callable[[Iterator[Record]], Iterable[Findings]]
_WARNINGS_SHOWN = 12


def scan(dataset: Dataset, total: int, task: Task, digest: str | None, read: Reader, out: Path) -> ScanFolder:
    """Gives the folder once it holds all `total` records of the shard, and fails if every one of them was skipped."""
    settings = ScanSettings(
        bundle=digest,
        data=fingerprints.of_file(dataset.path),
        corpus_format=dataset.kind,
        column=dataset.column,
        shards=dataset.shards,
        search=task,
    )
    folder = ScanFolder(out, settings, dataset.shard)
    with writing_to(out), folder.opened():
        if not folder.tally().read:
            # Nothing is lost, and the cause may have been mended, as by a server with a longer context.
            folder.discard()
        done = folder.done()
        if done:
            note(f"Resuming the scan in {out} after {len(done)} of {total} records")
        lacking = (record for record in dataset.records() if record.number not in done)
        with progress_bar("Scanning", total, len(done)) as show, Saver(folder) as saver:
            for count, found in enumerate(_with_warnings(read(lacking)), len(done) + 1):
                saver.add(found)
                show(count)
        tally = folder.tally()
    if total and not tally.read:
        reasons = "; ".join(f"{count} because {reason}" for reason, count in tally.skipped.most_common(3))
        raise LensportError(f"all {total} records of {dataset.path} were skipped: {reasons}")
    return folder


def _with_warnings(findings: Iterable[Findings]) -> Iterator[Findings]:
    """Name each field that the model's template passes over, the first time that it does."""
    named: set[str] = set()
    for found in findings:
        for name in found.ignored:
            if name not in named and len(named) < _WARNINGS_SHOWN:
                named.add(name)
                note(f"Warning: the model's chat template does not read {brief(name)}, first in record {found.record}")
        yield found
