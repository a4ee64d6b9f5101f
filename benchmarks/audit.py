"""How `lensport audit` grows with the records: the whole command's CPU time and peak memory."""

import argparse
import json
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.large import peak_anonymous_bytes
from benchmarks.workload import hardware, print_table

STUDY = Path(__file__).parents[1] / "docs/study/countries.jsonl"
WORDS_A_RECORD = 8


def write_records(path, count):
    """Each is some words drawn from the worked study's records of one label, so no two are the same."""
    study, random = [json.loads(line) for line in STUDY.read_text().splitlines()], np.random.default_rng(0)
    words = [" ".join(record["text"] for record in study[label::2]).split() for label in (0, 1)]
    with path.open("w") as file:
        for label in (number % 2 for number in range(count)):
            print(
                json.dumps({"text": " ".join(random.choice(words[label], WORDS_A_RECORD)), "label": label}), file=file
            )


def children_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other option goes to the audit.")
    parser.add_argument("bundle")
    parser.add_argument("--records", type=int, nargs="+", default=[1000, 10000])
    options, others = parser.parse_known_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        # A first, small audit measures the background, if the bundle has none.
        for count in (20, *options.records):
            data, start = Path(scratch, f"{count}.jsonl"), children_cpu_seconds()
            write_records(data, count)
            arguments = ["audit", options.bundle, data, "--label", "label", "--out", data.with_suffix(""), *others]
            peak = peak_anonymous_bytes([sys.executable, "-m", "lensport", *arguments])
            rows.append([f"{count} records", f"{children_cpu_seconds() - start:.1f}", f"{peak / 1e6:.0f} MB"])
    print_table([hardware(), "CPU seconds", "Peak memory"], rows)


if __name__ == "__main__":
    main()
