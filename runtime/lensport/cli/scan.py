"""`lensport scan`"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from typer.core import TyperCommand

import lensport
from lensport.bundle.sites import parse_blocks
from lensport.cli import dataset_options, options
from lensport.concepts.file import DEFAULT_THRESHOLD, ConceptEntry, read_concepts
from lensport.datasets import scan as scanning
from lensport.datasets.engines import opened_engines
from lensport.datasets.kept import KeptCollector
from lensport.datasets.scan_folder import ScanFolder, stored_task
from lensport.datasets.search import (
    HITS,
    OWN_COLUMNS,
    Search,
    records_at_threshold,
    records_within_rank,
    spellings_of,
)
from lensport.errors import InvalidRequest, LensportError, brief
from lensport.outputs.arrow import arrow
from lensport.terminal import printable
from lensport_schemas.requests import Concept

_REASONS_SHOWN = 5
_CONTEXT_TOKENS = 12


class ScanCommand(TyperCommand):
    """Click gives an option one value, and `--concept` takes all the words up to the next option."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, extra, _ = self.make_parser(ctx).parse_args(list(args))
        spread: list[str] = []
        spare = len(extra)
        for argument in args:
            follows = len(spread) > 1 and spread[-2] == "--concept" and not argument.startswith("-")
            if follows and spare:
                spread.append("--concept")
                spare -= 1
            spread.append(argument)
        return super().parse_args(ctx, spread)


def scan(
    source: options.SourceArgument,
    data: dataset_options.DataArgument,
    out: Annotated[Path, typer.Option(help="The results' folder. A scan that is already there is resumed.")],
    concept: Annotated[
        list[str] | None, typer.Option(metavar="WORD...", help="Words to look for, or phrases in quotes.")
    ] = None,
    concept_file: options.ConceptsOption = None,
    max_rank: Annotated[int, typer.Option(min=1, help="A word of one token is a hit if it ranks this high.")] = 10,
    threshold: Annotated[
        float, typer.Option(help="Any other concept is a hit at this score, unless it has its own.")
    ] = DEFAULT_THRESHOLD,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Copy this column into the results; repeatable.")
    ] = None,
    context: Annotated[
        int | None,
        typer.Option(
            min=0, max=1000, help="How many tokens to save on each side of a hit.", show_default=str(_CONTEXT_TOKENS)
        ),
    ] = None,
    sites: options.SitesOption = None,
    modes: options.ModesOption = "jacobian,logit",
    lens_name: options.LensOption = None,
    roles: dataset_options.RolesOption = None,
    position_0: dataset_options.Position0Option = None,
    shard: dataset_options.ShardOption = "0/1",
    corpus_format: dataset_options.FormatOption = "auto",
    column: dataset_options.ColumnOption = None,
    ray: dataset_options.RayOption = None,
    workers: dataset_options.WorkersOption = None,
    provider: options.ProviderOption = "auto",
    device_id: options.DeviceIdOption = 0,
    threads: options.ThreadsOption = None,
    decoder: options.DecoderOption = "auto",
    low_memory: options.LowMemoryOption = None,
) -> None:
    """Find where concepts show in a dataset, and write the hits and each record's best as Parquet."""
    arrow()
    words = list(dict.fromkeys(word.strip() for word in concept or []))
    entries = _entries(concept_file, words, threshold)
    wanted = _roles(dataset_options.roles_of(roles), words, entries)
    dataset = dataset_options.dataset_of(data, corpus_format, column, shard, tuple(dict.fromkeys(keep or [])))
    keeping = KeptCollector(dataset.path, dataset.keep)
    total = dataset.survey(wanted, keeping.add)
    kept = keeping.columns(OWN_COLUMNS)
    # A scan goes on as it began, and one of format 1 began with position 0 and no context.
    began = stored_task(out, Search)
    if position_0 is None:
        position_0 = began is not None and began.position_0
    if context is None:
        context = _CONTEXT_TOKENS if began is None else began.context
    plan = partial(
        _plan,
        words=words,
        entries=entries,
        threshold=threshold,
        choices={"max_rank": max_rank, "roles": wanted, "position_0": position_0, "context": context, "keep": kept},
        fields={"sites": None if sites is None else parse_blocks(sites), "modes": modes, "lens": lens_name},
    )
    opening: dict[str, Any] = {"provider": provider, "device_id": device_id, "threads": threads}
    opening |= {"decoder": decoder, "low_memory": low_memory}
    with opened_engines(source, opening, ray, workers) as engines:
        search, digest = engines.run(plan)
        folder = scanning.scan(dataset, total, search, digest, partial(engines.read, search, digest, total), out)
    print(*map(printable, _lines(folder, search, out)), sep="\n")


