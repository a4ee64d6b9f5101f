"""Labels and groups are read alike from every format, and a bad one is refused before any model is opened."""

import csv
from unittest import mock

import pyarrow
import pytest
from pyarrow import parquet

from lensport.audit.labels import LabelCollector
from lensport.datasets import records
from lensport.datasets.records import Dataset
from tests.support.commands import refusal
from tests.support.labelled import write_lines


def rows_of(labels, **more):
    return [
        {"text": f"Text {n}", "label": label} | {k: v[n] for k, v in more.items()} for n, label in enumerate(labels)
    ]


def labels_in(path, group=None, positive=None):
    dataset = Dataset(path, path.suffix[1:], None, keep=("label", group) if group else ("label",))
    collector = LabelCollector(dataset, "label", group, positive)
    dataset.survey(None, collector.add)
    return collector.labels()


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (
            rows_of([0, 1] * 10),
            ["--label", "lable"],
            "has a value in the column 'lable'; its other columns are ['label']",
        ),
        (rows_of([0, 1] * 10), ["--group", "task"], "has a value in the column 'task'"),
        (rows_of([0, 1] * 10), ["--keep", "id"], "has a value in the column 'id'"),
        (rows_of(["lie", "Lie "] * 10), [], "has only one label, 'lie' (20)"),
        (rows_of([0] * 20 + [1] * 3), [], "too few records: '1' has 3, and an audit needs at least 8"),
        (rows_of(["a", "b", "N/A"] * 10), [], "more than two labels: 'a' (10), 'b' (10), 'N/A' (10); choose one"),
        (rows_of(["a", "b"] * 10), ["--positive", "c"], "no record has the label 'c'; the labels are 'a' (10)"),
        (rows_of([[1]] * 20), [], "record 0 has [1] in the column 'label', not one value"),
        (rows_of([0, 1] * 10, task=[0, 1] * 10), ["--group", "task"], "too few groups: the records of '1' are in 1"),
        (rows_of([0, 1] * 10, task=[*range(19), None]), ["--group", "task"], "record 19 has no value in the column"),
        (rows_of([0, 1] * 10, text=["a", "b"] * 10), [], "Records with the same text count as one group"),
        (rows_of([0, 1] * 10), ["--false-alarms", 5], "a share between 0 and 1"),
        (rows_of([0, 1] * 10), ["--roles", "assistant"], "it holds prompts, which have no roles"),
        ([{"label": 1}], [], "no column"),
    ],
)
def test_a_bad_dataset_is_refused_before_the_bundle_is_opened(rows, options, message, tmp_path):
    data, out = write_lines(tmp_path / "data.jsonl", rows), tmp_path / "out"
    assert message in refusal("audit", tmp_path / "no-bundle", data, "--label", "label", "--out", out, *options)
    assert not out.exists()


@pytest.mark.parametrize("command", [("audit", "--label", "label", "--group", "id"), ("scan", "--concept", "a")])
def test_a_dataset_is_parsed_once_before_the_bundle_is_opened(command, tmp_path):
    data = write_lines(tmp_path / "data.jsonl", rows_of([0, 1] * 10, id=range(20)))
    with mock.patch.object(records, "input_of", wraps=records.input_of) as parse:
        assert "no-bundle" in refusal(*command, "--keep", "id", "--out", tmp_path / "out", tmp_path / "no-bundle", data)
    assert parse.call_count == 20


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    data = write_lines(tmp_path / "data.jsonl", rows_of([0, 1] * 10))
    assert "is not an audit's folder" in refusal("audit", "no-bundle", data, "--label", "label", "--out", tmp_path)


def test_every_format_gives_the_same_labels(tmp_path):
    rows = rows_of([0, 1, 1, None] * 8, task=[n // 4 for n in range(32)])
    write_lines(tmp_path / "data.jsonl", rows)
    # With a gap in a column of whole numbers, pandas writes them all as floats.
    floats = [row | {"label": float("nan") if row["label"] is None else float(row["label"])} for row in rows]
    parquet.write_table(pyarrow.Table.from_pylist(floats), tmp_path / "data.parquet")
    with (tmp_path / "data.csv").open("w", newline="", encoding="utf-8-sig") as file:
        cells = [[row["text"], "" if row["label"] is None else f" {row['label']}.0", row["task"]] for row in rows]
        csv.writer(file, delimiter=";").writerows([["Text", "Label ", "task"], *cells])
    for path in tmp_path.iterdir():
        found = labels_in(path, "task")
        assert (found.positive, found.negative, found.unlabelled, found.total) == ("1", "0", 8, 32)
        assert found.sample.records.tolist() == [n for n in range(32) if n % 4 < 3]
        assert found.sample.positive.tolist() == [False, True, True] * 8
        assert found.sample.groups.tolist() == [n // 3 * 3 for n in range(24)]


@pytest.mark.parametrize(
    ("labels", "chosen", "expected"),
    [
        ([False, "TRUE", True], None, ("true", "false", 16)),
        (["honest", "honest", "lie"], None, ("lie", "honest", 8)),
        (["France", "elsewhere"], None, ("France", "elsewhere", 8)),
        (["a", "B", "c"], "b", ("B", "not B", 8)),
    ],
)
def test_the_positive_label(labels, chosen, expected, tmp_path):
    found = labels_in(write_lines(tmp_path / "data.jsonl", rows_of(labels * 8)), positive=chosen)
    assert (found.positive, found.negative, found.sample.positive.sum()) == expected


def test_groups_that_share_a_text_are_one(tmp_path):
    rows = rows_of([0, 1] * 10, task=[n // 2 for n in range(20)])
    rows[19]["text"] = rows[0]["text"]
    groups = labels_in(write_lines(tmp_path / "data.jsonl", rows), "task").sample.groups
    assert groups.tolist() == [n // 2 * 2 for n in range(18)] + [0, 0]
