"""One column of JSON Lines, JSON, CSV or Parquet, as prompts."""

import csv
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lensport.datasets.lines import CorpusError, read_lines
from lensport.errors import brief, first_line

_HEADER_SEARCH_LINES = 20


def from_json_lines(path: Path, column: str) -> Iterator[str]:
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            yield _text_of(_parse(path, line, number), column, path, f"line {number}")


def from_json(path: Path, column: str) -> Iterator[str]:
    """A list of strings or records, alone or inside an object."""
    text = "".join(read_lines(path))
    if _is_json_lines(text):
        yield from from_json_lines(path, column)
        return
    items = _parse(path, text, 1)
    if isinstance(items, dict):
        lists = [value for value in items.values() if isinstance(value, list)]
        items = items.get(column, lists[0] if len(lists) == 1 else None)
        items = [items] if isinstance(items, str) else items
    if not isinstance(items, list):
        raise CorpusError(path, "line 1", "expected a list of prompts, or an object with one such list")
    for number, item in enumerate(items, 1):
        yield _text_of(item, column, path, f"item {number}")


def from_csv(path: Path, column: str) -> Iterator[str]:
    csv.field_size_limit(2**31 - 1)
    skipped, delimiter, header = _find_header(path, column)
    index = header.index(_matching(header, column) or column)
    reader = csv.reader(itertools.islice(read_lines(path), skipped, None), delimiter=delimiter, strict=True)
    try:
        for row in reader:
            if any(cell.strip() for cell in row[len(header) :]) or (len(row) <= index and "".join(row).strip()):
                raise csv.Error(f"{len(row)} fields under a header of {len(header)}; check the quotes")
            if len(row) > index and row != header:
                yield row[index]
    except csv.Error as error:
        raise CorpusError(path, f"line {skipped + reader.line_num}", str(error)) from error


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


def _is_json_lines(text: str) -> bool:
    first, _, rest = text.strip().partition("\n")
    try:
        return isinstance(json.loads(first), dict) and bool(rest)
    except (ValueError, RecursionError):
        return False


def _parse(path: Path, text: str, first_line_number: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        raise CorpusError(path, f"line {first_line_number + error.lineno - 1}", f"not JSON: {error.msg}") from error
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
        for delimiter in "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|":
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
