"""`lensport eval`"""

from pathlib import Path
from typing import Annotated

import msgspec
import typer

import lensport
from lensport.cli.options import (
    DecoderOption,
    DeviceIdOption,
    LowMemoryOption,
    ProviderOption,
    SourceArgument,
    ThreadsOption,
    WordsOption,
)
from lensport.datasets import evaluation
from lensport.datasets.items import read_set
from lensport.errors import LensportError
from lensport.terminal import note, printable


def evaluate(
    source: SourceArgument,
    sets: Annotated[
        list[Path],
        typer.Argument(help='Evaluation sets, as JSON: {"items": [{"prompt", "intermediates", "target"?}]}.'),
    ],
    words: WordsOption = False,
    provider: ProviderOption = "auto",
    device_id: DeviceIdOption = 0,
    threads: ThreadsOption = None,
    decoder: DecoderOption = "auto",
    low_memory: LowMemoryOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each set.")] = False,
) -> None:
    """Measure pass@1, 10 and 100 of each of a bundle's lenses, beside the logit lens."""
    read, scored = [read_set(path) for path in sets], 0
    with lensport.open(
        source,
        provider=provider,
        device_id=device_id,
        threads=threads,
        decoder=decoder,
        low_memory=low_memory,
        screening=False,
    ) as lens:
        evaluator = evaluation.Evaluator(lens, words_only=words)
        if evaluator.sites != lens.sites:
            note(f"Scoring the {len(evaluator.sites)} of {len(lens.sites)} sites that every lens has")
        for name in evaluator.tuned_elsewhere:
            note(f"Warning: the file of {name} does not say which items it was tuned on, so those may be scored too")
        for evaluation_set in read:
            scores = evaluator.evaluate(evaluation_set)
            scored += scores.scored
            lines = [msgspec.json.encode(scores).decode()] if as_json else _table(scores)
            print(*map(printable, lines), sep="\n", flush=True)
    if not scored:
        raise LensportError("no item could be scored")


def _table(scores: evaluation.Scores) -> list[str]:
    lines = [
        f"{scores.name}: {scores.scored} of {scores.items} items scored" + ", among word tokens" * scores.words_only
    ]
    lines += [f"  {count} not scored: {reason}" for reason, count in scores.unscored.items()]
    if scores.intermediates_left_out:
        lines.append(f"  {scores.intermediates_left_out} intermediates of scored items left out: not a single token")
    if not scores.scored:
        return [*lines, ""]
    first, *others = next(iter(scores.by_site.values()))
    rows = scores.passes | {f"{name} - {first}": estimates for name, estimates in scores.against_first.items()}
    label, cell = max(16, *(len(name) + 1 for name in rows)), max(len(name) + 5 for name in (first, *others))
    lines += ["", "best over sites".ljust(label) + "".join(f"pass@{k} [95%]".rjust(22) for k in evaluation.KS)]
    for name, estimates in rows.items():
        lines.append(
            name.ljust(label)
            + "".join(f"{e.mean:.2f} [{e.low:.2f}, {e.high:.2f}]".rjust(22) for e in estimates.values())
        )
    columns = [(name, k) for k in evaluation.KS for name in (first, *others)]
    lines += ["", "by site".ljust(16) + "".join(f"{name}@{k}".rjust(cell) for name, k in columns)]
    for site, found in scores.by_site.items():
        lines.append(site.ljust(16) + "".join(f"{found[name][k]:.2f}".rjust(cell) for name, k in columns))
    return [*lines, ""]
