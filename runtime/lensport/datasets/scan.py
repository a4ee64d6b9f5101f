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
_REASONS_SHOWN = 3


def scan(dataset: Dataset, total: int, task: Task, digest: str | None, read: Reader, out: Path) -> ScanFolder:
    """Read the shard's records that `out` lacks, and give the folder once it holds them all.

    It fails if every record was skipped, since the cause is then hardly the records' own.

    Args:
        dataset: The file, and the shard of it to read.
        total: The number of records in the shard.
        task: What to find out about each record.
        digest: The digest of the bundle that reads them.
        read: Runs the task on some records, in this process or on Ray.
        out: The folder of the results.
    """
    settings = ScanSettings(
        bundle=digest,
        data=fingerprints.of_file(dataset.path),
        corpus_format=dataset.corpus_format,
        column=dataset.column,
        shards=dataset.shards,
        search=task,
    )
    folder = ScanFolder(out, settings, dataset.shard)
    with writing_to(out), folder.opened():
        if not folder.tally().read:
            # If every record so far was skipped, the scan starts again. That loses nothing, and the cause may have been
            # mended since, as by a server with a longer context.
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
        reasons = "; ".join(f"{count} because {reason}" for reason, count in tally.skipped.most_common(_REASONS_SHOWN))
        raise LensportError(f"all {total} records of {dataset.path} were skipped: {reasons}")
    return folder


def _with_warnings(findings: Iterable[Findings]) -> Iterator[Findings]:
    """Pass findings on, and warn the first time that the chat template ignores each field."""
    named: set[str] = set()
    for found in findings:
        for name in found.ignored:
            if name not in named and len(named) < _WARNINGS_SHOWN:
                named.add(name)
                note(f"Warning: the model's chat template does not read {brief(name)}, first in record {found.record}")
        yield found
