"""A scan's rows against `analyze`: whole, over HTTP, sharded, killed and resumed, and on Ray."""

import csv
import json
import os
import select
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from lensport import open as open_lens
from tests.support import commands
from tests.support.commands import lensport, refusal, wait_until

CONCEPTS, MAX_RANK = {"q": ["q", " q", "Q", " Q"], "Ab": ["ab", "Ab", "AB"]}, 150
SEARCH = ("--concept", *CONCEPTS, "--max-rank", MAX_RANK, "--sites", "0,2")
CHAT = [{"role": "user", "content": "A question"}, {"role": "assistant", "content": "An answer é"}]
RECORDS = [
    {"text": f"Record {n} says {'something ' * (n % 5)}"} if n % 4 else {"messages": CHAT * (1 + n % 3)}
    for n in range(40)
]
BAD = {
    5: b"{not json",
    6: b'{"text": 7}',
    13: b'{"text": "\xff"}',
    14: b'{"text": ""}',
    21: json.dumps("é" * 300).encode(),
    22: b'{"text": "\\ud800"}',
    23: b'{"messages": [{"role": 3}]}',
}


def rows_in(folder):
    """Without the text around each hit, which has a test of its own."""
    tables = [parquet.read_table(folder / name) for name in ("hits", "records")]
    tables = [table.drop_columns(list({"before", "after"} & set(table.column_names))) for table in tables]
    return [sorted(table.to_pylist(), key=place_of) for table in tables]


def place_of(row):
    return str([row[key] for key in ("record", "concept", "mode", *["position", "site"] * ("rank" in row))])


