"""The columns that a scan copies from a dataset into its results, such as an id or a label."""

import json
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import msgspec

from lensport.datasets.lines import CorpusError
from lensport.datasets.records import NAMES_SHOWN, Record
from lensport.errors import brief
from lensport.terminal import note

# A float64 holds every integer up to this size exactly.
_EXACT_IN_A_FLOAT = 2**53


class KeptColumn(msgspec.Struct, frozen=True):
    """A column that is copied into the results.

    Attributes:
        source: Its name in the dataset.
        name: Its name in the results.
        kind: Its Arrow type.
    """

    source: str
    name: str
    kind: str

    def value_in(self, record: Record) -> Any:
        """Get a record's value as the column's type takes it. In a column of strings, a list or an object is JSON."""
        value = record.kept[self.source]
        if value is None or self.kind != "string":
            return value
        nested = isinstance(value, list | dict | bool)
        text = json.dumps(value, ensure_ascii=False, default=str) if nested else str(value)
        return text.encode(errors="backslashreplace").decode()


class KeptCollector:
    """Finds an Arrow type for each column to keep, from the records that `Dataset.survey` gives to `add`.

    It sees every shard's records, so all the shards' results get the same types.
    """

    def __init__(self, path: Path, sources: Iterable[str]) -> None:
        self._path = path
        self._kinds: dict[str, set[str]] = {source: set() for source in sources}
        self._other_fields: dict[str, None] = {}

    def add(self, record: Record) -> None:
        for source, kinds in self._kinds.items():
            if (value := record.kept[source]) is not None:
                kinds.add(_kind_of(value))
        if len(self._other_fields) < NAMES_SHOWN:
            self._other_fields |= dict.fromkeys(record.unread)

    def columns(self, taken: Collection[str]) -> list[KeptColumn]:
        """Give the columns. One whose name is already `taken` in the results gets the prefix `kept_`."""
        columns = []
        names = {name.lower() for name in taken}
        for source, kinds in self._kinds.items():
            if not kinds:
                has = f"; its other fields are {brief(list(self._other_fields), 200)}" if self._other_fields else ""
                raise CorpusError(self._path, None, f"no record has a value for --keep {brief(source)}{has}")
            name = source
            while name.lower() in names:
                name = f"kept_{name}"
            if name != source:
                note(f"The results already have a column {brief(source)}, so the data's is named {brief(name)}")
            names.add(name.lower())
            columns.append(KeptColumn(source, name, _common_kind(kinds)))
        return columns


def _kind_of(value: object) -> str:
    """Name a value's Arrow type. `large` stands for an int64 that a float64 could not hold exactly."""
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int) and abs(value) < 2**63:
        return "int64" if abs(value) <= _EXACT_IN_A_FLOAT else "large"
    return "float64" if isinstance(value, float) else "string"


def _common_kind(kinds: set[str]) -> str:
    """Choose the type that holds values of all these kinds with no loss. A string holds anything."""
    for kind, holds in (("bool", {"bool"}), ("int64", {"int64", "large"}), ("float64", {"int64", "float64"})):
        if kinds <= holds:
            return kind
    return "string"
