"""How often an edit changes a real model's answer: one country for another, in questions about it."""

import argparse
import itertools

import lensport
from benchmarks.workload import print_table
from lensport.bundle.sites import parse_blocks
from lensport_schemas.manifest import site_id

QUESTIONS = ("The capital of {} is the city of", "Most people in {} speak")
ANSWERS = {
    "France": ("Paris", "French"),
    "Italy": ("Rome", "Italian"),
    "Germany": ("Berlin", "German"),
    "Spain": ("Madrid", "Spanish"),
    "Japan": ("Tokyo", "Japanese"),
    "Russia": ("Moscow", "Russian"),
    "Greece": ("Athens", "Greek"),
    "Poland": ("Warsaw", "Polish"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--edit-sites", default="8-24")
    options = parser.parse_args()
    sites = [site_id(block) for block in parse_blocks(options.edit_sites)]

    with lensport.open(options.bundle) as lens:

        def answer(prompt, *edits):
            edits = [edit | {"sites": sites} for edit in edits]
            return lens.analyze(prompt, max_new_tokens=1, sites=[], interventions=edits).collect().completion.strip()

        rows = []
        for index, question in enumerate(QUESTIONS):
            known = {
                name: found[index] for name, found in ANSWERS.items() if answer(question.format(name)) == found[index]
            }
            ids, pairs = {name: lens.token_id(f" {name}") for name in known}, list(itertools.permutations(known, 2))
            edits = {
                "swap": lambda a, b: {"kind": "swap", "token_id": a, "with_token_id": b},
                "steer by 0.02": lambda a, b: {"kind": "steer", "token_id": b, "strength": 0.02},
            }
            for kind, edit in edits.items():
                found = [(answer(question.format(a), edit(ids[a], ids[b])), known[a], known[b]) for a, b in pairs]
                moved, kept = sum(new == other for new, _, other in found), sum(new == own for new, own, _ in found)
                rows.append([question.format("X"), kind, len(pairs), moved, kept, len(pairs) - moved - kept])
    print_table(["Prompt", "Edit", "Pairs", "The other country's answer", "Unchanged", "Something else"], rows)


if __name__ == "__main__":
    main()
