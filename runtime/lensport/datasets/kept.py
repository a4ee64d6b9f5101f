"""The columns that a scan copies from a dataset into its results, such as an id or a label."""

import json
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import msgspec

from lensport.datasets.lines import CorpusError
from lensport.datasets.records import Dataset, Record
from lensport.errors import brief
from lensport.terminal import note

_NAMES_SHOWN = 12
# A float64 holds every integer up to this size exactly.
_EXACT_IN_A_FLOAT = 2**53


class KeptColumn(msgspec.Struct, frozen=True):
    """`source` is its name in the dataset, `name` its name in the results, and `kind` its Arrow type."""

    source: str
    name: str
    kind: str

    def value_in(self, record: Record) -> Any:
        value = record.kept[self.source]
        if value is None or self.kind != "string":
            return value
        nested = isinstance(value, list | dict | bool)
        text = json.dumps(value, ensure_ascii=False, default=str) if nested else str(value)
        return text.encode(errors="backslashreplace").decode()


def kept_columns(dataset: Dataset, taken: Collection[str]) -> list[KeptColumn]:
    """A column's type suits its values in every shard. One whose name is `taken` gets the prefix `kept_`."""
    kinds: dict[str, set[str]] = {source: set() for source in dataset.keep}
    others: dict[str, None] = {}
    for record in replace(dataset, shard=0, shards=1).records() if kinds else ():
        for source, value in record.kept.items():
            kinds[source] |= set() if value is None else {_kind_of(value)}
        if len(others) < _NAMES_SHOWN:
            others |= dict.fromkeys(record.unread)
    columns, names = [], {name.lower() for name in taken}
    for source, found in kinds.items():
        if not found:
            has = f"; its other fields are {brief(list(others), 200)}" if others else ""
            raise CorpusError(dataset.path, None, f"no record has a value for --keep {brief(source)}{has}")
        name = source
        while name.lower() in names:
            name = f"kept_{name}"
        if name != source:
            note(f"The results already have a column {brief(source)}, so the data's is named {brief(name)}")
        names.add(name.lower())
        columns.append(KeptColumn(source, name, _common_kind(found)))
    return columns


def _kind_of(value: object) -> str:
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int) and abs(value) < 2**63:
        return "int64" if abs(value) <= _EXACT_IN_A_FLOAT else "large"
    return "float64" if isinstance(value, float) else "string"


def _common_kind(kinds: set[str]) -> str:
    for kind, holds in (("bool", {"bool"}), ("int64", {"int64", "large"}), ("float64", {"int64", "float64"})):
        if kinds <= holds:
            return kind
    return "string"
