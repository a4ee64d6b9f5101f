"""`lens-manifest.json`: the protocol's description of a lens, with our additions under `lensport`."""

from typing import Annotated, Final, Literal

from msgspec import Meta, Struct

from lensport_schemas.attribution import AttributionGraph
from lensport_schemas.descriptions import doc
from lensport_schemas.recipe import Centering, Precision, Recipe

BUNDLE_FORMAT: Final = 3
Fingerprint = Annotated[str, Meta(pattern="^sha256:[0-9a-f]{64}$")]
LensMethod = Literal["jacobian", "relevance", "jpp", "mean-field", "mean-field-relevance", "tuned"]
Status = Literal["pass", "partial", "fail"]


def site_id(block: int) -> str:
    return f"block.{block:03d}.post"


class _Record(Struct, frozen=True):
    pass


class Platform(_Record, frozen=True):
    """The platform that defined the manifest's format."""

    consumer: Annotated[str, doc("The platform's name.")] = "evals.blah.dev"


class ModelInfo(_Record, frozen=True, kw_only=True):
    """Exactly which model a bundle holds."""

    repo_id: Annotated[str, doc("The model's Hub id, or its folder's name.")]
    revision: Annotated[
        str, Meta(pattern="^[0-9a-f]{40}$"), doc("The model's commit. For a local folder, it is a hash of the files.")
    ]
    checkpoint: Annotated[
        str | None,
        doc("The model as `name@revision`. For an adapter, it also names the base."),
    ] = None
    framework: Annotated[str, doc("The library that loaded the model.")] = "transformers"
    architecture: Annotated[str, doc("The name of the model's class.")]
    task: Annotated[str, doc("The kind of model.")] = "causal-language-model"
    weights_fingerprint: Annotated[Fingerprint, doc("The hash of the model's weights.")]
    config_fingerprint: Annotated[Fingerprint, doc("The hash of the model's configuration.")]
    tokenizer_fingerprint: Annotated[Fingerprint, doc("The hash of the bundle's `tokenizer.json`.")]
    chat_template_fingerprint: Annotated[Fingerprint | None, doc("The hash of the chat template, if there is one.")]
    hf_files: Annotated[dict[str, Fingerprint], doc("The hash of each file that the model was loaded from, by name.")]


class TokenizerInfo(_Record, frozen=True, kw_only=True):
    """The model's tokenizer."""

    kind: Annotated[str, doc("The kind of tokenizer, such as `byte-level-bpe` or `sentencepiece`.")]
    vocabulary_size: Annotated[int, doc("How many tokens have both a text and an embedding.")]
    byte_vocab: Annotated[bool, doc("Whether every byte has a token of its own.")]
    token_text_policy: Annotated[
        str,
        doc("How a token's bytes become its `text`."),
    ] = "exact bytes as UTF-8, leading space kept, U+FFFD for a fragment"
    special_tokens: Annotated[list[str], doc("The texts of the special tokens.")]
    fingerprint: Annotated[Fingerprint, doc("The hash of the bundle's `tokenizer.json`.")]


class ChatInfo(_Record, frozen=True, kw_only=True):
    """What the model's chat template can do. A model with no template has the defaults."""

    template_fingerprint: Annotated[Fingerprint | None, doc("The hash of the chat template.")] = None
    supported_roles: Annotated[list[str], doc("Which of `system`, `user` and `assistant` the template takes.")] = []
    system_message_policy: Annotated[str | None, doc("Whether a system message is `optional` or `unsupported`.")] = None
    beginning_of_sequence: Annotated[str | None, doc("The text of the BOS token.")] = None
    generation_prompt: Annotated[str | None, doc("The text that opens an assistant's turn.")] = None
    end_of_turn_tokens: Annotated[list[str], doc("The texts of the tokens that end generation.")] = []
    conversation_end_token: Annotated[str | None, doc("The text of the tokenizer's EOS token.")] = None
    thinking_mode: Annotated[
        bool | str | None,
        doc("Whether the template reads `enable_thinking`. It is text or null only in bundle format 1."),
    ] = False
    assistant_prefill_supported: Annotated[bool, doc("Whether a last assistant message can be continued.")] = False


