"""The exporter's subcommands."""

from pathlib import Path
from typing import Annotated, Any

import typer

from lensport.errors import LensportError, writing_to
from lensport.terminal import note, printable
from lensport_exporter import api
from lensport_schemas.recipe import (
    Centering,
    CorpusFormat,
    Estimator,
    FitPrecision,
    FitSettings,
    Method,
    Precision,
    Quantization,
)

_DEFAULT = FitSettings()


def _fit_option(text: str, default: object = False, **options: Any) -> Any:
    return typer.Option(help=text, show_default=default is not False and str(default), **options)


Model = Annotated[
    str, typer.Argument(help="A Hub id, a model's folder, a RECIPE.toml or a bundle's lens-manifest.json.")
]
Revision = Annotated[str | None, typer.Option(help="The model's branch, tag or commit on the Hub.")]
Base = Annotated[str | None, typer.Option(help="For an adapter: its base model, in place of the one that it names.")]
BaseRevision = Annotated[str | None, typer.Option(help="For an adapter: its base model's revision.")]
AddBos = Annotated[
    bool | None,
    typer.Option(
        help="Start prompts with the BOS, if the tokenizer doesn't.", show_default="as the first lens was fitted"
    ),
]
AllowOtherModel = Annotated[
    bool | None, typer.Option("--allow-other-model", help="Accept a lens of another model, such as a fine-tune's base.")
]
MethodOption = Annotated[
    Method | None,
    _fit_option(
        "Which lens to fit. relevance is the R-lens, jpp is J++, and mean-field is a quick approximation.",
        _DEFAULT.method,
    ),
]
TargetBlock = Annotated[int | None, _fit_option("Carry residuals to this block's output.", "the last", min=0)]
TuneOn = Annotated[list[str] | None, _fit_option("For jpp: tune on a fifth of this evaluation set; repeatable.")]
ClusterPrompts = Annotated[
    int | None, _fit_option("For jpp: how many prompts to find clusters in.", _DEFAULT.cluster_prompts, min=1)
]
Corpus = Annotated[
    str | None, _fit_option("A file of texts or chats to fit on: text, JSON, CSV or Parquet.", "sampled from the model")
]
Format = Annotated[
    CorpusFormat | None, _fit_option("The corpus's format; auto goes by its suffix.", _DEFAULT.corpus_format)
]
Column = Annotated[str | None, _fit_option("The corpus's column or field.", "text")]
Prompts = Annotated[int | None, _fit_option("How many prompts to use.", _DEFAULT.prompts, min=1)]
MaxSeqLen = Annotated[int | None, _fit_option("Cut each prompt to this many tokens.", _DEFAULT.max_seq_len, min=2)]
SkipFirst = Annotated[
    int | None, _fit_option("Leave out this many positions at each prompt's start.", _DEFAULT.skip_first, min=0)
]
Seed = Annotated[int | None, _fit_option("The seed for sampled prompts and random signs.", _DEFAULT.seed, min=0)]
SitesOption = Annotated[str | None, _fit_option("The blocks to fit, such as 4,8-11. The last is always kept.", "all")]
EstimatorOption = Annotated[
    Estimator | None,
    _fit_option("Sum the effect on all later positions, or keep only the same position's.", _DEFAULT.estimator),
]
CenteringOption = Annotated[
    Centering | None, _fit_option("affine applies the lens around the residuals' means.", _DEFAULT.centering)
]
Device = Annotated[str | None, _fit_option("Where to fit: auto, cpu, cuda or cuda:N.", _DEFAULT.device)]
FitDtype = Annotated[FitPrecision | None, _fit_option("The precision of the fit. Sums stay float32.", _DEFAULT.dtype)]
FitDtypeOrDtype = Annotated[
    FitPrecision | None,
    typer.Option("--fit-dtype", "--dtype", help="The precision of the fit. Sums stay float32."),
]
BatchSize = Annotated[
    int | None, _fit_option("How many rows of J go through one backward pass.", "what fits the memory", min=1)
]
Threads = Annotated[int | None, _fit_option("How many CPU threads to use.", "PyTorch's choice", min=1)]


