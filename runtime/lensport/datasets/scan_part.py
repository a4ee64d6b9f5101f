"""A part of a scan's results: some of one shard's records, in one Parquet file for each table.

Rows go to hidden files as they come, so that few are in memory. The `records` table moves into place last, and the part
counts only once it has.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lensport.datasets.reading import Findings
from lensport.outputs.arrow import arrow, table_of

RECORDS = "records"
ROW_GROUP = 4096
# An audit's rows hold vectors, so far fewer of them may wait to be written.
_ROW_GROUP_BYTES = 2**23


class Part:
    """Its files are named for the lowest and the highest record that it holds."""

    def __init__(self, folder: Path, prefix: str, tables: Mapping[str, Mapping[str, str]]) -> None:
        names = sorted(tables, key=lambda name: name == RECORDS)
        self._files = {name: _File(folder / f".{prefix}.{name}", tables[name]) for name in names}
        self._folder, self._prefix = folder, prefix
        self._records: list[int] = []
        self._whole = False

    def add(self, found: Findings) -> None:
        self._whole = False
        for name, rows in found.rows.items():
            self._files[name].add(rows)
        self._records.append(found.record)
        self._whole = True

    def close(self) -> None:
        """A part that was interrupted within a record is dropped, for the next scan to read again."""
        if self._whole:
            name = f"{self._prefix}-{min(self._records):010d}-{max(self._records):010d}.parquet"
            for table, file in self._files.items():
                file.move_to(self._folder / table / name)


def replace_durably(partial: Path, path: Path) -> None:
    with partial.open("ab") as file:
        os.fsync(file.fileno())
    partial.replace(path)


class _File:
    def __init__(self, path: Path, columns: Mapping[str, str]) -> None:
        self._path, self._columns = path, columns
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
        self._rows, self._bytes = [], 0
