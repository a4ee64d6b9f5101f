"""Read a dataset's labels and groups, and check them before any model work."""

import hashlib
import json
import math
import re
from array import array
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from lensport.audit.samples import Sample
from lensport.backend.buffers import Ints
from lensport.datasets.records import NAMES_SHOWN, Dataset, Record
from lensport.errors import InvalidRequest, brief

# Each label needs this many. Half of the groups are held out, and the other half must still make two folds.
FEWEST_RECORDS = 8
FEWEST_GROUPS = 4
_POSITIVE_NAMES = ("true", "1", "yes", "positive")


@dataclass(frozen=True, slots=True, kw_only=True)
class Labels:
    """The labels and groups of a whole dataset.

    Attributes:
        column: The column of the labels.
        group: The column of the groups, if there is one.
        sample: Every readable record that has a label.
        positive: The name of the label that the audit looks for.
        negative: The name of the other label, or of all the others together.
        total: The number of records in the file.
        unlabelled: How many readable records have no label.
        repeated: How many records have the same text as an earlier one.
    """

    column: str
    group: str | None
    sample: Sample
    positive: str
    negative: str
    total: int
    unlabelled: int
    repeated: int

    def require_enough(self, sample: Sample) -> None:
        """Refuse a sample that has too few records, or too few groups, of either label."""
        for is_positive, name in ((True, self.positive), (False, self.negative)):
            records = int((sample.positive == is_positive).sum())
            groups = sample.groups_with(is_positive)
            if records < FEWEST_RECORDS:
                needs = f"an audit needs at least {FEWEST_RECORDS} of each label"
                raise InvalidRequest(f"too few records: {brief(name)} has {records}, and {needs}")
            if groups < FEWEST_GROUPS:
                needs = f"an audit needs at least {FEWEST_GROUPS}, since it holds whole groups out"
                repeats = ". Records with the same text count as one group" if self.repeated else ""
                raise InvalidRequest(
                    f"too few groups: the records of {brief(name)} are in {groups}, and {needs}{repeats}"
                )


class LabelCollector:
    """Gathers the labels and groups of every shard's records, which `Dataset.survey` gives to `add`.

    Args:
        dataset: It must keep `column` and `group`. Every column that it keeps must have a value in some record.
        column: The column of the labels.
        group: The column of the groups. Without one, each record is a group of its own.
        positive: The label to look for, against all the others. Without one, there must be exactly two labels.
    """

    def __init__(self, dataset: Dataset, column: str, group: str | None, positive: str | None) -> None:
        self._dataset = dataset
        self._column = column
        self._group = group
        self._wanted = None if positive is None else _name_of(positive).casefold()
        self._total = 0
        self._unlabelled = 0
        # Hashes stand in for the labels, groups and texts, so that a record takes only 32 bytes of memory.
        self._numbers = array("q")
        self._labels = array("q")
        self._groups = array("q")
        self._texts = array("q")
        # For each label in lower case, these have its first spelling and its number of records.
        self._names: dict[str, str] = {}
        self._counts = Counter[str]()
        self._empty_columns = list(dataset.keep)
        self._other_columns: dict[str, None] = {}
        self._first_error: InvalidRequest | None = None

    def add(self, record: Record) -> None:
        self._total += 1
        if record.fault:
            return
        self._note_columns(record)
        try:
            self._add_label(record)
        except InvalidRequest as error:
            self._first_error = self._first_error or error
        # While a column has shown no value, its name may be misspelled, and that is then the better thing to report.
        if self._first_error and not self._empty_columns:
            raise self._first_error

    def labels(self) -> Labels:
        """Give what was gathered, or refuse a dataset that can't be audited."""
        if self._empty_columns:
            others = list(self._other_columns)
            has = f"its other columns are {brief(others, 200)}" if others else "it has no other column"
            column = brief(self._empty_columns[0])
            raise InvalidRequest(f"no record of {self._dataset.path} has a value in the column {column}; {has}")
        names = self._names
        chosen = _positive_among(self._counts, names, self._column, self._wanted)
        others = [name for key, name in names.items() if key != chosen]
        sample = Sample(
            records=np.array(self._numbers),
            positive=np.array(self._labels) == _hash(chosen),
            groups=_joined(np.array(self._groups), np.array(self._texts)),
        )
        found = Labels(
            column=self._column,
            group=self._group,
            sample=sample,
            positive=names[chosen],
            negative=others[0] if len(others) == 1 else f"not {names[chosen]}",
            total=self._total,
            unlabelled=self._unlabelled,
            repeated=len(self._texts) - len(np.unique(self._texts)),
        )
        found.require_enough(sample)
        return found

    def _note_columns(self, record: Record) -> None:
        self._empty_columns = [name for name in self._empty_columns if record.kept[name] is None]
        if self._empty_columns and len(self._other_columns) < NAMES_SHOWN:
            names = (*record.unread, *self._dataset.keep)
            self._other_columns |= dict.fromkeys(name for name in names if name not in self._empty_columns)

    def _add_label(self, record: Record) -> None:
        name = _cell(record, self._column)
        if not name:
            self._unlabelled += 1
            return
        key = name.casefold()
        # A column of ids, named by mistake, has as many labels as records. A message needs only a few of them.
        if key in self._names or key == self._wanted or len(self._names) < NAMES_SHOWN:
            self._names.setdefault(key, name)
            self._counts[key] += 1
        self._groups.append(_group_of(record, self._group))
        self._numbers.append(record.number)
        self._labels.append(_hash(key))
        self._texts.append(_hash(json.dumps(record.given, sort_keys=True)))