def export(
    context: typer.Context,
    model: Model,
    out: Annotated[Path, typer.Option(help="The folder to write the bundle to.")],
    revision: Revision = None,
    base: Base = None,
    base_revision: BaseRevision = None,
    lens: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]SOURCE",
            help="Use this lens and fit none: a file, a folder, owner/repo@revision/path, neuronpedia or "
            "tuned-lens; repeatable.",
        ),
    ] = None,
    allow_other_model: AllowOtherModel = None,
    dtype: Annotated[
        Precision | None,
        typer.Option(
            help="The weights' precision. Choose bfloat16 for CUDA, and float16 for WebGPU.", show_default="float32"
        ),
    ] = None,
    quantize: Annotated[Quantization | None, typer.Option(help="Store the blocks' weights as integers.")] = None,
    add_bos: AddBos = None,
    corpus: Corpus = None,
    corpus_format: Format = None,
    column: Column = None,
    prompts: Prompts = None,
    max_seq_len: MaxSeqLen = None,
    skip_first: SkipFirst = None,
    seed: Seed = None,
    sites: SitesOption = None,
    method: MethodOption = None,
    target_block: TargetBlock = None,
    tune_on: TuneOn = None,
    cluster_prompts: ClusterPrompts = None,
    estimator: EstimatorOption = None,
    centering: CenteringOption = None,
    device: Device = None,
    fit_dtype: FitDtype = None,
    batch_size: BatchSize = None,
    threads: Threads = None,
) -> None:
    """Export a model and its Jacobian lens as a validated ONNX bundle, and print its digest."""
    digest = api.export(**context.params)
    note(f"Wrote {out}; serve it with: lensport serve {out}")
    print(digest)


def fit(
    context: typer.Context,
    model: Model,
    out: Annotated[Path, typer.Option(help="The lens folder. A fit that is already there is resumed or extended.")],
    revision: Revision = None,
    base: Base = None,
    base_revision: BaseRevision = None,
    add_bos: AddBos = None,
    corpus: Corpus = None,
    corpus_format: Format = None,
    column: Column = None,
    prompts: Prompts = None,
    max_seq_len: MaxSeqLen = None,
    skip_first: SkipFirst = None,
    seed: Seed = None,
    sites: SitesOption = None,
    method: MethodOption = None,
    target_block: TargetBlock = None,
    tune_on: TuneOn = None,
    cluster_prompts: ClusterPrompts = None,
    estimator: EstimatorOption = None,
    centering: CenteringOption = None,
    device: Device = None,
    fit_dtype: FitDtypeOrDtype = None,
    batch_size: BatchSize = None,
    threads: Threads = None,
) -> None:
    """Fit a Jacobian lens into a folder that `export --lens` takes."""
    if api.fit(**context.params):
        print(printable(str(out)))


def add_lens(
    context: typer.Context,
    bundle: Annotated[str, typer.Argument(help="A bundle's folder, or owner/repo@revision on the Hub.")],
    out: Annotated[Path, typer.Option(help="The new bundle's folder.")],
    lenses: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME=SOURCE]...", help="Stored lenses to add, written as for `export --lens`."),
    ] = None,
    method: Annotated[Method | None, typer.Option(help="Fit a lens by this method, and add it.")] = None,
    name: Annotated[str | None, _fit_option("What to call the fitted lens.", "its method")] = None,
    model: Annotated[
        str | None, _fit_option("Where the bundle's model is, if it came from a local folder.", "on the Hub")
    ] = None,
    base: Base = None,
    corpus: Corpus = None,
    corpus_format: Format = None,
    column: Column = None,
    prompts: Prompts = None,
    max_seq_len: MaxSeqLen = None,
    skip_first: SkipFirst = None,
    seed: Seed = None,
    target_block: TargetBlock = None,
    tune_on: TuneOn = None,
    cluster_prompts: ClusterPrompts = None,
    estimator: EstimatorOption = None,
    centering: CenteringOption = None,
    device: Device = None,
    fit_dtype: FitDtype = None,
    batch_size: BatchSize = None,
    allow_other_model: AllowOtherModel = None,
    threads: Threads = None,
) -> None:
    """Make a bundle with more lenses, without tracing its model again, and print its digest."""
    digest = api.add_lens(**context.params)
    note(f"Wrote {out}; serve it with: lensport serve {out}")
    print(digest)


def merge_lenses(
    lenses: Annotated[
        list[Path], typer.Argument(help="Lenses of one model and method, fitted on different prompts.", exists=True)
    ],
    out: Annotated[Path, typer.Option(help="The merged lens's folder.")],
) -> None:
    """Average lenses that were fitted apart, weighted by their prompts."""
    with api.export_extra():
        from lensport_exporter import pipeline
    pipeline.merge(lenses, out)
    print(printable(str(out)))


def save_pt(
    lens: Annotated[Path, typer.Argument(help="A lens folder or a bundle.", exists=True, file_okay=False)],
    out: Annotated[Path, typer.Option(help="The .pt file to write.", dir_okay=False)],
) -> None:
    """Save a lens as a .pt file that anthropics/jacobian-lens loads."""
    with api.export_extra():
        from lensport_exporter.lenses.formats import read_stored
        from lensport_exporter.lenses.pickled import write_pt
    stored = read_stored(lens)
    if len(stored.transports) < 2:
        raise LensportError(f"{lens} has only the last block, which the .pt format leaves out")
    if stored.target_mean is not None:
        note("Warning: the .pt format has no centering, so this saves J without its means")
    with writing_to(out):
        write_pt(stored, out)
    print(printable(str(out)))
