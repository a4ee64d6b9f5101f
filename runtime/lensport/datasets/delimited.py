"""Read the rows of CSV and TSV files, as spreadsheets, pandas and `datasets` write them."""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from lensport.datasets.lines import LONGEST_TEXT, TOO_LONG, CorpusError, fault_in, read_lines
from lensport.datasets.tables import Columns, Row
from lensport.errors import brief
from lensport.transcripts.record import column_among, no_column

# This leaves room for a spreadsheet's title and notes above the header.
_HEADER_SEARCH_LINES = 20


def from_csv(path: Path, columns: Columns, quoting: Literal[0, 3] = csv.QUOTE_MINIMAL) -> Iterator[Row]:
    """Read the rows under a table's header. A row whose quotes are wrong has a fault, and the next one is read.

    This uses the standard library's strict reader. pyarrow's reader silently drops a stray quote, and can't name a
    line.
    """
    csv.field_size_limit(LONGEST_TEXT)
    skipped, delimiter, header = _find_header(path, columns.input)
    index = header.index(column_among(header, columns.input) or "")
    lines = itertools.islice(read_lines(path, keep_faults=True), skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True)
    remedy = "; if quotes are plain text in this file, pass --corpus-format tsv" if delimiter == "\t" else ""
    while True:
        first_line = skipped + reader.line_num + 1
        place = f"line {first_line}"
        try:
            if (row := next(reader, None)) is None:
                return
            _require_whole(row, len(header), index, delimiter)
        except csv.Error as error:
            last_line = skipped + reader.line_num
            lost = f"; it runs to line {last_line}" if last_line != first_line else ""
            yield Row(place, None, f"{error}{lost}{remedy}")
            continue
        # Blank lines are passed over, and so is the header where it comes again in files that were joined end to end.
        if len(row) > index and row != header:
            cells = {name: cell for name, cell in zip(header, row, strict=False) if name}
            yield Row(place, cells, fault_in("".join(row)))


def _require_whole(row: list[str], columns: int, input_index: int, delimiter: str) -> None:
    """Raise a `csv.Error` for a row that shows the signs of a missing or a stray quote."""
    too_long = any(cell.strip() for cell in row[columns:])
    too_short = len(row) <= input_index and "".join(row).strip()
    if too_long or too_short:
        raise csv.Error(f"{len(row)} fields under a header of {columns}; check the quotes")
    # Many TSV files have no quoting. There, a text that starts with a quote would swallow the rows after it.
    if delimiter == "\t" and any("\n" in cell and ("\t" in cell or columns == 1) for cell in row):
        raise csv.Error("a quote that opens here would join several rows")


def from_unquoted_tsv(path: Path, columns: Columns) -> Iterator[Row]:
    """Read a table in which a quote is an ordinary character."""
    return from_csv(path, columns, csv.QUOTE_NONE)


def _find_header(path: Path, columns: tuple[str, ...]) -> tuple[int, str, list[str]]:
    """Find the header's line number, its delimiter and its names.

    The header is the first line that has the input's column, since a spreadsheet may put a title above it.
    """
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
    first = head[0] if head else ""
    raise CorpusError(path, "line 1", fault_in(first) or no_column(columns, next(csv.reader([first]))))
