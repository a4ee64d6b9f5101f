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

REPORT, RESULTS, CONCEPTS, WORDS, SCORES = "report.html", "audit.json", "concepts.toml", "words", "scores"
# A long record's row may hold thousands of words.
_ROWS_AT_ONCE = 128


class AuditFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.work = path, path / "work"
        self.readings = self.work / "readings"
        if path.is_file() or (not self.readings.is_dir() and any(each != self.work for each in path.glob("[!.]*"))):
            raise LensportError(f"{path} exists and is not an audit's folder; choose another --out")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Shards that finish together take turns."""
        with writing_to(self.path), filelock.FileLock(self.work / ".lock"):
            yield

    def scoring(self, fingerprint: str) -> Path:
        """The second pass's folder. One of other concepts or records is of no more use, and is removed."""
        path = self.work / f"scoring-{fingerprint[:16]}"
        for other in set(self.work.glob("scoring-" + "[0-9a-f]" * 16)) - {path}:
            shutil.rmtree(other)
        return path

    def write(self, name: str, content: bytes) -> None:
        partial = self.work / ".partial"
        partial.write_bytes(content)
        replace_durably(partial, self.path / name)

    def write_table(self, name: str, columns: Mapping[str, Any]) -> None:
        """As a folder with one Parquet file, which reads as a scan's tables do."""
        sink = arrow().BufferOutputStream()
        arrow().parquet.write_table(arrow().table(columns), sink, compression="zstd")
        (self.path / name).mkdir(exist_ok=True)
        self.write(f"{name}/{name}.parquet", sink.getvalue().to_pybytes())


def batches_in(scan: Path, columns: list[str]) -> Iterator[Any]:
    """Some columns of a pass's records, from all its shards, as Arrow's record batches."""
    for path in sorted((scan / RECORDS).glob("*.parquet")):
        with arrow().parquet.ParquetFile(path, pre_buffer=False) as file:
            yield from file.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False)
