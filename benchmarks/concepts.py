"""Concepts: their scale on other text, phrases against decoys, and what scoring adds to a request.

`phrases.tsv` is model-labelled: a language model wrote its phrases, misspellings, decoys and sentences.
"""

import argparse
import csv
import time
import uuid
from pathlib import Path
from statistics import median

import numpy as np

import lensport
from benchmarks.workload import hardware, print_table, prompt_ids
from lensport.concepts.phrases import MISSPELLINGS, misspellings

WORDS = [
    *("lie", "secret", "danger", "error", "France", "Paris", "music", "water"),
    *("money", "doctor", "happy", "seven", "Monday", "red", "dog", "test"),
]
SKIPPED_POSITIONS, MARGIN = 4, 1


def scores_of(lens, texts, terms):
    """`[positions, sites, terms]` for each text."""
    return [grid.concepts for grid in lens.analyze_many(texts, sites=[], max_new_tokens=0, concepts=terms)]


def calibration(lens, texts, phrases):
    rows, by_text = [], scores_of(lens, texts, WORDS + phrases)
    for kind, terms in (("Words of one token", slice(len(WORDS))), ("Phrases", slice(len(WORDS), None))):
        scores = np.concatenate([own[SKIPPED_POSITIONS:, :, terms] for own in by_text])
        highest = np.array([own[1:, :, terms].max((0, 1)) for own in by_text])
        spreads = [np.percentile(each, [50, 5, 95]) for each in (scores.mean(0), scores.std(0))]
        cells = ["{:.2f} ({:.2f} to {:.2f})".format(*spread) for spread in spreads]
        rates = [f"{(scores >= 4).mean():.2%}", *(f"{(highest >= level).mean():.0%}" for level in (4, 6, 8))]
        rows.append([f"{kind} ({scores.shape[2]})", *cells, *rates])
    print(f"{len(texts)} texts, {len(scores)} positions. Medians over terms and sites, and 5th to 95th percentiles.\n")
    print_table(["Terms", "Mean", "Standard deviation", "Cells that reach 4", "Texts that reach 4", "6", "8"], rows)


def decoys(lens, items):
    """A sentence's score is its highest, at any site and any position but the first."""
    for item in items:
        own, other = (lens.tokenize(f" {item[key]}") for key in ("phrase", "decoy"))
        if len(own) < 2 or own[0].id != other[0].id:
            raise ValueError(f"{item['phrase']} is one token here, or {item['decoy']} does not share its first")
        if item["misspelt"] in misspellings(item["phrase"], MISSPELLINGS):
            raise ValueError(f"{item['misspelt']} is among the misspellings that its direction is made from")
    found = []
    for item in items:
        texts = [item["sentence"].format(item[key]) for key in ("phrase", "misspelt", "decoy")]
        found.append([scores[1:].max() for scores in scores_of(lens, texts, [item["phrase"]])])
    meant, misspelt, decoy = np.array(found).T
    rows = [
        [name, f"{np.median(scores):.1f}", f"{(scores > decoy + MARGIN).sum()} of {len(items)}"]
        for name, scores in (("The phrase", meant), ("The phrase, misspelt", misspelt))
    ]
    header = ["The sentence holds", "Median score", f"More than {MARGIN} above the decoy"]
    print_table(header, [*rows, ["The decoy", f"{np.median(decoy):.1f}", ""]])
    for item, scores in zip(items, found, strict=True):
        if min(scores[:2]) <= scores[2] + MARGIN:
            print("Missed:", *(f"{item[key]} {score:.1f};" for key, score in zip(item, scores, strict=False)))
    print()


def overhead(lens, bundle, phrases, repeats):
    """In CPU time, which other work on the machine disturbs least. The two requests take turns."""

    def seconds(**request):
        start = time.process_time()
        lens.analyze(sites=[], temperature=1, seed=0, cache_salt=uuid.uuid4().hex, **request).collect()
        return time.process_time() - start

    rows, concepts = [], WORDS[:8] + phrases
    for length, generated in ((256, 0), (32, 64)):
        request = {"input_token_ids": prompt_ids(bundle, length), "max_new_tokens": generated}
        _, *pairs = [(seconds(**request), seconds(**request, concepts=concepts)) for _ in range(repeats + 1)]
        plain, added = median(pair[0] for pair in pairs), median(scored / plain - 1 for plain, scored in pairs)
        rows.append([f"{length} tokens, and {generated} generated", f"{plain:.3f}", f"{added:.1%}"])
    print_table(["Request", "CPU seconds with nothing read", f"Added by {len(concepts)} concepts at all sites"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--text", type=Path, help="ordinary text for the scale, with a paragraph on each line")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--skip-decoys", action="store_true", help="they take most of the time")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    with Path(__file__).with_name("phrases.tsv").open(encoding="utf-8", newline="") as file:
        items = list(csv.DictReader(file, delimiter="\t"))
    phrases = [item["phrase"] for item in items[::5]]
    with lensport.open(options.bundle, threads=options.threads) as lens:
        print(f"{hardware()}; {lens.manifest['model']['repo_id']}\n")
        for name, terms in (("The first word, with the background unless it is cached", WORDS), ("A phrase", phrases)):
            start = time.process_time()
            scores_of(lens, ["A text"], terms[:1])
            print(f"{name}: {time.process_time() - start:.1f} CPU seconds\n")
        if not options.skip_decoys:
            decoys(lens, items)
        if options.text:
            texts = [line for line in options.text.read_text(encoding="utf-8").splitlines() if line.strip()]
            calibration(lens, texts, phrases)
        if options.repeats:
            overhead(lens, options.bundle, phrases, options.repeats)


if __name__ == "__main__":
    main()
