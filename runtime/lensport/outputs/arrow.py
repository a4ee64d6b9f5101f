"""Make Arrow tables from rows. pyarrow is an extra, so it is imported only when it is used."""

from collections.abc import Mapping, Sequence
from typing import Any

from lensport.errors import LensportError


def arrow() -> Any:
    """Import pyarrow with its Parquet module, or say how to install it."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ModuleNotFoundError as error:
        raise LensportError("this needs pyarrow: pip install 'lensport[scan]'") from error
    return pyarrow


def table_of(columns: Mapping[str, str], rows: Sequence[Sequence[Any]]) -> Any:
    """Make a `pyarrow.Table`. `columns` maps each column's name to its Arrow type, in the order of a row."""
    values = list(zip(*rows, strict=True)) or [()] * len(columns)
    return arrow().table(dict(zip(columns, values, strict=True)), arrow().schema(list(columns.items())))
