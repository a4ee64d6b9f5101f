"""Read the rows of JSON Lines, of JSON in each of pandas' layouts, and of Inspect's logs."""

import itertools
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lensport.datasets.lines import LONGEST_TEXT, CorpusError, fault_in, read_lines, read_text, zipfile, zstd
from lensport.datasets.tables import Columns, Row
from lensport.errors import brief, first_line
from lensport.transcripts.messages import is_message
from lensport.transcripts.record import column_among, no_column


def from_json_lines(path: Path, columns: Columns) -> Iterator[Row]:
    """Read one JSON value from each line that is not blank."""
    for number, line in enumerate(read_lines(path, keep_faults=True), 1):
        if fault := fault_in(line):
            yield Row(f"line {number}", None, fault)
        elif line.strip():
            yield _parse(line, number)


def from_json(path: Path, columns: Columns) -> Iterator[Row]:
    """Read a list of strings or records, alone or inside an object, or a table as pandas saves it."""
    if _is_json_lines(path):
        yield from from_json_lines(path, columns)
        return
    whole = _parse(read_text(path), 1)
    if whole.fault:
        raise CorpusError(path, whole.place, whole.fault)
    items = _items_inside(whole.value, columns, path) if isinstance(whole.value, dict) else whole.value
    if not isinstance(items, list):
        raise CorpusError(path, "line 1", "expected a list of prompts, or an object with one such list")
    # A list of messages is one chat.
    if items and all(is_message(item) and not column_among(item, columns.input) for item in items):
        items = [items]
    for number, item in enumerate(items, 1):
        yield Row(f"item {number}", item)


def from_inspect_log(path: Path, columns: Columns) -> Iterator[Row]:
    """Read the samples of an `.eval` log, which is a zip archive with a JSON file for each.

    A sample that was run again is in the archive twice under one name, and only the later one is read.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            for name in dict.fromkeys(archive.namelist()):
                if not (name.startswith("samples/") and name.endswith(".json")):
                    continue
                if archive.getinfo(name).file_size > LONGEST_TEXT:
                    yield Row(brief(name), None, "the sample is over the limit of 32 MiB")
                else:
                    sample = _parse(archive.read(name), 1)
                    yield Row(brief(name), sample.value, sample.fault)
    except (zipfile.BadZipFile, zlib.error, zstd.ZstdError, EOFError, NotImplementedError) as error:
        raise CorpusError(path, None, f"not a readable log of Inspect's: {first_line(error)}") from error


def _items_inside(content: dict[str, Any], columns: Columns, path: Path) -> Any:
    """Find the records in a file that is one JSON object, by the layouts that common tools write."""
    if (name := column_among(content, columns.input)) is not None:
        return _records_of_columns(content, content[name])
    # Inspect's log, saved as JSON, has its samples under one key.
    if "eval" in content and "samples" in content:
        return content["samples"] or []
    # With `orient="split"`, pandas saves the columns' names apart from the rows.
    if isinstance(content.get("columns"), list) and isinstance(content.get("data"), list):
        names = [str(each) for each in content["columns"]]
        return [dict(zip(names, row, strict=False)) if isinstance(row, list) else row for row in content["data"]]
    # With `orient="index"`, pandas saves each record under its index.
    if all(isinstance(value, dict) and column_among(value, columns.input) for value in content.values()):
        return list(content.values())
    # If only some of the values have an input, the object is one record with its input nested in it.
    if any(isinstance(value, dict) and column_among(value, columns.input) for value in content.values()):
        return [content]
    lists = [value for value in content.values() if isinstance(value, list) and value]
    if len(content) > 1:
        # A list of strings beside other keys may just as well be a record's tags.
        lists = [each for each in lists if isinstance(each[0], dict)]
    if lists and is_message(lists[0][0]) and "input" in content:
        return [content]
    if len(lists) != 1:
        raise CorpusError(path, "line 1", no_column(columns.input, content))
    return lists[0]


def _records_of_columns(content: dict[str, Any], inputs: Any) -> Any:
    """Give the records of an object that has the input's column as a key, with the value `inputs`.

    It is a single record, a wrapper around a list of records, or a table that is stored column by column.
    """
    # By default, pandas saves each column as an object from the index to the value.
    if isinstance(inputs, dict):
        table = {name: cells for name, cells in content.items() if isinstance(cells, dict)}
        return [{name: cells.get(index) for name, cells in table.items()} for index in inputs]
    if not isinstance(inputs, list) or (inputs and is_message(inputs[0])):
        return [content]
    if any(isinstance(each, dict) for each in inputs):
        return inputs
    lists = {name: cells for name, cells in content.items() if isinstance(cells, list) and len(cells) == len(inputs)}
    return [dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)]


def _is_json_lines(path: Path) -> bool:
    """Say whether a `.json` file is really JSON Lines, as the `datasets` library saves it.

    If the first line is a whole object and more follows, it can be nothing else.
    """
    start = list(itertools.islice(filter(str.strip, read_lines(path, keep_faults=True)), 2))
    try:
        return len(start) == 2 and isinstance(json.loads(start[0]), dict)
    except (ValueError, RecursionError):
        return False


def _parse(text: str | bytes, first_line_number: int) -> Row:
    """Parse JSON into a row, whose fault names the line of any error."""
    try:
        return Row(f"line {first_line_number}", json.loads(text.rstrip()))
    except json.JSONDecodeError as error:
        fault = f"not JSON: {error.msg}; mend it, or name its --corpus-format"
        return Row(f"line {first_line_number + error.lineno - 1}", None, fault)
    except (ValueError, RecursionError) as error:
        return Row(f"line {first_line_number}", None, f"not JSON: {first_line(error)}")
