"""A part of a scan's results: a run of one shard's records, in a Parquet file of hits and one of records.

Rows go to hidden files as they come, so that few are in memory. The hits move into place first, and the part counts
once the records have followed.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lensport.datasets.concepts import HIT_COLUMNS, RECORD_COLUMNS, Findings
from lensport.outputs.arrow import arrow, table_of

HITS, RECORDS = "hits", "records"
ROW_GROUP = 4096


class Part:
    """`last` is the last record that it holds whole."""

    def __init__(self, folder: Path, prefix: str, first: int) -> None:
        self._hits = _File(folder / f".{prefix}.{HITS}", HIT_COLUMNS)
        self._records = _File(folder / f".{prefix}.{RECORDS}", RECORD_COLUMNS)
        self._folder, self._stem = folder, f"{prefix}-{first:010d}"
        self.last: int | None = None

    def add(self, found: Findings) -> None:
        self.last = None
        self._hits.add(found.hits)
        self._records.add(found.summaries)
        self.last = found.record

    def close(self) -> None:
        """A part that was interrupted within a record is dropped, for the next scan to read again."""
        last, self.last = self.last, None
        if last is not None:
            name = f"{self._stem}-{last:010d}.parquet"
            self._hits.move_to(self._folder / HITS / name)
            self._records.move_to(self._folder / RECORDS / name)


def replace_durably(partial: Path, path: Path) -> None:
    with partial.open("ab") as file:
        os.fsync(file.fileno())
    partial.replace(path)


class _File:
    def __init__(self, path: Path, columns: Mapping[str, str]) -> None:
        self._path, self._columns = path, columns
        self._rows: list[tuple[Any, ...]] = []
        # Given a path, the writer would take a folder with a colon in its name for a URL.
        self._file = arrow().OSFile(str(path), "wb")
        self._writer = arrow().parquet.ParquetWriter(self._file, table_of(columns, []).schema, compression="zstd")

    def add(self, rows: list[tuple[Any, ...]]) -> None:
        self._rows += rows
        if len(self._rows) >= ROW_GROUP:
            self._write_row_group()

    def move_to(self, path: Path) -> None:
        if self._rows:
            self._write_row_group()
        self._writer.close()
        self._file.close()
        replace_durably(self._path, path)

    def _write_row_group(self) -> None:
        self._writer.write_table(table_of(self._columns, self._rows))
        self._rows = []
