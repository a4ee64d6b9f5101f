"""`lensport audit`"""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import lensport
from lensport.audit.folder import REPORT, AuditFolder
from lensport.audit.passes import ReadingPass
from lensport.bundle.sites import parse_blocks
from lensport.cli import dataset_options, options
from lensport.datasets.engines import opened_engines
from lensport.datasets.kept import KeptCollector
from lensport.errors import InvalidRequest, LensportError, brief
from lensport.outputs.arrow import arrow
from lensport.terminal import note, printable
from lensport_schemas.messages import Meta

if TYPE_CHECKING:
    from lensport.audit.results import Results

_WORDS_SHOWN = 8


def audit(
    source: options.SourceArgument,
    data: dataset_options.DataArgument,
    label: Annotated[str, typer.Option(metavar="COLUMN", help="The column that holds each record's label.")],
    out: Annotated[Path, typer.Option(help="The results' folder. An audit that is already there is resumed.")],
    positive: Annotated[
        str | None,
        typer.Option(
            metavar="LABEL", help="The label to look for.", show_default="true, 1, yes or positive, or else the rarer"
        ),
    ] = None,
    group: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Treat records with the same value in this column as related.")
    ] = None,
    false_alarms: Annotated[
        float, typer.Option(metavar="RATE", help="The share of negative records that may reach a threshold.")
    ] = 0.05,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Copy this column, such as an id, into the results.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The seed for the split and the shuffles.")] = 0,
    max_rank: Annotated[int, typer.Option(min=1, max=256, help="Count a word if it ranks this high.")] = 10,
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
    """Find what tells two labels apart in a dataset, and write a report, a table of words and a concept file."""
    arrow()
    try:
        # Only an audit needs SciPy and scikit-learn, which are slow to import.
        from lensport.audit.labels import LabelCollector
        from lensport.audit.pipeline import SCORE_COLUMNS, Audit
    except ModuleNotFoundError as error:
        raise LensportError("an audit needs SciPy and scikit-learn: pip install 'lensport[scan]'") from error
    if not 0 < false_alarms < 1:
        raise InvalidRequest(f"--false-alarms is a share between 0 and 1, such as 0.05, not {false_alarms}")
    folder, keep = AuditFolder(out), list(dict.fromkeys(keep or []))
    fields = {"sites": None if sites is None else parse_blocks(sites), "modes": modes, "lens": lens_name}
    columns = tuple(name for name in (label, group, *keep) if name is not None)
    dataset = dataset_options.dataset_of(data, corpus_format, column, shard, columns)
    wanted = dataset_options.roles_of(roles)
    labelling = LabelCollector(dataset, label, group, positive)
    keeping = KeptCollector(dataset.path, keep)
    total = dataset.survey(wanted, labelling.add, keeping.add)
    labels = labelling.labels()
    kept = keeping.columns(SCORE_COLUMNS)
    if positive is None:
        note(f"Looking for the label {brief(labels.positive)}; --positive chooses another")
    opening: dict[str, Any] = {"provider": provider, "device_id": device_id, "threads": threads}
    # An audit needs no ranks beyond the top ones, so it can use the screen.
    opening |= {"decoder": decoder, "low_memory": low_memory, "screening": True}
    with opened_engines(source, opening, ray, workers) as engines:
        meta = engines.run(partial(_first_request, top_k=max_rank, **fields))
        reading = ReadingPass(
            sites=meta.sites,
            modes=sorted(meta.modes),
            lens=meta.lens,
            max_rank=max_rank,
            roles=wanted,
            position_0=bool(position_0),
        )
        results = Audit(
            dataset=dataset,
            total=total,
            labels=labels,
            reading=reading,
            meta=meta,
            keep=kept,
            false_alarms=false_alarms,
            seed=seed,
            folder=folder,
        ).run(engines)
    waiting = [f"Shard {shard} is read. The last shard to finish in {out} will write the report."]
    print(*map(printable, waiting if results is None else _lines(results, out)), sep="\n")


def _first_request(lens: lensport.Lens, /, **fields: Any) -> Meta:
    """It settles the sites and the lens, so that a bad setting is never blamed on the records."""
    serving = lens.manifest.get("lensport", {}).get("serving")
    if serving and not serving.get("limits", {}).get("max_concepts"):
        raise LensportError("this server scores no concepts, which an audit needs; upgrade it, or give the bundle")
    return lens.analyze(input_token_ids=[lens.tokenize("a")[-1].id], max_new_tokens=0, **fields).collect().meta


def _lines(results: "Results", out: Path) -> list[str]:
    counts, held_out = results.records, results.held_out.positive + results.held_out.negative
    lines = [
        f"{counts.positive} records of {brief(results.positive)} and {counts.negative} of {brief(results.negative)}"
    ]
    lines += [f"  {count} left out: {reason}" for reason, count in results.left_out.items()]
    lines += ["", results.verdict(), *results.cautions(), ""]
    lines.append(f"{results.words_found} of {results.words_tried} words tell the labels apart")
    for word in results.words[: min(results.words_found, _WORDS_SHOWN)]:
        rates = f"{word.positive_rate:>4.0%} against {word.negative_rate:>4.0%}"
        lines.append(f"  {word.word:<20}{rates}, corrected p {word.p_corrected:.3f}, best at {word.site}")
    lines += ["", f"AUROC on {held_out} held-out records, with 95% intervals"]
    lines += [f"  {name:<30}{estimate}" for name, estimate in results.aurocs().items()]
    return [*lines, "", f"The report is {out / REPORT}"]
