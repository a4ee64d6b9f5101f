"""Print the table of what fits on simulated cards: `python -m tests.cuda.capacity`."""

import tempfile
from pathlib import Path

from benchmarks.workload import print_table
from tests.cuda.shapes import write_bundle
from tests.cuda.simulation import Card, install

# Each card's gigabytes, and the architecture of a common card of that size.
CARDS = {8: 89, 16: 89, 24: 89, 80: 90}
MODELS = [
    ("Qwen3-4B", "bfloat16"),
    ("Qwen3-8B", "bfloat16"),
    ("Qwen3-8B", "int4"),
    ("gpt-oss-20b", "int4"),
]


def cell(card, bundle, gigabytes):
    found = card.drive(bundle, gigabytes=gigabytes, architecture=CARDS[gigabytes])
    return "no" if "refusal" in found else f"{found['slots']} x {found['context']:,}"


def main():
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        install(Path(scratch))
        for name, weights in MODELS:
            bundle = Path(scratch, f"{name}-{weights}")
            write_bundle(bundle, name, *([] if weights == "bfloat16" else ["--quantize", weights]))
            rows.append([f"{name}, {weights}", *(cell(Card(Path(scratch)), bundle, size) for size in CARDS)])
    print_table(["Slots x tokens", *(f"{size} GB" for size in CARDS)], rows)


if __name__ == "__main__":
    main()
