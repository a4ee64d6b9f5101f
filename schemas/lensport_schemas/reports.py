"""The measured files of a lens or bundle: `fit-report.json`, `validation.json` and `fixtures/golden.json`."""

from typing import Annotated, Literal

from msgspec import Struct

from lensport_schemas.descriptions import doc
from lensport_schemas.manifest import Status
from lensport_schemas.messages import TopToken
from lensport_schemas.recipe import Centering, Estimator, Precision
from lensport_schemas.requests import ChatMessage


class CorpusInfo(Struct, frozen=True, kw_only=True):
    """The prompts that a lens was fitted on."""

    source: Annotated[str, doc("The corpus's file name, or a note that the model wrote the prompts.")]
    fingerprint: Annotated[str, doc("The hash of the prompts' token ids, so it does not depend on the file's format.")]
    prompts: Annotated[int, doc("How many prompts were read, including any that were skipped.")]
    valid_positions: Annotated[int, doc("How many positions entered the average, over all the prompts.")]


class Fitting(Struct, frozen=True, kw_only=True):
    """The model and the settings of a fit."""

    model: Annotated[str, doc("The model's Hub id, or its folder's name.")]
    revision: Annotated[str, doc("The model's commit.")]
    weights_fingerprint: Annotated[str, doc("The hash of the model's weights.")]
    depth: Annotated[int, doc("How many blocks the model has.")]
    width: Annotated[int, doc("The length of a residual.")]
    sites: Annotated[list[int], doc("The numbers of the fitted blocks, in the order of `transports.safetensors`.")]
    n_prompts: Annotated[int, doc("How many prompts entered the average.")]
    max_seq_len: Annotated[int, doc("Each prompt was cut to this many tokens.")]
    skip_first_positions: Annotated[int, doc("How many positions at the start of each prompt were left out.")]
    seed: Annotated[int, doc("The seed for sampled prompts and random signs.")]
    add_bos: Annotated[bool, doc("Whether lensport put a BOS token before each prompt.")]
    centering: Annotated[Centering, doc("Whether J applies around the residuals' means.")]
    device: Annotated[str, doc("The kind of device that the fit ran on.")]
    dtype: Annotated[str, doc("The precision of the fit's passes.")]
    batch_size: Annotated[int, doc("The size of the fit's batches.")]
    threads: Annotated[int, doc("How many CPU threads the fit used.")]
    libraries: Annotated[dict[str, str], doc("The version of each library that the fit used.")]


class SkippedPrompt(Struct, frozen=True):
    """A prompt that did not enter the fit."""

    index: Annotated[int, doc("The prompt's place among the prompts, from 0.")]
    tokens: Annotated[int, doc("How many tokens it has.")]
    reason: Annotated[str, doc("Why it was skipped.")]


class Agreement(Struct, frozen=True):
    """How well J of the even prompts agrees with J of the odd ones, at one site."""

    site: Annotated[str, doc("The site's name.")]
    cosine: Annotated[float, doc("The cosine between the two matrices.")]
    relative_error: Annotated[float, doc("The estimated error of their mean, as a share of its norm.")]


class Tuning(Struct, frozen=True):
    """How J++ weighs the clusters of one site."""

    site: Annotated[str, doc("The site's name.")]
    cluster_sizes: Annotated[list[int], doc("How many positions fell in each cluster.")]
    weights: Annotated[list[float], doc("The weight of each cluster's matrix.")]
    hit_rate: Annotated[
        float | None, doc("The recall at 10 on the items that chose the weights, or null if there were none.")
    ]


class FitReport(Struct, frozen=True, kw_only=True):
    """`fit-report.json`: how a lens was fitted. For an imported lens, whatever its file does not say is null."""

    format: Annotated[
        Literal["blah-jacobian-lens-fit-report"],
        doc("The name of the file's format."),
    ] = "blah-jacobian-lens-fit-report"
    version: Annotated[Literal[1], doc("The version of that format.")] = 1
    method: Annotated[str, doc("The fitting method's name.")] = "average-input-output-jacobian"
    estimator_kind: Annotated[Estimator | None, doc("Which average of the Jacobian was taken.")]
    corpus: Annotated[CorpusInfo | None, doc("The prompts that the lens was fitted on.")]
    fitting: Annotated[Fitting | None, doc("The model and the settings.")]
    skipped_prompts: Annotated[list[SkippedPrompt], doc("The prompts that were too short to use.")]
    split_half_convergence: Annotated[
        list[Agreement] | None, doc("How well the two halves of the corpus agree at each site.")
    ]
    tuning: Annotated[list[Tuning] | None, doc("For J++, the clusters' weights at each site.")] = None


