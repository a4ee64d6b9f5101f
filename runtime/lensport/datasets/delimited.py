"""The rows of CSV and TSV files, as spreadsheets, pandas and `datasets` write them."""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from lensport.datasets.lines import LONGEST_TEXT, TOO_LONG, CorpusError, fault_in, read_lines
from lensport.datasets.tables import Columns, Row
from lensport.errors import brief
from lensport.transcripts.record import column_among, no_column

_HEADER_SEARCH_LINES = 20


def from_csv(path: Path, columns: Columns, quoting: Literal[0, 3] = csv.QUOTE_MINIMAL) -> Iterator[Row]:
    """With the standard library's strict reader: pyarrow's drops a stray quote unsaid, and can't name a line."""
    csv.field_size_limit(LONGEST_TEXT)
    skipped, delimiter, header = _find_header(path, columns.input)
    index = header.index(column_among(header, columns.input) or "")
    lines = itertools.islice(read_lines(path, keep_faults=True), skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True)
    remedy = "; if quotes are plain text in this file, pass --corpus-format tsv" if delimiter == "\t" else ""
    while True:
        place = f"line {skipped + reader.line_num + 1}"
        try:
            if (row := next(reader, None)) is None:
                return
            if any(cell.strip() for cell in row[len(header) :]) or (len(row) <= index and "".join(row).strip()):
                raise csv.Error(f"{len(row)} fields under a header of {len(header)}; check the quotes")
            if delimiter == "\t" and any("\n" in cell and ("\t" in cell or len(header) == 1) for cell in row):
                raise csv.Error("a quote that opens here would join several rows")
        except csv.Error as error:
            lost = f"; it runs to line {skipped + reader.line_num}" * (place != f"line {skipped + reader.line_num}")
            yield Row(place, None, f"{error}{lost}{remedy}")
            continue
        if len(row) > index and row != header:
            yield Row(
                place, {name: cell for name, cell in zip(header, row, strict=False) if name}, fault_in("".join(row))
            )


def from_unquoted_tsv(path: Path, columns: Columns) -> Iterator[Row]:
    return from_csv(path, columns, csv.QUOTE_NONE)


def _find_header(path: Path, columns: tuple[str, ...]) -> tuple[int, str, list[str]]:
    """The header's line number, delimiter and names. Spreadsheets may put a title above it."""
    head = list(itertools.islice(read_lines(path, keep_faults=True), _HEADER_SEARCH_LINES))
    for number, line in enumerate(head, 1):
        if len(line) > LONGEST_TEXT:
            raise CorpusError(path, f"line {number}", TOO_LONG)
        for delimiter in "\t,;|" if ".tsv" in path.name.lower() else ",;\t|":
            names = next(csv.reader([line], delimiter=delimiter), [])
            if (name := column_among(names, columns)) is not None:
                if names.count(name) > 1:
                    raise CorpusError(path, f"line {number}", f"two columns are named {brief(name)}")
                return number, delimiter, names
    raise CorpusError(path, "line 1", fault_in("".join(head[:1])) or no_column(columns, next(csv.reader(head[:1]), [])))