class Execution(_Record, frozen=True, kw_only=True):
    """How to reach a server of this bundle. A running server fills this in."""

    mode: Annotated[
        Literal["remote_http", "precomputed_only"],
        doc("`remote_http` from a server, and `precomputed_only` in the stored file."),
    ] = "precomputed_only"
    protocol: Annotated[str | None, doc("The protocol's name and version.")] = None
    entrypoint: Annotated[str | None, doc("The path of the `analyze` route.")] = None
    public_runtime_url: Annotated[str | None, doc("The server's address.")] = None
    requires_remote_code: Annotated[bool, doc("Whether the model needs code of its own. A bundle never does.")] = False
    requires_auth: Annotated[bool, doc("Whether requests need a bearer token.")] = False


class SequenceInfo(_Record, frozen=True, kw_only=True):
    """How the model reads a sequence."""

    causal: Annotated[bool, doc("Whether each position sees only itself and earlier ones.")] = True
    grid_compatible: Annotated[bool, doc("Whether results form a grid of positions by sites.")] = True
    activation_layout: Annotated[str, doc("The order of the residuals' axes: batch, token, dimension.")] = "BTD"
    position_mapping: Annotated[str, doc("What one position stands for.")] = "token"
    bos_policy: Annotated[str, doc("Whether a prompt starts with the BOS token, in words.")]
    eos_policy: Annotated[
        str,
        doc("What ends generation, in words."),
    ] = "generation stops at any EOS of the tokenizer or the generation config"


class TargetSite(_Record, frozen=True, kw_only=True):
    """The place to which J carries a residual."""

    id: Annotated[str, doc("Its name.")] = "decoder.final.post"
    display_name: Annotated[str, doc("Its name for people.")] = "Final block output"
    width: Annotated[int, doc("The length of a residual there.")]
    capture_semantics: Annotated[
        str,
        doc("Where in the model it is, in words."),
    ] = "output of the last decoder block, before the final norm"


class Transport(_Record, frozen=True, kw_only=True):
    """Where one site's J is stored, in the first lens's file."""

    representation: Annotated[str, doc("How the matrix is stored.")] = "dense"
    tensor_key: Annotated[str, doc("The matrix's key in the file.")]
    shape: Annotated[tuple[int, int], doc("The matrix's shape, `[out, in]`.")]
    source_mean_key: Annotated[str | None, doc("For a centred lens, the key of the site's mean residual.")]


class Site(_Record, frozen=True, kw_only=True):
    """One place where residuals are read: a block's output."""

    id: Annotated[str, doc("The site's name, such as `block.004.post`.")]
    display_name: Annotated[str, doc("Its name for people.")]
    order: Annotated[int, doc("The block's number, from 0.")]
    layout: Annotated[str, doc("The order of the residuals' axes: batch, token, dimension.")] = "BTD"
    width: Annotated[int, doc("The length of a residual.")]
    capture_semantics: Annotated[
        str,
        doc("Where in the block it is, in words."),
    ] = "output of the decoder block, after its residual additions"
    token_aligned: Annotated[bool, doc("Whether there is one residual for each token.")] = True
    position_mapping: Annotated[str, doc("What one position stands for.")] = "token"
    logit_lens_supported: Annotated[bool, doc("Whether the logit lens can read this site.")] = True
    parent_stage: Annotated[str, doc("The block's name, such as `decoder.block.004`.")]
    component: Annotated[str, doc("The kind of site.")] = "decoder-block-post-residual"
    transport: Annotated[Transport, doc("Where the site's J is stored.")]


class CenteringInfo(_Record, frozen=True):
    """Whether the first lens applies J around the residuals' means."""

    mode: Annotated[Centering, doc("`affine` if it does, and `none` if not.")]
    target_mean_key: Annotated[str | None, doc("For a centred lens, the key of the target's mean residual.")]


