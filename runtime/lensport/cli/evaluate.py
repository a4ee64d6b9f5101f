"""`lensport eval`"""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from lensport.bundle.folder import open_bundle
from lensport.cli.options import BundleArgument, DeviceIdOption, ProviderOption
from lensport.datasets import evaluation
from lensport.errors import LensportError
from lensport.service.limits import NO_LIMITS
from lensport.service.service import EngineOptions, start_service
from lensport.terminal import note, printable
from lensport_schemas.requests import MODES


def evaluate(
    bundle: BundleArgument,
    sets: Annotated[
        list[Path], typer.Argument(help='JSON files: {"items": [{"prompt", "intermediates", "target"?}]}.')
    ],
    provider: ProviderOption = "auto",
    device_id: DeviceIdOption = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each set.")] = False,
) -> None:
    """Measure pass@1, 10 and 100 of the Jacobian lens beside the logit lens."""
    read, scored = [evaluation.read_set(path) for path in sets], 0
    options = EngineOptions(provider=provider, device_id=device_id, screening=False, max_running=2)
    service = start_service(open_bundle(bundle), NO_LIMITS, options)
    for warning in service.warnings:
        note(f"Warning: {warning}")
    with closing(service.engine):
        for evaluation_set in read:
            scores = evaluation.evaluate(service, evaluation_set)
            scored += scores.scored
            lines = [msgspec.json.encode(scores).decode()] if as_json else _table(scores)
            print(*map(printable, lines), sep="\n", flush=True)
    if not scored:
        raise LensportError("no item could be scored")


def _table(scores: evaluation.Scores) -> list[str]:
    lines = [f"{scores.name}: {scores.scored} of {scores.items} items scored"]
    lines += [f"  {count} not scored: {reason}" for reason, count in scores.unscored.items()]
    if scores.intermediates_left_out:
        lines.append(f"  {scores.intermediates_left_out} intermediates of scored items left out: not a single token")
    if not scores.scored:
        return [*lines, ""]
    lines += ["", f"{'best over sites':<16}" + "".join(f"{f'pass@{k} [95%]':>22}" for k in evaluation.KS)]
    for name, estimates in scores.passes.items():
        lines.append(
            f"{name:<16}" + "".join(f"{f'{e.mean:.2f} [{e.low:.2f}, {e.high:.2f}]':>22}" for e in estimates.values())
        )
    lines += [
        "",
        f"{'by site':<16}" + "".join(f"{f'{mode}@{k}':>13}" for k in evaluation.KS for mode in MODES),
    ]
    for site, modes in scores.by_site.items():
        lines.append(f"{site:<16}" + "".join(f"{modes[mode][k]:>13.2f}" for k in evaluation.KS for mode in MODES))
    return [*lines, ""]