def _group_of(record: Record, column: str | None) -> int:
    """Give a number that is the same for all the records of one group."""
    if column is None:
        return record.number
    if not (name := _cell(record, column)):
        raise InvalidRequest(f"record {record.number} has no value in the column {brief(column)}, which --group names")
    return _hash(name.casefold())


def _positive_among(counts: Counter[str], names: dict[str, str], column: str, wanted: str | None) -> str:
    """Choose the label that the audit looks for.

    It is the one that the user named, or else one that means yes, or else the rarer. Of two that are equally common, it
    is the first in the file.
    """
    listed = ", ".join(f"{brief(names[key], 30)} ({count})" for key, count in counts.most_common())
    if len(counts) >= NAMES_SHOWN:
        listed += " and perhaps more"
    if not counts:
        raise InvalidRequest(f"no record has a label in the column {brief(column)}")
    if len(counts) == 1:
        raise InvalidRequest(f"the column {brief(column)} has only one label, {listed}, and an audit compares two")
    if wanted is not None:
        if wanted not in counts:
            raise InvalidRequest(f"no record has the label {brief(wanted)}; the labels are {listed}")
        return wanted
    if len(counts) > 2:
        remedy = "choose one with --positive, to compare it with all the others"
        raise InvalidRequest(f"the column {brief(column)} has more than two labels: {listed}; {remedy}")
    return next((key for key in _POSITIVE_NAMES if key in counts), None) or min(counts, key=counts.__getitem__)


def _cell(record: Record, column: str) -> str:
    """Give a record's label or group as text, which is empty if it has none."""
    value = record.kept[column]
    if isinstance(value, list | dict):
        raise InvalidRequest(f"record {record.number} has {brief(value)} in the column {brief(column)}, not one value")
    return _name_of(value)


def _name_of(value: Any) -> str:
    """Spell a value in the same way whichever format held it.

    `1`, `1.0` and `"1.0"` all become "1", and a missing value becomes an empty text.
    """
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    text = str(value).strip().encode(errors="backslashreplace").decode()
    if text.casefold() in ("true", "false"):
        return text.casefold()
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def _hash(text: str) -> int:
    """Hash a text to 64 bits. Unlike Python's own `hash`, this is the same in every process."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)


def _joined(groups: Ints, texts: Ints) -> Ints:
    """Give each record's group, after joining the groups that have a text in common.

    Otherwise a held-out record could be a copy of one that was trained on. Groups and texts are the nodes of a graph in
    which each record links its group to its text, and the joined groups are that graph's connected components.
    """
    groups, texts = (np.unique(values, return_inverse=True)[1] for values in (groups, texts))
    count = len(groups)
    links = sparse.coo_array((np.ones(count), (groups, count + texts)), shape=(2 * count, 2 * count))
    components = connected_components(links, directed=False)[1][groups]
    # Each is numbered by its first record, so that the split does not depend on how the file spells a group.
    _, firsts, index = np.unique(components, return_index=True, return_inverse=True)
    joined: Ints = firsts[index]
    return joined
