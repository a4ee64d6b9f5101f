"""An audit's folder: the results at its top, and the two passes' scans under `work/`."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from lensport.datasets.scan_part import RECORDS, replace_durably
from lensport.errors import LensportError, writing_to
from lensport.outputs.arrow import arrow

REPORT = "report.html"
RESULTS = "audit.json"
CONCEPTS = "concepts.toml"
WORDS = "words"
SCORES = "scores"
# Few rows are read at once, since a long record's row may hold thousands of words.
_ROWS_AT_ONCE = 128
# A scoring folder's name has this many hexadecimal digits of its fingerprint.
_DIGITS = 16


class AuditFolder:
    """The paths of an audit's folder. It refuses a folder that holds anything else."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.work = path / "work"
        self.readings = self.work / "readings"
        if path.is_file() or (not self.readings.is_dir() and any(each != self.work for each in path.glob("[!.]*"))):
            raise LensportError(f"{path} exists and is not an audit's folder; choose another --out")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder while the results are written, so that shards that finish together take turns."""
        with writing_to(self.path), filelock.FileLock(self.work / ".lock"):
            yield

    def scoring(self, fingerprint: str) -> Path:
        """Give the folder of the second pass with this fingerprint.

        An earlier one, of other concepts or other records, is of no more use, and is removed.
        """
        path = self.work / f"scoring-{fingerprint[:_DIGITS]}"
        for other in set(self.work.glob("scoring-" + "[0-9a-f]" * _DIGITS)) - {path}:
            shutil.rmtree(other)
        return path

    def write(self, name: str, content: bytes) -> None:
        """Write one of the results, so that a reader never sees half of it."""
        partial = self.work / ".partial"
        partial.write_bytes(content)
        replace_durably(partial, self.path / name)

    def write_table(self, name: str, columns: Mapping[str, Any]) -> None:
        """Write a table as a folder with one Parquet file, so that it is read just as a scan's tables are."""
        sink = arrow().BufferOutputStream()
        arrow().parquet.write_table(arrow().table(columns), sink, compression="zstd")
        (self.path / name).mkdir(exist_ok=True)
        self.write(f"{name}/{name}.parquet", sink.getvalue().to_pybytes())


def batches_in(scan: Path, columns: list[str]) -> Iterator[Any]:
    """Read some columns of a pass's records, from all its shards, as Arrow's record batches."""
    for path in sorted((scan / RECORDS).glob("*.parquet")):
        with arrow().parquet.ParquetFile(path, pre_buffer=False) as file:
            yield from file.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False)
