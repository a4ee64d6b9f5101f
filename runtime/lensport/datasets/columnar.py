"""Read the rows of Parquet files, and of the Arrow files that `datasets` and pandas save."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lensport.datasets.lines import CorpusError
from lensport.datasets.tables import Columns, Row
from lensport.errors import first_line
from lensport.outputs.arrow import arrow
from lensport.transcripts.encoded import without_nulls
from lensport.transcripts.record import column_among, no_column

# Little is read at once, so that memory does not grow with a file's row groups.
_ROWS_AT_ONCE = 64
_BUFFER_BYTES = 2**20
# Arrow's file format starts with these bytes, and its stream format does not.
_ARROW_FILE_MARK = b"ARROW1"


def from_parquet(path: Path, columns: Columns) -> Iterator[Row]:
    """Read a Parquet file's rows, with only the columns that are wanted."""
    pyarrow = arrow()
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            names = file.schema_arrow.names
            wanted = _wanted(path, names, columns)
            yield from _rows(file.iter_batches(_ROWS_AT_ONCE, columns=wanted, use_threads=False), names, wanted)
    except (pyarrow.ArrowException, OSError) as error:
        raise CorpusError(path, None, f"not a readable Parquet file: {first_line(error)}") from error


def from_arrow(path: Path, columns: Columns) -> Iterator[Row]:
    """Read an Arrow file's rows. `save_to_disk` writes Arrow's stream format, and `to_feather` its file format."""
    pyarrow = arrow()
    try:
        with pyarrow.memory_map(str(path)) as source:
            if source.read_at(len(_ARROW_FILE_MARK), 0) == _ARROW_FILE_MARK:
                reader = pyarrow.ipc.open_file(source)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                reader = batches = pyarrow.ipc.open_stream(source)
            yield from _rows(batches, reader.schema.names, _wanted(path, reader.schema.names, columns))
    except (pyarrow.ArrowException, OSError) as error:
        raise CorpusError(path, None, f"not a readable Arrow file: {first_line(error)}") from error


def _wanted(path: Path, names: list[str], columns: Columns) -> list[str]:
    """Choose the columns to read from a file's `names`, and refuse a file that has none for the input."""
    if column_among(names, columns.input) is None:
        raise CorpusError(path, None, no_column(columns.input, names))
    return [name for name in names if column_among([name], (*columns.input, *columns.beside))]


def _rows(batches: Iterable[Any], names: list[str], wanted: list[str]) -> Iterator[Row]:
    """Turn Arrow's batches into rows, a few at a time, since a file may be one batch."""
    unread = tuple(name for name in names if name not in wanted)
    slices = (
        batch.select(wanted).slice(start, _ROWS_AT_ONCE)
        for batch in batches
        for start in range(0, len(batch), _ROWS_AT_ONCE)
    )
    records = (record for each in slices for record in each.to_pylist())
    for number, record in enumerate(records, 1):
        yield Row(f"row {number}", {name: without_nulls(value) for name, value in record.items()}, unread=unread)