class Check(Struct, frozen=True, kw_only=True):
    """One check that an export made."""

    name: Annotated[str, doc("The check's name, such as `logit_parity`.")]
    status: Annotated[Literal["pass", "fail", "skip"], doc("Its outcome.")]
    measurements: Annotated[
        dict[str, float], doc("The errors that it measured, and other figures that it recorded, by name.")
    ]
    tolerance: Annotated[float | None, doc("The largest error that it allowed, if it has a bound.")]


class Validation(Struct, frozen=True, kw_only=True):
    """`validation.json`: the checks that a bundle passed when it was exported."""

    format: Annotated[
        Literal["blah-jacobian-lens-validation"],
        doc("The name of the file's format."),
    ] = "blah-jacobian-lens-validation"
    version: Annotated[Literal[1], doc("The version of that format.")] = 1
    status: Annotated[Status, doc("The overall outcome.")]
    model_revision: Annotated[str, doc("The model's commit.")]
    weights_fingerprint: Annotated[str, doc("The hash of the model's weights.")]
    runtime_version: Annotated[str, doc("The version of ONNX Runtime that ran the checks.")]
    device: Annotated[str, doc("The device that they ran on.")]
    dtype: Annotated[Precision, doc("The precision of the bundle's weights.")]
    known_limitations: Annotated[list[str], doc("What a user of this bundle should know, in sentences.")]
    tests: Annotated[list[Check], doc("The checks.")]


class GoldenPosition(Struct, frozen=True, kw_only=True):
    """PyTorch's logits at one position. Each list has a row for every site, and within it each mode."""

    position: Annotated[int, doc("The position in the case's tokens.")]
    spread: Annotated[list[float], doc("The standard deviation of each row's logits, `[rows]`.")]
    top_logits: Annotated[list[list[float]], doc("Each row's largest logits, `[rows, k]`.")]
    pinned_logits: Annotated[list[list[float]], doc("Each row's logits for the case's pinned tokens, `[rows, pins]`.")]


class GoldenCase(Struct, frozen=True, kw_only=True):
    """One short text, with the logits that PyTorch gives for it."""

    token_ids: Annotated[list[int], doc("The text's tokens.")]
    prompt_length: Annotated[int, doc("A replay reads this many tokens as a prompt, and the rest one step at a time.")]
    pinned_token_ids: Annotated[list[int], doc("The tokens whose logits are stored, however low they are.")]
    positions: Annotated[list[GoldenPosition], doc("The logits at some of the positions.")]


class GoldenReadout(Struct, frozen=True):
    """PyTorch's top tokens at one site and position."""

    position: Annotated[int, doc("The position in the first case's tokens.")]
    logit: Annotated[list[TopToken], doc("The logit lens's top tokens.")]
    jacobian: Annotated[list[TopToken], doc("The Jacobian lens's top tokens.")]


class Golden(Struct, frozen=True, kw_only=True):
    """`fixtures/golden.json`: PyTorch's results, which a machine must reproduce before it serves the bundle.

    The fields after `cases` describe the first case again, under the keys that the protocol's other server uses.
    """

    dtype: Annotated[Precision, doc("The precision of the bundle's weights.")]
    tolerance: Annotated[float, doc("The largest logit error allowed, in standard deviations of its row.")]
    rms_tolerance: Annotated[
        float | None,
        doc("The largest root mean square of a position's errors. Rounding moves it far less than the largest error."),
    ] = None
    cases: Annotated[
        list[GoldenCase], doc("A short text, which a CPU replays at start-up, and a longer one for a GPU and `verify`.")
    ]
    raw_text: Annotated[str | None, doc("The first case's text.")] = None
    chat: Annotated[list[ChatMessage], doc("Its messages. lensport's cases are plain text, so it is empty.")] = []
    formatted_text: Annotated[str | None, doc("The text as the model reads it.")] = None
    token_ids: Annotated[list[int], doc("Its tokens' ids.")] = []
    token_strings: Annotated[list[str], doc("Its tokens' texts.")] = []
    model_revision: Annotated[str | None, doc("The model's commit.")] = None
    weights_fingerprint: Annotated[str | None, doc("The hash of the model's weights.")] = None
    tokenizer_fingerprint: Annotated[str | None, doc("The hash of the tokenizer.")] = None
    sites: Annotated[list[str], doc("All the bundle's sites.")] = []
    selected_sites: Annotated[list[str], doc("The first, middle and last sites, which `readouts` covers.")] = []
    tensor_artifact: Annotated[
        str | None, doc("The file beside this one that holds the residuals and the final logits.")
    ] = None
    final_top_k: Annotated[list[list[TopToken]], doc("The model's own top tokens at each position.")] = []
    readouts: Annotated[
        dict[str, list[GoldenReadout]], doc("The top tokens at each position, for each selected site.")
    ] = {}