def _entries(path: Path | None, words: list[str], threshold: float) -> list[ConceptEntry]:
    """A file's concepts, each with its threshold. A scan has no use for their actions."""
    if path is None and not words:
        raise InvalidRequest("give --concept WORD..., or --concepts FILE")
    if not math.isfinite(threshold):
        raise InvalidRequest("--threshold must be finite")
    entries = read_concepts(path) if path else []
    if twice := [entry.concept.name for entry in entries if entry.concept.name in words]:
        raise InvalidRequest(f"{brief(twice[0])} is both a --concept and a concept of {path}; leave out one")
    return [
        ConceptEntry(entry.concept, entry.roles, threshold if entry.threshold is None else entry.threshold)
        for entry in entries
    ]


def _roles(given: list[str] | None, words: list[str], entries: list[ConceptEntry]) -> list[str] | None:
    """Those that are read. Without --roles, they are the concepts' own, if every concept names some."""
    if not given:
        everything = words or any(entry.roles is None for entry in entries)
        return None if everything else sorted({role for entry in entries for role in entry.roles or []})
    for entry in entries:
        if entry.roles is not None and not set(given) & set(entry.roles):
            raise InvalidRequest(f"concept {brief(entry.concept.name)} has none of its roles among the --roles")
    return given


def _plan(
    lens: lensport.Lens,
    *,
    words: list[str],
    entries: list[ConceptEntry],
    threshold: float,
    choices: dict[str, Any],
    fields: dict[str, Any],
) -> tuple[Search, str | None]:
    """A first request settles the sites and the lens, so that a bad setting is never blamed on the records."""
    ranked = {word: ids for word in words if (ids := spellings_of(lens, word))}
    phrases = [ConceptEntry(Concept(word, [word]), threshold=threshold) for word in words if word not in ranked]
    pins, scored = sorted({token_id for ids in ranked.values() for token_id in ids}), phrases + entries
    concepts = [entry.concept for entry in scored]
    grid = lens.analyze("a", pinned_token_ids=pins, concepts=concepts or None, max_new_tokens=0, **fields).collect()
    meta = grid.meta
    if scored and meta.concepts is None:
        raise LensportError("this server can't score phrases or a concept file; upgrade it")
    for number, concept in enumerate(concepts):
        if np.isnan(grid.concepts[..., number]).all():
            raise InvalidRequest(f"concept {brief(concept.name)} has none of its sites among those that are read")
    search = Search(concepts=ranked, scored=scored, sites=meta.sites, modes=meta.modes, lens=meta.lens, **choices)
    return search, meta.bundle_digest


def _lines(folder: ScanFolder, search: Search, out: Path) -> list[str]:
    tally = folder.tally()
    lines = [f"{tally.read} records read, {tally.skipped.total()} skipped, {folder.count(HITS)} hits, in {out}"]
    lines += [f"  {count} skipped: {reason}" for reason, count in tally.skipped.most_common(_REASONS_SHOWN)]
    if search.concepts:
        found = records_within_rank(search, folder)
        rows = {concept: [found[concept, mode] for mode in search.modes] for concept in search.concepts}
        lines += _table(f"Records with a rank of {search.max_rank} or better", search.modes, rows)
    if search.scored:
        reached = records_at_threshold(search, folder)
        thresholds = {entry.concept.name: f"{entry.threshold:.4g}" for entry in search.scored}
        counts = {name: [text, reached[name, True], reached[name, False]] for name, text in thresholds.items()}
        lines += _table("Records by their best score", ["threshold", "reached", "below"], counts)
    return lines


def _table(title: str, header: Sequence[str], rows: Mapping[str, Sequence[object]]) -> list[str]:
    labelled = [(title, header), *((f"  {name}", cells) for name, cells in rows.items())]
    width = 8 + max(32, *(len(name) + 2 for name in rows))
    return [label.ljust(width) + "".join(f"{cell:>10}" for cell in cells) for label, cells in labelled]
