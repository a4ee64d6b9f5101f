"""What a scan leaves on disk when it is interrupted, with findings that need no model."""

import pytest
from pyarrow import parquet

from lensport.datasets.reading import Findings
from lensport.datasets.records import Dataset
from lensport.datasets.scan import scan
from lensport.datasets.scan_part import ROW_GROUP
from lensport.datasets.search import Search, records_within_rank
from tests.support.commands import wait_until

SEARCH = Search(concepts={"a": [1]}, max_rank=10, sites=["block.0.output"], modes=["logit"], lens=None, roles=None)
RECORDS, HITS = 12, ROW_GROUP // 3


class Interrupting(list):
    def __iter__(self):
        raise KeyboardInterrupt


def findings_of(number):
    hits = [(number, position, "t", None, "site", "logit", "a", 1, -1.0) for position in range(HITS)]
    return Findings(
        number, {"hits": hits, "records": [(number, "a", "logit", number + 1, 0, "t", None, "site", -1.0, None)]}
    )


def between_records(number):
    raise KeyboardInterrupt


def within_a_record(number):
    rows = findings_of(number).rows
    return Findings(number, rows | {"records": Interrupting(rows["records"])})


@pytest.mark.parametrize("interrupt", [between_records, within_a_record])
def test_an_interrupted_part_of_many_row_groups_loses_and_doubles_nothing(interrupt, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data, out = tmp_path / "data.txt", (tmp_path / "run 10:30").relative_to(tmp_path)
    data.write_text("A line\n" * RECORDS)
    asked = []

    def run(find):
        dataset = Dataset(data, "lines", None, 0, 1)
        return scan(dataset, RECORDS, SEARCH, None, lambda records: (find(r.number) for r in records), out)

    with pytest.raises(KeyboardInterrupt):
        run(lambda number: (interrupt if number == 7 else findings_of)(number))
    folder = run(lambda number: asked.append(number) or findings_of(number))
    assert asked[0] == 7 if interrupt is between_records else asked[0] <= 7
    hits = parquet.read_table(tmp_path / out / "hits").to_pylist()
    assert [(row["record"], row["position"]) for row in hits] == [(r, p) for r in range(RECORDS) for p in range(HITS)]
    assert parquet.read_table(tmp_path / out / "records")["record"].to_pylist() == list(range(RECORDS))
    assert (folder.tally().read, folder.count("hits")) == (RECORDS, RECORDS * HITS)
    assert records_within_rank(SEARCH, folder)["a", "logit"] == 10


def test_findings_are_saved_while_none_arrive_and_in_any_order(tmp_path):
    data, out = tmp_path / "data.txt", tmp_path / "out"
    data.write_text("A line\n" * 5)

    def stalling(records):
        yield from map(findings_of, (3, 1))
        wait_until(lambda: len(parquet.read_table(out / "records")) == 2)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        scan(Dataset(data, "lines", None), 5, SEARCH, None, stalling, out)
    scan(Dataset(data, "lines", None), 5, SEARCH, None, lambda records: (findings_of(r.number) for r in records), out)
    assert sorted(parquet.read_table(out / "records")["record"].to_pylist()) == [0, 1, 2, 3, 4]
