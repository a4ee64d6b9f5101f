"""The int8 screen against the dense readout, on prose, code and other scripts that no export has seen."""

import argparse
import inspect
import sys
import textwrap
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import lensport
from benchmarks.serving import manifest_of
from benchmarks.workload import TEXT, ids_of, print_table

SCRIPTS = (
    "Река берёт начало в невысоких холмах и течёт на север. "
    "这条河发源于低矮的丘陵。 この川は北へ流れる。 ينبع النهر من التلال. "
    "नदी उत्तर की ओर बहती है। Το ποτάμι κυλά βόρεια. 강은 북쪽으로 흐른다. 🌊🚂"  # noqa: RUF001
)
TEXTS = {"prose": TEXT, "code": inspect.getsource(textwrap.TextWrapper._wrap_chunks)[900:], "scripts": SCRIPTS}
FLOAT32_ULPS, WINDOW = 16, 128
LOGPROB_TOLERANCE = 0.005


@dataclass
class Comparison:
    model: str
    rows: int
    redone: float
    ties: int
    wrong: int
    redone_for_logprobs: float
    logprob_error: float


def windows(ids, positions):
    """Pieces of a text with that many positions in all. Past its end they start again, a little further in."""
    start = 0
    while positions > 0:
        piece = ids[start % len(ids) :][: min(WINDOW, positions)]
        yield piece
        start, positions = start + len(piece) + 7, positions - len(piece)


def compare(bundle, rows_wanted, texts):
    """A row differs by a tie if, rank for rank, its logits are within float32's rounding of the dense ones.

    That is a few ulps or, where a logit is a small sum of large terms, what the row's agreeing tokens differ by.
    """
    rows = ties = wrong = 0
    logprob_error = 0.0
    with lensport.open(bundle, provider="cpu") as fast, lensport.open(bundle, provider="cpu", screening=False) as dense:
        readout = fast._connection.service.backend.readout.counts
        positions = -(-rows_wanted // (len(texts) * (2 * len(fast.sites) - 1)))
        pieces = [piece for text in texts for piece in windows(ids_of(bundle, text), positions)]
        for number, piece in enumerate(pieces):
            request = {"input_token_ids": piece, "max_new_tokens": 0, "filter_non_word_tokens": number % 4 == 3}
            ours, theirs = (lens.analyze(**request).collect() for lens in (fast, dense))
            # The last site is one row, though both modes show it.
            ids_a, ids_b, a, b = (
                array.reshape(len(array), -1, 8)[:, :-1]
                for array in (ours.top_ids, theirs.top_ids, ours.top_logits, theirs.top_logits)
            )
            differs = (ids_a != ids_b).any(-1)
            gaps = np.abs(a - b)
            rounding = np.maximum(2 * (gaps * (ids_a == ids_b)).max(-1), FLOAT32_ULPS * np.spacing(np.abs(b).max(-1)))
            close = gaps.max(-1) <= rounding
            rows, ties, wrong = rows + differs.size, ties + (differs & close).sum(), wrong + (differs & ~close).sum()
        before = replace(readout)
        for number, piece in enumerate(pieces):
            request = {"input_token_ids": piece, "max_new_tokens": 0, "filter_non_word_tokens": number % 4 == 3}
            ours, theirs = (lens.analyze(**request, logprobs=True).collect() for lens in (fast, dense))
            logprob_error = max(logprob_error, np.abs(ours.top_logprobs - theirs.top_logprobs).max())
        redone = before.redone / before.screened
        redone_for_logprobs = (readout.redone - before.redone) / (readout.screened - before.screened)
    name = manifest_of(bundle)["model"]["repo_id"]
    return Comparison(name, rows, redone, int(ties), int(wrong), redone_for_logprobs, float(logprob_error))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", nargs="+", type=Path)
    parser.add_argument("--rows", type=int, default=40000, help="for each bundle")
    parser.add_argument("--text", type=Path, action="append", default=[], help="one more text file")
    options = parser.parse_args()
    texts = [*TEXTS.values(), *(path.read_text(encoding="utf-8") for path in options.text)]
    found = [compare(bundle, options.rows, texts) for bundle in options.bundles]
    rows = [[each.model, each.rows, f"{each.redone:.2%}", each.ties, each.wrong] for each in found]
    print_table(["Model", "Rows", "Redone densely", "Differ by a float32 tie", "Differ otherwise"], rows)
    rows = [[each.model, f"{each.redone_for_logprobs:.2%}", f"{each.logprob_error:.4f}"] for each in found]
    print_table(["With log-probabilities", "Redone densely", "Largest error"], rows)
    sys.exit(any(each.wrong or each.logprob_error > LOGPROB_TOLERANCE for each in found))


if __name__ == "__main__":
    main()