def assert_rows(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert len(ours) == len(theirs)
        for row, wanted in zip(ours, theirs, strict=True):
            assert row | {"skipped": bool(row.get("skipped"))} == pytest.approx(
                wanted | {"skipped": bool(wanted.get("skipped"))}, abs=1e-4
            )


def from_analyze(lens, records, roles=None, concepts=CONCEPTS, sites=(0, 2), first=1):
    hits, summaries = [], []
    for number, record in enumerate(records):
        chat = record and record.get("messages")
        if record is None or (roles and not chat):
            empty = dict.fromkeys(["concept", "mode", "best_rank", "position", "token", "role", "site", "mean_logprob"])
            summaries.append(empty | {"record": number, "skipped": "yes"})
            continue
        given = {"chat": chat, "add_generation_prompt": False} if chat else {"prompt": record["text"].strip()}
        for concept, spellings in concepts.items():
            grid = lens.analyze(
                **given, max_new_tokens=0, sites=sites, pinned_token_ids=spellings, logprobs=True
            ).collect()
            cells = []
            for token, own in zip(grid.tokens, grid.prompt, strict=True):
                role = chat[own.message]["role"] if chat and own.message is not None else None
                for result in token.results if token.position >= first and (roles is None or role in roles) else []:
                    best = min(result.pinned, key=lambda pin: pin.rank)
                    place = {
                        "record": number,
                        "position": token.position,
                        "token": token.text,
                        "role": role,
                        "site": result.site,
                    }
                    cells.append(
                        place | {"mode": result.mode, "concept": concept, "rank": best.rank, "logprob": best.logprob}
                    )
            hits += [cell for cell in cells if cell["rank"] <= MAX_RANK]
            for mode in ("jacobian", "logit"):
                own = [dict(cell) for cell in cells if cell["mode"] == mode]
                mean, best = (
                    sum(cell.pop("logprob") for cell in own) / len(own),
                    min(own, key=lambda cell: cell["rank"]),
                )
                summaries.append({"best_rank": best.pop("rank"), "mean_logprob": mean} | best)
    assert hits
    return sorted(hits, key=place_of), sorted(summaries, key=place_of)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "records.jsonl"
    path.write_bytes(b"\n".join(BAD.get(n, json.dumps(record).encode()) for n, record in enumerate(RECORDS)))
    return path


@pytest.fixture(scope="module")
def expected(lens):
    return from_analyze(lens, [None if n in BAD else record for n, record in enumerate(RECORDS)])


def test_rows_equal_analyzes_from_a_bundle_and_in_shards_over_http(bundle, data, expected, tmp_path):
    printed = lensport("scan", bundle, data, "--out", tmp_path / "whole", *SEARCH).out
    assert f"33 records read, 7 skipped, {len(expected[0])} hits" in printed
    assert_rows(rows_in(tmp_path / "whole"), expected)
    reasons = {row["record"]: row["skipped"] for row in rows_in(tmp_path / "whole")[1]}
    assert "line 6: not JSON" in reasons[5] and "UTF-8" in reasons[13] and "max_context" in reasons[21]
    with commands.serving(bundle, "--max-running", 2, "--max-waiting", 1) as server:
        for shard in ("2/3", "0/3", "1/3"):
            lensport("scan", server.url, data, "--out", tmp_path / "shards", "--shard", shard, *SEARCH)
    assert_rows(rows_in(tmp_path / "shards"), expected)


def test_roles_choose_what_is_read_in_every_format(bundle, lens, tmp_path):
    records = [{"messages": CHAT}, {"text": "No roles"}, {"messages": CHAT * 2}]
    columns = {name: [record.get(name) for record in records] for name in ("messages", "text")}
    parquet.write_table(pyarrow.table({"messages": columns["messages"]}), tmp_path / "a.parquet")
    (tmp_path / "b.json").write_text(json.dumps(records, indent=1), "utf-16")
    with (tmp_path / "c.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(
            [
                ["id", "Messages"],
                *([n, json.dumps(chat) if chat else "No roles"] for n, chat in enumerate(columns["messages"])),
            ]
        )
    for name in ("a.parquet", "b.json", "c.csv"):
        lensport("scan", bundle, tmp_path / name, "--out", tmp_path / name[0], "--roles", "assistant", *SEARCH)
        assert_rows(rows_in(tmp_path / name[0]), from_analyze(lens, records, ["assistant"]))


def test_position_0_is_read_when_asked_for_and_a_resumed_scan_remembers_that(bundle, lens, tmp_path):
    records = [*RECORDS[:3], {"text": "q"}]
    (tmp_path / "data.json").write_text(json.dumps(records))
    scan = ("scan", bundle, tmp_path / "data.json", *SEARCH, "--out")
    lensport(*scan, tmp_path / "with", "--position-0")
    assert_rows(rows_in(tmp_path / "with"), from_analyze(lens, records, first=0))
    assert "after 4 of 4" in lensport(*scan, tmp_path / "with").err
    assert "position 0 changed" in refusal(*scan, tmp_path / "with", "--no-position-0")
    assert "1 skipped: its only token is at position 0" in lensport(*scan, tmp_path / "without").out


def test_a_field_that_the_template_does_not_read_is_named_once(server, tmp_path):
    (tmp_path / "data.json").write_text(json.dumps([{"messages": [CHAT[0], CHAT[1] | {"reasoning": "So"}]}] * 3))
    said = lensport("scan", server.url, tmp_path / "data.json", "--out", tmp_path / "out", *SEARCH).err
    assert said.count("does not read 'chat[].reasoning', first in record 0") == 1


def test_concepts_may_share_some_spellings(bundle, lens, tmp_path):
    concepts, records = {"aB": ["aB", *CONCEPTS["Ab"]], "Ab": CONCEPTS["Ab"]}, RECORDS[:6]
    (tmp_path / "data.json").write_text(json.dumps(records))
    lensport("scan", bundle, tmp_path / "data.json", "--out", tmp_path / "out", "--concept", *concepts, *SEARCH[-4:])
    assert_rows(rows_in(tmp_path / "out"), from_analyze(lens, records, concepts=concepts))


def test_a_bundle_of_the_first_format_is_scanned(tmp_path):
    bundle, records = Path(__file__).parents[1] / "fixtures/bundle-format-1", RECORDS[1:4]
    (tmp_path / "data.json").write_text(json.dumps(records))
    lensport(
        "scan", bundle, tmp_path / "data.json", "--out", tmp_path / "out", "--concept", "q", "--max-rank", MAX_RANK
    )
    with open_lens(bundle) as lens:
        assert_rows(rows_in(tmp_path / "out"), from_analyze(lens, records, concepts={"q": CONCEPTS["q"]}, sites=[0, 1]))


def test_a_line_too_long_to_read_is_one_skipped_record(bundle, tmp_path):
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, ["First", "x" * 70_000_000, "Third"])))
    assert (
        "2 records read, 1 skipped"
        in lensport("scan", bundle, tmp_path / "data.jsonl", "--out", tmp_path / "out", *SEARCH).out
    )
    assert sorted({(row["record"], bool(row["skipped"])) for row in rows_in(tmp_path / "out")[1]}) == [
        (0, False),
        (1, True),
        (2, False),
    ]


