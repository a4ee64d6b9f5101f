"""A scan's scored concepts against `analyze`, its kept columns, and the text around its hits."""

import json

import numpy as np
import pytest
from pyarrow import parquet
from safetensors.numpy import save_file

from lensport.datasets.kept import KeptCollector
from lensport.datasets.records import Dataset
from lensport.datasets.search import OWN_COLUMNS
from tests.support import tiny
from tests.support.commands import lensport, refusal

CHAT = [{"role": "user", "content": "A question"}, {"role": "assistant", "content": "An answer, é and so on"}]
RECORDS = [
    {"id": 7, "score": "good", "meta": {"label": True}, "text": "One café, and some black mail"},
    {"id": 8, "score": "bad", "meta": {"label": False}, "messages": CHAT},
    {"id": 9, "text": ""},
]
FILE = """
[word]
terms = ["a"]
roles = ["assistant"]
threshold = 0.5

[probe]
vectors = "probe.safetensors"
"""
VECTOR = np.random.default_rng(0).normal(size=tiny.WIDTH)
CONCEPTS = ["black mail", {"name": "word", "terms": ["a"]}, {"name": "probe", "vectors": {1: VECTOR}}]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    (tmp_path / "concepts.toml").write_text(FILE)
    save_file({"block.001.post": VECTOR}, tmp_path / "probe.safetensors")
    return tmp_path


def scanned(source, folder, name, *options):
    printed = lensport("scan", source, folder / "data.jsonl", "--out", folder / name, *options).out
    return printed, *(parquet.read_table(folder / name / table).to_pylist() for table in ("hits", "records"))


def cells_of(lens):
    """Every score that the scan looks at, by its record, concept, position and site."""
    cells = {}
    for number, given in enumerate([{"prompt": RECORDS[0]["text"]}, {"chat": CHAT, "add_generation_prompt": False}]):
        grid = lens.analyze(**given, sites=[], max_new_tokens=0, concepts=CONCEPTS).collect()
        for (position, site, concept), score in np.ndenumerate(grid.concepts):
            name = grid.meta.concepts[concept]
            if position and not np.isnan(score) and (name != "word" or grid.prompt[position].message == 1):
                cells[number, name, position, grid.meta.concept_sites[site]] = float(score)
    return cells


def by_cell(rows, column):
    found = [row for row in rows if row[column] is not None]
    return {(row["record"], row["concept"], row["position"], row["site"]): row[column] for row in found}


def test_scored_rows_equal_analyzes_and_leave_ranked_rows_as_they_are(bundle, server, lens, folder):
    cells = cells_of(lens)
    hits = {cell: score for cell, score in cells.items() if score >= (0.5 if cell[1] == "word" else 1)}
    best = {cell[:2]: (cell, score) for cell, score in sorted(cells.items(), key=lambda item: item[1])}
    assert {cell[1] for cell in hits} == {"black mail", "word", "probe"}
    scoring = ("--concept", "black mail", "--concepts", folder / "concepts.toml", "--threshold", 1)
    ranking = ("--concept", "q", "--max-rank", 500)
    _, ranked, _ = scanned(bundle, folder, "ranked", *ranking)
    for number, (source, also) in enumerate([(bundle, ()), (bundle, ranking), (server.url, ()), (server.url, ranking)]):
        printed, found, records = scanned(source, folder, str(number), *scoring, *also)
        assert by_cell(found, "score") == pytest.approx(hits, abs=1e-3)
        assert by_cell(records, "best_score") == pytest.approx(dict(best.values()), abs=1e-3)
        assert [row["best_score"] for row in records if (row["record"], row["concept"]) == (0, "word")] == [None]
        assert ["word", "0.5", "1", "0"] in [line.split() for line in printed.splitlines()]
        assert by_cell(found, "rank") == (by_cell(ranked, "rank") if also else {}) and ranked
    assert scanned(server.url, folder, "3", *scoring, *ranking)[1] == found


def test_rows_have_their_kept_columns_and_the_text_around_them(server, lens, folder):
    keep = ("--keep", "id", "--keep", "score", "--keep", "meta.label")
    _, hits, records = scanned(server.url, folder, "out", "--concept", "q", "--max-rank", 9999, "--context", 3, *keep)
    kept = {(row["record"], row["id"], row["kept_score"], row["meta.label"]) for row in hits + records}
    assert kept == {(0, 7, "good", True), (1, 8, "bad", False), (2, 9, None, None)}
    tokens = [token.text for token in lens.tokenize(prompt=RECORDS[0]["text"])]
    assert tokens[:10] == ["O", "ne", " c", "af", "\ufffd", "\ufffd", ",", " a", "nd", " s"]
    around = {row["position"]: (row["before"], row["token"], row["after"]) for row in hits if row["record"] == 0}
    assert [around[position] for position in (1, 2, 6, 8)] == [
        ("O", "ne", " caf"),
        ("One", " c", "afé"),
        ("afé", ",", " and s"),
        (", a", "nd", " some"),
    ]


@pytest.mark.parametrize(
    ("values", "kind", "kept"),
    [
        ([1, None, 2**60], "int64", [1, None, 2**60]),
        ([1, 0.5], "float64", [1, 0.5]),
        ([2**60, 0.5], "string", [str(2**60), "0.5"]),
        ([True, 2, "007", 2**70], "string", ["true", "2", "007", str(2**70)]),
        ([["é"], {"a": None}, "\ud800"], "string", ['["é"]', '{"a": null}', "\\ud800"]),
    ],
)
def test_a_kept_column_has_a_type_for_the_values_of_every_shard(values, kind, kept, tmp_path):
    (tmp_path / "data.jsonl").write_text("\n".join(json.dumps({"text": "a", "x": value}) for value in values))
    collector = KeptCollector(tmp_path / "data.jsonl", ["x"])
    Dataset(tmp_path / "data.jsonl", "jsonl", None, 0, 9, ("x",)).survey(None, collector.add)
    (column,) = collector.columns(OWN_COLUMNS)
    records = Dataset(tmp_path / "data.jsonl", "jsonl", None, keep=("x",)).records()
    assert (column.kind, [column.value_in(record) for record in records]) == (kind, kept)


def test_settings_that_could_find_nothing_are_refused_before_any_record_is_read(server, folder):
    file = ("--concepts", folder / "concepts.toml")
    for options, cause in [
        ((), "give --concept WORD..., or --concepts FILE"),
        ((*file, "--keep", "label"), "no record has a value for --keep 'label'; its other fields are ['id', 'score'"),
        ((*file, "--sites", 2), "concept 'probe' has none of its sites"),
        ((*file, "--roles", "user"), "concept 'word' has none of its roles"),
        ((*file, "--concept", "word"), "'word' is both"),
        ((*file, "--threshold", "nan"), "must be finite"),
        (("--concept", "long " * 20), "max_term_length"),
    ]:
        assert cause in refusal("scan", server.url, folder / "data.jsonl", "--out", folder / "out", *options)
    assert not (folder / "out").exists()