class LensInfo(_Record, frozen=True, kw_only=True):
    """The bundle's first lens. Whatever an imported lens's file does not say is null."""

    method: Annotated[str, doc("The fitting method's name.")] = "average-input-output-jacobian"
    estimator: Annotated[str, doc("Which average of the Jacobian was taken, in words.")]
    estimator_kind: Annotated[str | None, doc("The same as a name: `future_integrated` or `same_position`.")]
    centering: Annotated[CenteringInfo, doc("Whether J applies around the residuals' means.")]
    artifact: Annotated[str, doc("The file that holds the matrices.")] = "transports.safetensors"
    dtype: Annotated[Precision, doc("The precision of the matrices.")] = "float32"
    n_prompts: Annotated[int | None, doc("How many prompts the lens was fitted on.")]
    max_seq_len: Annotated[int | None, doc("Each prompt was cut to this many tokens.")]
    skip_first_positions: Annotated[int | None, doc("How many positions at the start of each prompt were left out.")]
    target_position_policy: Annotated[
        str | None, doc("At which positions the effect of a residual was measured, in words.")
    ]


class ValidationInfo(_Record, frozen=True, kw_only=True):
    """The outcome of the export's checks."""

    artifact: Annotated[str, doc("The file that holds the checks.")] = "validation.json"
    status: Annotated[Status, doc("The overall outcome.")]


class FileInfo(_Record, frozen=True):
    """One file of a bundle."""

    fingerprint: Annotated[Fingerprint, doc("The hash of the file's bytes.")]
    size: Annotated[int, doc("The file's size in bytes.")]


class State(_Record, frozen=True):
    """A tensor that the decoder carries between calls, such as a layer's cached keys."""

    input: Annotated[str, doc("The name of the graph's input.")]
    output: Annotated[str, doc("The name of the output that holds its next value.")]
    shape: Annotated[list[int | str], doc("Its shape, with `batch` and `length` in place of the sizes that vary.")]
    dtype: Annotated[Precision, doc("Its precision.")]


class FusedGraphs(_Record, frozen=True):
    """The fused decoders of one precision."""

    dtype: Annotated[Precision, doc("The precision of their matrix products.")]
    states: Annotated[list[State], doc("The tensors that they carry between calls.")]


class TextRules(_Record, frozen=True, kw_only=True):
    """What the runtime must know about the tokenizer, beyond `tokenizer.json`."""

    added_bos_id: Annotated[int | None, doc("The BOS token that `--add-bos` puts before each prompt, if any.")]
    eos_ids: Annotated[list[int], doc("The tokens that end generation.")]
    embedding_rows: Annotated[int, doc("How many rows the embedding has. Ids from this one up can't be read.")]
    template_tokens: Annotated[
        dict[str, str], doc("The special tokens that a chat template may name, such as `bos_token`.")
    ]
    escapes_control_tokens: Annotated[
        bool,
        doc("Whether the tokenizer escapes control tokens in messages. If so, lensport refuses a chat that has one."),
    ] = False


class LensOrigin(_Record, frozen=True, kw_only=True):
    """Where a lens came from."""

    source: Annotated[str, doc("The name of its file or repository, or a note that the export fitted it.")]
    fingerprint: Annotated[Fingerprint | None, doc("The hash of the file that it was imported from.")]
    model_match: Annotated[
        Literal["fingerprint", "name", "unchecked", "other"],
        doc(
            "`fingerprint` if it was fitted on these weights, `name` if only the model's name matches, `other` if "
            "it is another model's, and otherwise `unchecked`."
        ),
    ]
    notes: Annotated[list[str], doc("The warnings that importing it gave.")]
    stated: Annotated[dict[str, str], doc("The metadata that its file held.")] = {}


class NamedLens(_Record, frozen=True, kw_only=True):
    """One of a bundle's lenses."""

    name: Annotated[str, doc("The name by which a request chooses it.")]
    method: Annotated[LensMethod, doc("How it was fitted.")]
    origin: Annotated[LensOrigin, doc("Where it came from.")]
    artifact: Annotated[str, doc("The file that holds a matrix for each of `blocks`, in order.")]
    fingerprint: Annotated[Fingerprint, doc("The hash of that file.")]
    blocks: Annotated[list[int], doc("The numbers of the blocks that it can read.")]
    target_block: Annotated[int, doc("The block to whose output its matrices carry a residual.")]
    n_prompts: Annotated[int | None, doc("How many prompts it was fitted on, if that is known.")]
    add_bos: Annotated[bool | None, doc("Whether it was fitted with an added BOS token, if that is known.")] = None
    tuned_on: Annotated[list[str], doc("The keys of the evaluation items that chose its weights.")] = []
    approximate: Annotated[bool, doc("Whether it is a mean-field lens, which only approximates the average.")] = False