def test_a_killed_scan_resumes_with_no_row_lost_or_doubled(bundle, tmp_path):
    data, out = tmp_path / "many.txt", tmp_path / "out"
    data.write_text("".join(f"Line number {n}.\n" for n in range(1500)))
    arguments = ["scan", bundle, data, *SEARCH, "--out"]
    process = subprocess.Popen([sys.executable, "-m", "lensport", *map(str, arguments), out])
    wait_until(lambda: list(out.glob("records/*.parquet")))
    process.kill()
    assert process.wait() < 0
    # As if the kill had come between a part's two files.
    first = min(out.glob("hits/*.parquet"))
    first.with_stem(first.stem[:-21] + "0000001490-0000001499").write_bytes(first.read_bytes())
    assert "Resuming" in lensport(*arguments, out).err
    assert "after 1500 of 1500" in lensport(*arguments, out).err
    lensport(*arguments, tmp_path / "whole")
    hits, summaries = ([place_of(row) for row in rows] for rows in rows_in(out))
    theirs = rows_in(tmp_path / "whole")
    assert summaries == [place_of(row) for row in theirs[1]] and len(summaries) == 1500 * 4
    # Batching moves a logit's last bit, so a near tie at the last rank may fall either way.
    assert len(hits) == len(set(hits))
    assert {place_of(row) for row in theirs[0] if row["rank"] < MAX_RANK} <= set(hits)
    assert len(set(hits) ^ {place_of(row) for row in theirs[0]}) <= 2


def test_changed_settings_and_bad_options_are_refused_and_nothing_is_touched(bundle, bundle_of, data, tmp_path):
    out, other = tmp_path / "out", tmp_path / "other.jsonl"
    other.write_text('{"text": "other"}')
    lensport("scan", bundle, data, "--out", out, *SEARCH)
    before = {path: path.read_bytes() for path in out.rglob("*.*") if path.suffix != ".lock"}
    for source, file, change, cause in [
        (bundle, data, ("--max-rank", 3), "max rank changed"),
        (bundle, data, ("--concept", "z"), "concepts changed"),
        (bundle, data, ("--shard", "0/2"), "shards changed"),
        (bundle, other, (), "data changed"),
        (bundle_of("qwen3", "--dtype", "float16"), data, (), "bundle changed"),
        (bundle, data, ("--concept", "longer"), "its phrases, its concept file or their thresholds changed"),
        (bundle, data, ("--context", 3), "context changed from 12 to 3"),
        (bundle, data, ("--shard", "2/2"), "from 0 to N - 1"),
        (bundle, data, ("--lens", "x"), "no lens"),
        (bundle, other, ("--column", "body"), "no column 'body'"),
        (bundle, data, ("--out", tmp_path), "not a scan's folder"),
    ]:
        assert cause in refusal("scan", source, file, "--out", out, *SEARCH, *change)
    assert {path: path.read_bytes() for path in out.rglob("*.*") if path.suffix != ".lock"} == before


def test_two_ray_workers_give_the_same_rows_and_ask_nothing_of_other_hosts(bundle, data, expected, tmp_path):
    arguments = ["scan", bundle, data, "--out", tmp_path, *SEARCH, "--ray", "local", "--workers", 2]
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        proxied = {"http_proxy": address, "https_proxy": address, "no_proxy": "127.0.0.1,localhost,::1"}
        subprocess.run(
            [sys.executable, "-m", "lensport", *map(str, arguments)], check=True, timeout=300, env=os.environ | proxied
        )
        called, _, _ = select.select([proxy], [], [], 0)
        assert not called, proxy.accept()[0].recv(200)
    assert_rows(rows_in(tmp_path), expected)


def test_a_record_that_kills_its_ray_worker_stops_the_scan_by_name(bundle, data, tmp_path):
    script = """
import os
from lensport.cli import main
from lensport.datasets import cluster, reading

def deadly(lens, task, digest, records):
    if any(record.number == 17 for record in records):
        os._exit(1)
    return reading.read_records(lens, task, digest, records)

cluster.read_records = deadly
main()
"""
    arguments = ["scan", bundle, data, "--out", tmp_path, *SEARCH, "--ray", "local"]
    done = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 1 and "kept dying" in done.stderr
    assert done.stderr.endswith("during the records 10 to 19\n")
    assert {row["record"] for row in rows_in(tmp_path)[1]} == set(range(10))


def test_a_released_scan_that_was_half_done_keeps_its_parts_and_reads_the_rest(tmp_path):
    fixtures = Path(__file__).parents[1] / "fixtures"
    out = shutil.copytree(fixtures / "scan-format-1/scan", tmp_path / "resumed")
    parts = {path: path.read_bytes() for path in out.rglob("*.parquet")}
    inputs = (fixtures / "bundle-format-2-hybrid", fixtures / "scan-format-1/records.jsonl")
    search = ("--concept", "q", "e", "--max-rank", 20, "--sites", "0,2")
    assert "after 6 of 12 records" in lensport("scan", *inputs, "--out", out, *search).err
    lensport("scan", *inputs, "--out", tmp_path / "fresh", *search, "--position-0")
    assert_rows(rows_in(out), rows_in(tmp_path / "fresh"))
    assert parts and all(path.read_bytes() == content for path, content in parts.items())
