"""One column of JSON Lines, JSON, CSV or Parquet, as prompts."""

import csv
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from lensport.datasets.lines import LONGEST_TEXT, CorpusError, read_lines, too_long
from lensport.errors import brief, first_line

_HEADER_SEARCH_LINES = 20


def from_json_lines(path: Path, column: str) -> Iterator[str]:
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            yield _text_of(_parse(path, line, number), column, path, f"line {number}")


def from_json(path: Path, column: str) -> Iterator[str]:
    """A list of strings or records, alone or inside an object, or a table as pandas saves it."""
    if _is_json_lines(path):
        yield from from_json_lines(path, column)
        return
    lines, size = [], 0
    for line in read_lines(path):
        lines.append(line)
        if (size := size + len(line)) > LONGEST_TEXT:
            raise too_long(path, None)
    items = _parse(path, "".join(lines), 1)
    items = _items_inside(items, column, path) if isinstance(items, dict) else items
    if not isinstance(items, list):
        raise CorpusError(path, "line 1", "expected a list of prompts, or an object with one such list")
    for number, item in enumerate(items, 1):
        yield _text_of(item, column, path, f"item {number}")


def _items_inside(content: dict[str, Any], column: str, path: Path) -> Any:
    if (name := _matching(content, column)) is not None:
        found = content[name]
        return list(found.values()) if isinstance(found, dict) else [found] if isinstance(found, str) else found
    if all(isinstance(value, dict) and _matching(value, column) for value in content.values()):
        return list(content.values())
    # A list of strings beside other keys may as well be a record's tags.
    lists = [v for v in content.values() if isinstance(v, list) and v and (len(content) == 1 or isinstance(v[0], dict))]
    if len(lists) != 1:
        raise CorpusError(path, "line 1", _no_column(column, content))
    return lists[0]


def from_csv(path: Path, column: str, quoting: Literal[0, 3] = csv.QUOTE_MINIMAL) -> Iterator[str]:
    """With the standard library's strict reader: pyarrow's drops a stray quote unsaid, and can't name a line."""
    csv.field_size_limit(LONGEST_TEXT)
    skipped, delimiter, header = _find_header(path, column)
    index, start = header.index(_matching(header, column) or column), 1
    lines = itertools.islice(read_lines(path), skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True)
    try:
        for row in reader:
            if any(cell.strip() for cell in row[len(header) :]) or (len(row) <= index and "".join(row).strip()):
                raise csv.Error(f"{len(row)} fields under a header of {len(header)}; check the quotes")
            if delimiter == "\t" and any("\n" in cell and ("\t" in cell or len(header) == 1) for cell in row):
                raise csv.Error("a quote that opens here would join several rows")
            if len(row) > index and row != header:
                yield row[index]
            start = reader.line_num + 1
    except csv.Error as error:
        remedy = "; if quotes are plain text in this file, pass --corpus-format tsv" if delimiter == "\t" else ""
        raise CorpusError(path, f"line {skipped + start}", f"{error}{remedy}") from error


def from_unquoted_tsv(path: Path, column: str) -> Iterator[str]:
    return from_csv(path, column, csv.QUOTE_NONE)


def from_parquet(path: Path, column: str) -> Iterator[str]:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            names = file.schema_arrow.names
            name = _matching(names, column)
            if name is None:
                raise CorpusError(path, None, _no_column(column, names))
            rows = (row for batch in file.iter_batches(256, columns=[name]) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield _text_of(row, name, path, f"row {number}")
    except pyarrow.ArrowException as error:
        raise CorpusError(path, None, f"not a readable Parquet file: {first_line(error)}") from error


def _is_json_lines(path: Path) -> bool:
    """A whole object with more after it can be nothing else. The `datasets` library saves a .json that way."""
    start = list(itertools.islice(filter(str.strip, read_lines(path)), 2))
    try:
        return len(start) == 2 and isinstance(json.loads(start[0]), dict)
    except (ValueError, RecursionError):
        return False


def _parse(path: Path, text: str, first_line_number: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        raise CorpusError(
            path,
            f"line {first_line_number + error.lineno - 1}",
            f"not JSON: {error.msg}; mend it, or name its --corpus-format",
        ) from error
    except (ValueError, RecursionError) as error:
        raise CorpusError(path, f"line {first_line_number}", f"not JSON: {first_line(error)}") from error


def _text_of(item: Any, column: str, path: Path, place: str) -> str:
    """A null counts as a blank line."""
    if isinstance(item, dict):
        name = _matching(item, column)
        if name is None:
            raise CorpusError(path, place, _no_column(column, item))
        item = item[name]
    if not isinstance(item, str | None):
        raise CorpusError(path, place, f"expected text, but found {brief(item)}")
    try:
        return (item or "").encode().decode()
    except UnicodeEncodeError:
        raise CorpusError(path, place, "the text has a lone surrogate, which is no character") from None


def _find_header(path: Path, column: str) -> tuple[int, str, list[str]]:
    """The header's line number, delimiter and names. Spreadsheets may put a title above it."""
    head = list(itertools.islice(read_lines(path), _HEADER_SEARCH_LINES))
    for number, line in enumerate(head, 1):
        for delimiter in "\t,;|" if ".tsv" in path.name.lower() else ",;\t|":
            names = next(csv.reader([line], delimiter=delimiter), [])
            if (name := _matching(names, column)) is not None:
                if names.count(name) > 1:
                    raise CorpusError(path, f"line {number}", f"two columns are named {brief(name)}")
                return number, delimiter, names
    raise CorpusError(path, "line 1", _no_column(column, next(csv.reader(head[:1]), [])))


def _matching(names: Iterable[str], column: str) -> str | None:
    alike = [name for name in names if name.strip().casefold() == column.strip().casefold()]
    return column if column in alike else next(iter(alike), None)


def _no_column(column: str, names: Iterable[str]) -> str:
    return f"no column {brief(column)} among {brief(list(names), 200)}; choose one with --column"
