"""A dataset's labels and groups, read and checked before any model work."""

import hashlib
import json
import math
import re
from array import array
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from lensport.audit.samples import Sample
from lensport.backend.buffers import Ints
from lensport.datasets.records import Dataset, Record
from lensport.errors import InvalidRequest, brief

# Of each label. Half of the groups are held out, and the other half must still make two folds.
FEWEST_RECORDS, FEWEST_GROUPS = 8, 4
_POSITIVE_NAMES = ("true", "1", "yes", "positive")
_MOST_NAMES_KEPT = 12


@dataclass(frozen=True, slots=True, kw_only=True)
class Labels:
    """`sample` has every readable record with a label, out of `total`. `repeated` have the text of an earlier one."""

    column: str
    group: str | None
    sample: Sample
    positive: str
    negative: str
    total: int
    unlabelled: int
    repeated: int

    def require_enough(self, sample: Sample) -> None:
        for is_positive, name in ((True, self.positive), (False, self.negative)):
            records, groups = int((sample.positive == is_positive).sum()), sample.groups_with(is_positive)
            if records < FEWEST_RECORDS:
                needs = f"an audit needs at least {FEWEST_RECORDS} of each label"
                raise InvalidRequest(f"too few records: {brief(name)} has {records}, and {needs}")
            if groups < FEWEST_GROUPS:
                needs = f"an audit needs at least {FEWEST_GROUPS}, since it holds whole groups out"
                repeats = ". Records with the same text count as one group" * bool(self.repeated)
                raise InvalidRequest(
                    f"too few groups: the records of {brief(name)} are in {groups}, and {needs}{repeats}"
                )


def read_labels(dataset: Dataset, column: str, group: str | None, positive: str | None) -> Labels:
    """Of all the shards. The dataset keeps `column` and `group`. With `positive`, all other labels count as one."""
    whole = replace(dataset, shard=0, shards=1)
    _require_columns(whole)
    # Hashes in place of the values keep a record's share of the memory to 32 bytes.
    numbers, labels, groups, texts = array("q"), array("q"), array("q"), array("q")
    names, counts = dict[str, str](), Counter[str]()
    total, unlabelled, wanted = 0, 0, None if positive is None else _name_of(positive).casefold()
    for record in whole.records():
        total += 1
        if record.fault or not (name := _cell(record, column)):
            unlabelled += not record.fault
            continue
        key = name.casefold()
        if key in names or key == wanted or len(names) < _MOST_NAMES_KEPT:
            names.setdefault(key, name)
            counts[key] += 1
        numbers.append(record.number)
        labels.append(_hash(key))
        groups.append(_group_of(record, group))
        texts.append(_hash(json.dumps(record.given, sort_keys=True)))
    chosen = _positive_among(counts, names, column, wanted)
    others = [name for key, name in names.items() if key != chosen]
    found = Labels(
        column=column,
        group=group,
        sample=Sample(np.array(numbers), np.array(labels) == _hash(chosen), _joined(np.array(groups), np.array(texts))),
        positive=names[chosen],
        negative=others[0] if len(others) == 1 else f"not {names[chosen]}",
        total=total,
        unlabelled=unlabelled,
        repeated=len(texts) - len(np.unique(texts)),
    )
    found.require_enough(found.sample)
    return found


def _require_columns(dataset: Dataset) -> None:
    """Some readable record must have a value in each column that is kept."""
    lacking, others, readable = list(dataset.keep), dict[str, None](), False
    for record in (each for each in dataset.records() if not each.fault):
        lacking, readable = [name for name in lacking if record.kept[name] is None], True
        if not lacking:
            return
        if len(others) < _MOST_NAMES_KEPT:
            others |= dict.fromkeys(name for name in (*record.unread, *dataset.keep) if name not in lacking)
    if not readable:
        # That has the better message.
        dataset.survey(None)
    has = f"its other columns are {brief(list(others), 200)}" if others else "it has no other column"
    raise InvalidRequest(f"no record of {dataset.path} has a value in the column {brief(lacking[0])}; {has}")


def _group_of(record: Record, column: str | None) -> int:
    if column is None:
        return record.number
    if not (name := _cell(record, column)):
        raise InvalidRequest(f"record {record.number} has no value in the column {brief(column)}, which --group names")
    return _hash(name.casefold())


def _positive_among(counts: Counter[str], names: dict[str, str], column: str, wanted: str | None) -> str:
    """The label that the audit looks for: the one named, a yes, or else the rarer, and of two alike the first."""
    listed = ", ".join(f"{brief(names[key], 30)} ({count})" for key, count in counts.most_common())
    listed += " and perhaps more" * (len(counts) >= _MOST_NAMES_KEPT)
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
    value = record.kept[column]
    if isinstance(value, list | dict):
        raise InvalidRequest(f"record {record.number} has {brief(value)} in the column {brief(column)}, not one value")
    return _name_of(value)


def _name_of(value: Any) -> str:
    """A value as text, the same whichever format held it: `1`, `1.0` and `"1.0"` are all "1". A gap is empty."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    text = str(value).strip().encode(errors="backslashreplace").decode()
    if text.casefold() in ("true", "false"):
        return text.casefold()
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)


def _joined(groups: Ints, texts: Ints) -> Ints:
    """Groups that share a text become one, or a held-out record could be a copy of one that was trained on."""
    groups, texts = (np.unique(values, return_inverse=True)[1] for values in (groups, texts))
    count = len(groups)
    links = sparse.coo_array((np.ones(count), (groups, count + texts)), shape=(2 * count, 2 * count))
    components = connected_components(links, directed=False)[1][groups]
    # Named by their first record, so that the split does not depend on how the file spells a group.
    _, firsts, index = np.unique(components, return_index=True, return_inverse=True)
    joined: Ints = firsts[index]
    return joined
