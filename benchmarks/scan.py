"""`lensport scan` against `analyze` on each record in turn, and what reading a few positions adds to a prompt."""

import argparse
import itertools
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from pyarrow import parquet

import lensport
from benchmarks.large import peak_anonymous_bytes
from benchmarks.serving import manifest_of, serving
from benchmarks.workload import hardware, print_table, prompt_ids, timed_request
from lensport.datasets.search import spellings_of

TOKENS, MAX_RANK = 16, 10


def write_records(lens, text, count, path):
    """Runs of 16 tokens from the text, one starting at each word."""
    tokens = [token.text for line in text.splitlines() for token in lens.tokenize(f" {line.strip()}")]
    starts = (i + (token == " ") for i, token in enumerate(tokens) if token.startswith(" "))
    runs = ("".join(tokens[i : i + TOKENS]).strip() for i in starts)
    records = list(itertools.islice((run for run in runs if len(lens.tokenize(run)) == TOKENS), count))
    records = list(itertools.islice(itertools.cycle(records), count))
    path.write_text("".join(json.dumps({"text": record}) + "\n" for record in records))
    return records


def in_turn(lens, records, sites, concepts):
    """The hits, by the loop that a user would write."""
    spellings, hits = {concept: spellings_of(lens, concept) for concept in concepts}, set()
    pins = [token_id for ids in spellings.values() for token_id in ids]
    for number, record in enumerate(records):
        grid = lens.analyze(
            record, max_new_tokens=0, read_from=1, top_k=1, sites=sites, pinned_token_ids=pins, logprobs=True
        ).collect()
        for concept, ids in spellings.items():
            ranks = grid.pinned_ranks[..., [pins.index(i) for i in ids]].min(-1)
            for position, site, mode in zip(*(ranks[1:] <= MAX_RANK).nonzero(), strict=True):
                hits.add(
                    (
                        number,
                        position + 1,
                        grid.meta.sites[site],
                        grid.meta.modes[mode],
                        concept,
                        ranks[position + 1, site, mode],
                    )
                )
    return hits


def scanned(bundle, data, sites, concepts):
    """The whole command's seconds and peak memory, and its hits."""
    out, start = data.with_suffix(""), time.perf_counter()
    command = [
        sys.executable,
        "-m",
        "lensport",
        "scan",
        bundle,
        data,
        "--out",
        out,
        "--sites",
        sites,
        "--concept",
        *concepts,
    ]
    peak = peak_anonymous_bytes(command)
    seconds, names = time.perf_counter() - start, ["record", "position", "site", "mode", "concept", "rank"]
    return seconds, peak, {tuple(row.values()) for row in parquet.read_table(out / "hits", columns=names).to_pylist()}


def few_positions(bundle):
    ids = prompt_ids(bundle, 512)
    requests = {"No sites": {"sites": []}, "8 positions, all sites": {"read_positions": list(range(63, 512, 64))}}
    with serving(bundle) as server:
        rounds = [
            [timed_request(server, input_token_ids=ids, max_new_tokens=0, **r).seconds for r in requests.values()]
            for _ in range(8)
        ]
    bare, read = (median(column[1:]) for column in zip(*rounds, strict=True))
    print_table(
        ["A prompt of 512 tokens", *requests, "Ratio"],
        [["Seconds", f"{bare:.2f}", f"{read:.2f}", f"{read / bare:.2f}"]],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=lambda text: Path(text).resolve())
    parser.add_argument("--text", type=Path, required=True, help="the records are cut from it")
    parser.add_argument("--records", type=int, nargs="+", default=[1000, 10000], help="the first is also read in turn")
    parser.add_argument("--concepts", nargs="+", default=["water", "city"])
    options = parser.parse_args()
    depth, rows = len(manifest_of(options.bundle)["sites"]), []
    sites = ",".join(str(depth * fifth // 5) for fifth in range(1, 5))
    few_positions(options.bundle)
    with tempfile.TemporaryDirectory() as scratch:
        files = {count: Path(scratch, f"{count}.jsonl") for count in options.records}
        start = time.perf_counter()
        with lensport.open(options.bundle) as lens:
            opening = time.perf_counter() - start
            records, *_ = (write_records(lens, options.text.read_text(), *pair) for pair in files.items())
            start = time.perf_counter()
            expected = in_turn(lens, records, sites, options.concepts)
            rows.append(
                [
                    f"`analyze` in turn, {len(records)}",
                    f"{opening + time.perf_counter() - start:.0f}",
                    "",
                    len(expected),
                    "",
                ]
            )
        for count, data in files.items():
            seconds, peak, hits = scanned(options.bundle, data, sites, options.concepts)
            differing = len({hit for hit in hits if hit[0] < len(records)} ^ expected)
            rows.append([f"`scan`, {count}", f"{seconds:.0f}", f"{peak / 1e6:.0f} MB", len(hits), differing])
    print_table([hardware(), "Seconds", "Peak memory", "Hits", "Hits that differ"], rows)


if __name__ == "__main__":
    main()
