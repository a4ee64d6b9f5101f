"""The exporter's subcommands. They import torch only when run, so `lensport --help` works without it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from lensport.bundle.sites import parse_blocks
from lensport.errors import LensportError, writing_to
from lensport.terminal import note, printable
from lensport_exporter.recipes import read_recipe
from lensport_schemas.recipe import (
    Centering,
    CorpusFormat,
    Estimator,
    FitPrecision,
    FitSettings,
    Precision,
    Quantization,
)

_DEFAULT = FitSettings()
_FIT_FIELDS = {name: name for name in FitSettings.__struct_fields__} | {"dtype": "fit_dtype"}


def _fit_option(text: str, default: object = False, **options: Any) -> Any:
    return typer.Option(help=text, show_default=default is not False and str(default), **options)


Model = Annotated[
    str, typer.Argument(help="A Hub id, a model's folder, a RECIPE.toml or a bundle's lens-manifest.json.")
]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit; it is pinned to a commit.")]
BaseRevision = Annotated[str | None, typer.Option(help="For an adapter: its base model's revision.")]
AddBos = Annotated[bool | None, typer.Option("--add-bos", help="Start prompts with the BOS, if the tokenizer doesn't.")]
Corpus = Annotated[str | None, _fit_option("Text, JSON Lines, JSON, CSV or Parquet.", "sampled from the model")]
Format = Annotated[CorpusFormat | None, _fit_option("How to read the corpus.", _DEFAULT.corpus_format)]
Column = Annotated[str | None, _fit_option("The corpus's column or field.", "text")]
Prompts = Annotated[int | None, _fit_option("How many prompts to use.", _DEFAULT.prompts, min=1)]
MaxSeqLen = Annotated[int | None, _fit_option("Cut each prompt to this many tokens.", _DEFAULT.max_seq_len, min=2)]
SkipFirst = Annotated[int | None, _fit_option("Leading positions to leave out.", _DEFAULT.skip_first, min=0)]
Seed = Annotated[int | None, _fit_option("For sampled prompts and random signs.", _DEFAULT.seed, min=0)]
Sites = Annotated[str | None, _fit_option("Blocks, such as 4,8-11. The last is always kept.", "all")]
EstimatorOption = Annotated[Estimator | None, _fit_option("Which average of the Jacobian.", _DEFAULT.estimator)]
CenteringOption = Annotated[Centering | None, _fit_option("Whether to transport around the means.", _DEFAULT.centering)]
Device = Annotated[str | None, _fit_option("auto, cpu, cuda or cuda:N.", _DEFAULT.device)]
FitDtype = Annotated[FitPrecision | None, _fit_option("Of the passes; sums stay float32.", _DEFAULT.dtype)]
FitDtypeOrDtype = Annotated[
    FitPrecision | None,
    typer.Option("--fit-dtype", "--dtype", help="Of the passes; sums stay float32."),
]
BatchSize = Annotated[int | None, _fit_option("Rows of J in one backward pass.", "what fits the memory", min=1)]
Threads = Annotated[int | None, _fit_option("CPU threads.", "PyTorch's choice", min=1)]


def export(
    context: typer.Context,
    model: Model,
    out: Annotated[Path, typer.Option(help="The bundle's folder.")],
    revision: Revision = None,
    base_revision: BaseRevision = None,
    lens: Annotated[
        str | None,
        typer.Option(help="Instead of a fit: a lens folder, a .pt, owner/repo@revision/path or neuronpedia."),
    ] = None,
    dtype: Annotated[
        Precision | None, typer.Option(help="Of the weights; CUDA's fast path needs 16 bits.", show_default="float32")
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
    sites: Sites = None,
    estimator: EstimatorOption = None,
    centering: CenteringOption = None,
    device: Device = None,
    fit_dtype: FitDtype = None,
    batch_size: BatchSize = None,
    threads: Threads = None,
) -> None:
    """Export a model and its Jacobian lens as a validated ONNX bundle, and print its digest."""
    options = {
        "revision": revision,
        "base_revision": base_revision,
        "lens": lens,
        "dtype": dtype,
        "quantize": quantize,
        "add_bos": add_bos,
    }
    recipe = read_recipe(model, options, _fit_options(context))
    with _export_extra():
        from lensport_exporter import pipeline
    digest = pipeline.export(recipe, out)
    note(f"Wrote {out}; serve it with: lensport serve {out}")
    print(digest)


def fit(
    context: typer.Context,
    model: Model,
    out: Annotated[Path, typer.Option(help="The lens folder. A fit that is already there is resumed or extended.")],
    revision: Revision = None,
    base_revision: BaseRevision = None,
    add_bos: AddBos = None,
    corpus: Corpus = None,
    corpus_format: Format = None,
    column: Column = None,
    prompts: Prompts = None,
    max_seq_len: MaxSeqLen = None,
    skip_first: SkipFirst = None,
    seed: Seed = None,
    sites: Sites = None,
    estimator: EstimatorOption = None,
    centering: CenteringOption = None,
    device: Device = None,
    fit_dtype: FitDtypeOrDtype = None,
    batch_size: BatchSize = None,
    threads: Threads = None,
) -> None:
    """Fit a Jacobian lens into a folder that `export --lens` takes."""
    recipe = read_recipe(
        model, {"revision": revision, "base_revision": base_revision, "add_bos": add_bos}, _fit_options(context)
    )
    with _export_extra():
        from lensport_exporter import pipeline
    if pipeline.fit(recipe, out):
        print(printable(str(out)))


def save_pt(
    lens: Annotated[Path, typer.Argument(help="A lens folder or a bundle.", exists=True, file_okay=False)],
    out: Annotated[Path, typer.Option(help="The .pt file to write.", dir_okay=False)],
) -> None:
    """Save a lens as a .pt file that anthropics/jacobian-lens loads."""
    with _export_extra():
        from lensport_exporter.lenses.formats import read_stored, write_pt
    stored = read_stored(lens)
    if len(stored.transports) < 2:
        raise LensportError(f"{lens} has only the last block, which the .pt format leaves out")
    if stored.target_mean is not None:
        note("Warning: the .pt format has no centering, so this saves J without its means")
    with writing_to(out):
        write_pt(stored, out)
    print(printable(str(out)))


def _fit_options(context: typer.Context) -> dict[str, Any]:
    options = {field: context.params[name] for field, name in _FIT_FIELDS.items()}
    return options | {"sites": None if options["sites"] is None else parse_blocks(options["sites"])}


@contextmanager
def _export_extra() -> Iterator[None]:
    for name, value in (("TRANSFORMERS_VERBOSITY", "error"), ("HF_HUB_DISABLE_TELEMETRY", "1")):
        os.environ.setdefault(name, value)
    try:
        yield
    except ModuleNotFoundError as error:
        raise LensportError(f"this command needs {error.name}: pip install 'lensport[export]'") from error
