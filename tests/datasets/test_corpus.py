"""The same prompts from every format and encoding, or a message with the file, line and cause."""

import csv
import gzip
import io
import json
import lzma
import textwrap

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from lensport import LensportError
from lensport.datasets.corpus import read_corpus

PROMPTS = [
    'The keeper said "no", and then, after a long winter of counting ships in the harbour, he left for the café '
    "on the far side of the bay; nobody saw him again until the ice had gone from the river.",
    "日本語 and a line separator\u2028stay inside one prompt, however the file was saved by whoever it was that "
    "made it, and whichever of the many tools on their desk they happened to choose on that day.",
    "A third prompt, which is long enough to be wrapped over several lines by an editor that is set to a narrow "
    "width, ends the small corpus that all of these tests share between them.",
]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(PROMPTS)]


def table(delimiter, prompts=PROMPTS):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n")
    writer.writerows([("id", "text"), *enumerate(prompts)])
    return text.getvalue()


FILES = {
    "lines.txt": "\n".join(PROMPTS),
    "paragraphs.txt": "\n\n" + "\n \n\n".join(PROMPTS) + "\n\n",
    "wrapped.txt": "\n\n".join(textwrap.fill(text, 44) for text in PROMPTS),
    "records.jsonl": "\n\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS),
    "datasets.json": "\n".join(map(json.dumps, RECORDS)),
    "pandas.json": json.dumps({"id": dict(enumerate("abc")), "text": dict(enumerate(PROMPTS))}),
    "strings.json": json.dumps(PROMPTS, indent=1),
    "nested.json": json.dumps({"name": "mine", "rows": RECORDS}),
    "commas.csv": table(","),
    "spreadsheet.csv": "My corpus\n\n" + table(";").replace("id;text", "id; Text") + ";\n",
    "tabs.tsv": table("\t"),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_encoding_and_line_ending_gives_the_same_prompts(name, tmp_path):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"):
        for newline in ("\n", "\r\n", "\r"):
            (tmp_path / name).write_text(FILES[name], encoding, newline=newline)
            assert read_corpus(tmp_path / name, 9) == PROMPTS, (encoding, newline)
    assert read_corpus(tmp_path / name, 2) == PROMPTS[:2]


def test_parquet_with_a_chosen_column_and_nulls(tmp_path):
    parquet.write_table(pyarrow.table({"n": range(4), "body": [None, *PROMPTS]}), tmp_path / "data.parquet")
    assert read_corpus(tmp_path / "data.parquet", 9, column="body") == PROMPTS
    with pytest.raises(LensportError, match=r"no column 'text' among \['n', 'body'\]"):
        read_corpus(tmp_path / "data.parquet", 9)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"fine.\ncaf\xe9\n", "a.txt, line 2: this is not UTF-8"),
        ("a.txt", b"A first line that is fine.\nA NUL\0\n", "line 2: it has a NUL"),
        ("a.txt", b"\n \n", "holds no prompts"),
        ("a.txt", textwrap.fill(" ".join(PROMPTS), 44).encode(), "hard-wrapped"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', "a.jsonl, line 3: not JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "line 2: no column 'text'"),
        ("a.jsonl", b'{"text": 5}', "line 1: expected text"),
        ("a.jsonl", b'{"text": "\\ud800"}', "line 1: the text has a lone surrogate"),
        ("a.json", b'[\n"a",\n"b"\n', "a.json, line 3: not JSON"),
        ("a.csv", b"id,text\n1,fine\n2,one, two\n", "a.csv, line 3: 3 fields"),
        ("a.csv", b"id,body\n1,a\n", "--column"),
        ("a.txt", b'{"text": "a"}\n{"text": "b"}', "--corpus-format jsonl"),
        ("a.txt", b"id\ttext\n1\tOne.\n", "--corpus-format csv"),
        ("a.jsonl", b'[\n"a"\n]', "line 1: not JSON.*--corpus-format"),
        ("a.json", b'{"title": "a", "tags": ["news", "en"]}', "no column 'text'"),
        ("a.tsv", b'id\ttext\n1\t"Open\n2\ttwo\n3\tshut"\n', "line 2: .*join several rows.*--corpus-format tsv"),
        ("a.jsonl.gz", b"not compressed", "gzip"),
        pytest.param("a.json", b"[" + (b'"' + b"a" * 2**20 + b'",\n') * 33, "limit of 32 MiB.*JSON Lines", id="large"),
        ("a.parquet", b"PAR1 cut short", "not a readable Parquet file"),
    ],
)
def test_faults_name_the_file_line_and_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(LensportError, match=message):
        read_corpus(tmp_path / name, 9)


@pytest.mark.parametrize(
    ("text", "count"),
    [("[1] A citation opens this line.\n[2] And this.\n", 2), ("Red fox\nBlue jay\nGrey owl\n\nOak\nAsh\nElm\n", 6)],
)
def test_lines_that_look_like_something_else_are_lines(text, count, tmp_path):
    (tmp_path / "a.txt").write_text(text)
    assert read_corpus(tmp_path / "a.txt", 9) == list(filter(None, text.splitlines()))
    assert len(read_corpus(tmp_path / "a.txt", 9)) == count


@settings(max_examples=40)
@given(
    st.lists(st.text("ab ,;|\"'[{\\\u00e9\u65e5", min_size=1).map(str.strip).filter(bool), min_size=1, max_size=5),
    st.sampled_from([("", open), (".gz", gzip.open), (".xz", lzma.open)]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_prompts_read_the_same_from_every_format(tmp_path_factory, prompts, compression, encoding):
    folder, (suffix, opener) = tmp_path_factory.mktemp("corpus"), compression
    records = [{"id": number, "text": text} for number, text in enumerate(prompts)]
    files = {
        ("a.txt", "lines"): "\n".join(prompts),
        ("b.txt", "paragraphs"): "\n\n".join(prompts),
        ("a.jsonl", "auto"): "\n".join(map(json.dumps, records)),
        ("a.json", "auto"): json.dumps(records, ensure_ascii=False),
        ("a.csv", "auto"): table(",", prompts),
        ("a.tsv", "auto"): table("\t", prompts),
        ("b.tsv", "tsv"): "id\ttext\n" + "".join(f"1\t{text}\n" for text in prompts),
    }
    for (name, kind), text in files.items():
        with opener(folder / (name + suffix), "wb") as file:
            file.write(text.encode(encoding))
        assert read_corpus(folder / (name + suffix), 9, kind) == prompts, name
    parquet.write_table(pyarrow.Table.from_pylist(records), folder / "a.parquet")
    assert read_corpus(folder / "a.parquet", 9) == prompts
