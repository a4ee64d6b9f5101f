"""The same prompts from every format and encoding, or a message with the file, line and cause."""

import csv
import io
import json
import textwrap

import pyarrow
import pytest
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


def table(delimiter):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n")
    writer.writerows([("id", "text"), *enumerate(PROMPTS)])
    return text.getvalue()


FILES = {
    "lines.txt": "\n".join(PROMPTS),
    "paragraphs.txt": "\n\n" + "\n \n\n".join(PROMPTS) + "\n\n",
    "wrapped.txt": "\n\n".join(textwrap.fill(text, 44) for text in PROMPTS),
    "records.jsonl": "\n\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS),
    "records-misnamed.txt": "\n".join(map(json.dumps, RECORDS)),
    "records-misnamed.json": "\n".join(map(json.dumps, RECORDS)),
    "array-misnamed.jsonl": json.dumps(RECORDS, indent=1),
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
    parquet.write_table(pyarrow.table({"n": range(4), "body": [None, *PROMPTS]}), tmp_path / "data")
    assert read_corpus(tmp_path / "data", 9, column="body") == PROMPTS
    with pytest.raises(LensportError, match=r"no column 'text' among \['n', 'body'\]"):
        read_corpus(tmp_path / "data", 9)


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
        ("a.parquet", b"PAR1 cut short", "not a readable Parquet file"),
    ],
)
def test_faults_name_the_file_line_and_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(LensportError, match=message):
        read_corpus(tmp_path / name, 9)