class Serving(_Record, frozen=True, kw_only=True):
    """What only a running server knows."""

    digest: Annotated[Fingerprint, doc("The bundle's digest, which is the hash of its stored manifest.")]
    provider: Annotated[str, doc("The ONNX Runtime execution provider in use.")]
    limits: Annotated[dict[str, int], doc("The limits on a request, by the names of their options.")]
    path: Annotated[str | None, doc("Which decoder and readout are in use, and the cache's size, in words.")] = None


class Build(_Record, frozen=True, kw_only=True):
    """lensport's own part of the manifest: how the bundle was made, and what is needed to run it."""

    format_version: Annotated[int, doc("The version of the bundle's format.")] = BUNDLE_FORMAT
    recipe: Annotated[Recipe, doc("The options that the bundle was exported with.")]
    libraries: Annotated[dict[str, str], doc("The version of each library that the export used.")]
    min_onnxruntime: Annotated[str, doc("The oldest version of ONNX Runtime that can run the graphs.")] = "1.32"
    dtype: Annotated[Precision, doc("The precision of the weights.")]
    context_length: Annotated[int, doc("The most tokens that the model can read.")]
    states: Annotated[list[State], doc("The tensors that the portable decoder carries between calls.")]
    fused: Annotated[list[FusedGraphs], doc("The fused decoders that the bundle has.")] = []
    unfused_reason: Annotated[str | None, doc("If the bundle has no fused decoder, why not.")] = None
    webgpu_states: Annotated[
        list[State], doc("The tensors that WebGPU's decoders carry. It is empty if the bundle has none.")
    ] = []
    text: Annotated[TextRules, doc("How text becomes tokens.")]
    unembedding_key: Annotated[str, doc("The key under which the unembedding is stored.")]
    lens_origin: Annotated[LensOrigin, doc("Where the first lens came from.")]
    lenses: Annotated[
        list[NamedLens],
        doc(
            "All the lenses. The first is the default, and the one that the protocol's own fields describe. A "
            "bundle of format 1 lists none."
        ),
    ] = []
    edit_rows: Annotated[int, doc("The most rows that the decoders' input `edit_vectors` takes.")] = 7
    logit_scale: Annotated[float, doc("The factor by which the model multiplies its logits.")] = 1.0
    logit_softcap: Annotated[float | None, doc("The soft cap on the model's logits, if it has one.")] = None
    attribution: Annotated[
        AttributionGraph | None,
        doc("The terms that `attribution.onnx` gives. It is null if the bundle has no such graph."),
    ] = None
    files: Annotated[dict[str, FileInfo], doc("The hash and size of each file, by its path in the bundle.")]
    serving: Annotated[Serving | None, doc("The server's own details. It is null in the stored file.")] = None


class Manifest(_Record, frozen=True, kw_only=True):
    """`lens-manifest.json`: the description of a bundle."""

    format: Annotated[
        Literal["blah-jacobian-lens"],
        doc("The name of the protocol's manifest format."),
    ] = "blah-jacobian-lens"
    format_version: Annotated[Literal[1], doc("The version of that format.")] = 1
    platform: Annotated[Platform, doc("The platform that defined the format.")] = Platform()
    model: Annotated[ModelInfo, doc("Exactly which model the bundle holds.")]
    tokenizer: Annotated[TokenizerInfo, doc("Its tokenizer.")]
    chat: Annotated[ChatInfo, doc("What its chat template can do.")]
    execution: Annotated[Execution, doc("How to reach a server of it.")] = Execution()
    sequence: Annotated[SequenceInfo, doc("How it reads a sequence.")]
    target_site: Annotated[TargetSite, doc("The place to which J carries a residual.")]
    sites: Annotated[list[Site], Meta(min_length=1), doc("The places where residuals can be read, in order.")]
    lens: Annotated[LensInfo, doc("The first lens.")]
    validation: Annotated[ValidationInfo, doc("The outcome of the export's checks.")]
    lensport: Annotated[Build, doc("All that lensport adds to the protocol's manifest.")]
