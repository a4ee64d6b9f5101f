"""The rows of JSON Lines, JSON, CSV or Parquet. A reader is given the columns that it may take, best first."""

import csv
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lensport.datasets.lines import LONGEST_TEXT, TOO_LONG, CorpusError, fault_in, read_lines
from lensport.errors import brief, first_line
from lensport.outputs.arrow import arrow

# What a record may hold beside its chat.
CHAT_FIELDS = ("tools", "chat_template_kwargs")
_HEADER_SEARCH_LINES = 20


@dataclass(frozen=True, slots=True)
class Row:
    """`value` is a text, a record, or whatever else the file holds there. With a `fault`, it could not be read."""

    place: str
    value: Any
    fault: str | None = None


def from_json_lines(path: Path, columns: Sequence[str]) -> Iterator[Row]:
    for number, line in enumerate(read_lines(path, keep_faults=True), 1):
        if fault := fault_in(line):
            yield Row(f"line {number}", None, fault)
        elif line.strip():
            yield _parse(line, number)


def from_json(path: Path, columns: Sequence[str]) -> Iterator[Row]:
    """A list of strings or records, alone or inside an object, or a table as pandas saves it."""
    if _is_json_lines(path):
        yield from from_json_lines(path, columns)
        return
    lines, size = [], 0
    for line in read_lines(path):
        lines.append(line)
        if (size := size + len(line)) > LONGEST_TEXT:
            raise CorpusError(path, None, TOO_LONG)
    whole = _parse("".join(lines), 1)
    if whole.fault:
        raise CorpusError(path, whole.place, whole.fault)
    items = _items_inside(whole.value, columns, path) if isinstance(whole.value, dict) else whole.value
    if not isinstance(items, list):
        raise CorpusError(path, "line 1", "expected a list of prompts, or an object with one such list")
    for number, item in enumerate(items, 1):
        yield Row(f"item {number}", item)


def _items_inside(content: dict[str, Any], columns: Sequence[str], path: Path) -> Any:
    if (name := column_among(content, columns)) is not None:
        found = content[name]
        if isinstance(found, list) and found and isinstance(found[0], dict) and "role" in found[0]:
            return [content]
        return list(found.values()) if isinstance(found, dict) else [found] if isinstance(found, str) else found
    if all(isinstance(value, dict) and column_among(value, columns) for value in content.values()):
        return list(content.values())
    # A list of strings beside other keys may as well be a record's tags.
    lists = [v for v in content.values() if isinstance(v, list) and v and (len(content) == 1 or isinstance(v[0], dict))]
    if len(lists) != 1:
        raise CorpusError(path, "line 1", no_column(columns, content))
    return lists[0]


def from_csv(path: Path, columns: Sequence[str], quoting: Literal[0, 3] = csv.QUOTE_MINIMAL) -> Iterator[Row]:
    """With the standard library's strict reader: pyarrow's drops a stray quote unsaid, and can't name a line."""
    csv.field_size_limit(LONGEST_TEXT)
    skipped, delimiter, header = _find_header(path, columns)
    index = header.index(column_among(header, columns) or "")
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
            yield Row(place, row[index], fault_in("".join(row)))


def from_unquoted_tsv(path: Path, columns: Sequence[str]) -> Iterator[Row]:
    return from_csv(path, columns, csv.QUOTE_NONE)


def from_parquet(path: Path, columns: Sequence[str]) -> Iterator[Row]:
    pyarrow = arrow()
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            names = file.schema_arrow.names
            name = column_among(names, columns)
            if name is None:
                raise CorpusError(path, None, no_column(columns, names))
            wanted = [name, *(other for other in CHAT_FIELDS if other in names and other != name)]
            rows = (row for batch in file.iter_batches(256, columns=wanted) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield Row(f"row {number}", row)
    except pyarrow.ArrowException as error:
        raise CorpusError(path, None, f"not a readable Parquet file: {first_line(error)}") from error


def _is_json_lines(path: Path) -> bool:
    """A whole object with more after it can be nothing else. The `datasets` library saves a .json that way."""
    start = list(itertools.islice(filter(str.strip, read_lines(path, keep_faults=True)), 2))
    try:
        return len(start) == 2 and isinstance(json.loads(start[0]), dict)
    except (ValueError, RecursionError):
        return False


def _parse(text: str, first_line_number: int) -> Row:
    try:
        return Row(f"line {first_line_number}", json.loads(text.rstrip()))
    except json.JSONDecodeError as error:
        fault = f"not JSON: {error.msg}; mend it, or name its --corpus-format"
        return Row(f"line {first_line_number + error.lineno - 1}", None, fault)
    except (ValueError, RecursionError) as error:
        return Row(f"line {first_line_number}", None, f"not JSON: {first_line(error)}")


def _find_header(path: Path, columns: Sequence[str]) -> tuple[int, str, list[str]]:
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


def column_among(names: Iterable[str], columns: Sequence[str]) -> str | None:
    """The name that stands for the first of `columns` that is there. Case and outer spaces don't count."""
    for column in columns:
        if alike := [name for name in names if name.strip().casefold() == column.strip().casefold()]:
            return column if column in alike else alike[0]
    return None


def no_column(columns: Sequence[str], names: Iterable[str]) -> str:
    return f"no column {' or '.join(map(brief, columns))} among {brief(list(names), 200)}; choose one with --column"
