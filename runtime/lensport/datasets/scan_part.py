"""A part of a scan's results: some of one shard's records, in one Parquet file for each table.

Rows go to hidden files as they come, so that few are in memory. When the part is closed, the files move into place. The
`records` table moves last, and a part counts only if it has all its files. So a scan that is killed at any moment
leaves each record either saved whole or not at all.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lensport.datasets.reading import Findings
from lensport.outputs.arrow import arrow, table_of

RECORDS = "records"
# Rows are written, and read back, this many at a time.
ROW_GROUP = 4096
# An audit's rows hold vectors, so far fewer of them may wait to be written.
_ROW_GROUP_BYTES = 2**23


class Part:
    """A part that is being written. Its files will be named for the lowest and the highest record that it holds."""

    def __init__(self, folder: Path, prefix: str, tables: Mapping[str, Mapping[str, str]]) -> None:
        # The files are moved in this order, with `records` last.
        names = sorted(tables, key=lambda name: name == RECORDS)
        self._files = {name: _File(folder / f".{prefix}.{name}", tables[name]) for name in names}
        self._folder = folder
        self._prefix = prefix
        self._records: list[int] = []
        self._whole = False

    def add(self, found: Findings) -> None:
        """Add one record's rows to every table."""
        self._whole = False
        for name, rows in found.rows.items():
            self._files[name].add(rows)
        self._records.append(found.record)
        self._whole = True

    def close(self) -> None:
        """Move the files into place. If an `add` was interrupted, the part is dropped, and a later scan redoes it."""
        if self._whole:
            name = f"{self._prefix}-{min(self._records):010d}-{max(self._records):010d}.parquet"
            for table, file in self._files.items():
                file.move_to(self._folder / table / name)


def replace_durably(partial: Path, path: Path) -> None:
    """Rename a finished file once its bytes are on the disk, so that a power cut can't leave it half written."""
    with partial.open("ab") as file:
        os.fsync(file.fileno())
    partial.replace(path)


class _File:
    """One table's Parquet file, with the rows that wait to fill its next row group."""

    def __init__(self, path: Path, columns: Mapping[str, str]) -> None:
        self._path = path
        self._columns = columns
        self._rows: list[tuple[Any, ...]] = []
        self._bytes = 0
        # Given a path, the writer would take a folder with a colon in its name for a URL.
        self._file = arrow().OSFile(str(path), "wb")
        self._writer = arrow().parquet.ParquetWriter(self._file, table_of(columns, []).schema, compression="zstd")

    def add(self, rows: list[tuple[Any, ...]]) -> None:
        self._rows += rows
        self._bytes += sum(len(cell) for row in rows for cell in row if isinstance(cell, str | bytes))
        if len(self._rows) >= ROW_GROUP or self._bytes >= _ROW_GROUP_BYTES:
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
        self._bytes = 0
