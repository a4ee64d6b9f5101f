"""Everything that decides a bundle's bytes: a `RECIPE.toml`, and the same again in the manifest."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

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
    """`corpus` None samples prompts from the model; `sites` are block indices, None for all.

    `target_block` None is the last. `cluster_prompts` and `tune_on`, which names evaluation sets, are for `jpp`.
    """

    corpus: str | None = None
    corpus_format: CorpusFormat = "auto"
    column: str | None = None
    prompts: Positive = 16
    max_seq_len: Annotated[int, Meta(ge=2)] = 128
    skip_first: Natural = 16
    seed: Natural = 0
    sites: list[Natural] | None = None
    method: Method = "jacobian"
    target_block: Natural | None = None
    cluster_prompts: Positive = 64
    tune_on: list[str] = []
    estimator: Estimator = "future_integrated"
    centering: Centering = "none"
    device: str = "auto"
    dtype: FitPrecision = "float32"
    batch_size: Positive | None = None
    threads: Positive | None = None


class Recipe(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """With a `lens`, nothing is fitted. It and `other_lenses` are written `NAME=SOURCE`, or just `SOURCE`.

    `base` replaces the base model that an adapter names, and `base_revision` pins either. `add_bos` None follows the
    first lens.
    """

    model: str
    revision: str | None = None
    base: str | None = None
    base_revision: str | None = None
    dtype: Precision = "float32"
    quantize: Quantization | None = None
    add_bos: bool | None = None
    lens: str | None = None
    other_lenses: list[str] = []
    allow_other_model: bool = False
    fit: FitSettings = field(default_factory=FitSettings)
