"""Everything that decides a bundle's bytes: a `RECIPE.toml`, and the same again in the manifest."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from lensport_schemas.descriptions import doc
from lensport_schemas.requests import Natural, Positive

Method = Literal["jacobian", "relevance", "jpp", "mean-field", "mean-field-relevance"]
MEAN_FIELD_METHODS = ("mean-field", "mean-field-relevance")
Estimator = Literal["future_integrated", "same_position"]
Centering = Literal["none", "affine"]
Precision = Literal["float32", "float16", "bfloat16"]
Quantization = Literal["int8", "int4"]
FitPrecision = Literal["float32", "bfloat16"]
CorpusFormat = Literal["auto", "lines", "paragraphs", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "eval"]


class FitSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How a lens is fitted. In a recipe file, this is the `[fit]` table."""

    corpus: Annotated[
        str | None, doc("A file of texts or chats to fit on. By default, the model writes the prompts itself.")
    ] = None
    corpus_format: Annotated[CorpusFormat, doc("How to read the corpus. `auto` goes by the file's suffix.")] = "auto"
    column: Annotated[str | None, doc("The corpus's column or field that holds the text or the chat.")] = None
    prompts: Annotated[Positive, doc("How many prompts to use, from the start of the corpus.")] = 16
    max_seq_len: Annotated[int, Meta(ge=2), doc("Each prompt is cut to this many tokens.")] = 128
    skip_first: Annotated[
        Natural, doc("How many positions at the start of each prompt are left out of the average.")
    ] = 16
    seed: Annotated[Natural, doc("The seed for sampled prompts and random signs.")] = 0
    sites: Annotated[
        list[Natural] | None, doc("The numbers of the blocks to fit. The default is all, and the last is always kept.")
    ] = None
    method: Annotated[
        Method,
        doc(
            "Which lens to fit. `relevance` is the R-lens, `jpp` is J++, and the mean-field methods are quick "
            "approximations."
        ),
    ] = "jacobian"
    target_block: Annotated[
        Natural | None, doc("The block to whose output J carries a residual. The default is the last.")
    ] = None
    cluster_prompts: Annotated[Positive, doc("For `jpp`, how many prompts to find the clusters in.")] = 64
    tune_on: Annotated[list[str], doc("For `jpp`, the files of the evaluation sets that tune its weights.")] = []
    estimator: Annotated[
        Estimator,
        doc("Whether J sums the effect on the present and all later positions, or keeps only the present one."),
    ] = "future_integrated"
    centering: Annotated[
        Centering,
        doc("`affine` applies J around the residuals' means, and `none` around zero."),
    ] = "none"
    device: Annotated[str, doc("Where the fit runs: `auto`, `cpu`, `cuda` or `cuda:N`.")] = "auto"
    dtype: Annotated[FitPrecision, doc("The precision of the fit's passes. Sums are always float32.")] = "float32"
    batch_size: Annotated[
        Positive | None, doc("How many rows of J go through one backward pass. The default is what fits the memory.")
    ] = None
    threads: Annotated[Positive | None, doc("How many CPU threads to use. The default is PyTorch's choice.")] = None


class Recipe(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The options of an export. A recipe file holds them as TOML, and a manifest records them."""

    model: Annotated[str, doc("The model or adapter, as a Hub id or a folder.")]
    revision: Annotated[str | None, doc("The model's branch, tag or commit. The default is the main branch.")] = None
    base: Annotated[
        str | None, doc("For an adapter, the model to merge it into, in place of the one that it names.")
    ] = None
    base_revision: Annotated[str | None, doc("For an adapter, its base model's branch, tag or commit.")] = None
    dtype: Annotated[Precision, doc("The precision in which the weights are stored.")] = "float32"
    quantize: Annotated[Quantization | None, doc("Store the blocks' matrices as integers of this size.")] = None
    add_bos: Annotated[
        bool | None,
        doc(
            "Whether prompts start with the BOS token, if the tokenizer adds none. The default follows the first lens."
        ),
    ] = None
    lens: Annotated[
        str | None, doc("A stored or published lens, as `SOURCE` or `NAME=SOURCE`. With one, nothing is fitted.")
    ] = None
    other_lenses: Annotated[list[str], doc("Further lenses for the bundle, written as `lens` is.")] = []
    allow_other_model: Annotated[
        bool, doc("Accept a lens that was fitted on another model, such as a fine-tune's base.")
    ] = False
    fit: Annotated[FitSettings, doc("How to fit a lens, if none is given.")] = field(default_factory=FitSettings)
