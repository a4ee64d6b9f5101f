"""`lens-manifest.json`: the protocol's description of a lens, with our additions under `lensport`."""

from typing import Annotated, Final, Literal

from msgspec import Meta, Struct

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
    consumer: str = "evals.blah.dev"


class ModelInfo(_Record, frozen=True, kw_only=True):
    repo_id: str
    revision: Annotated[str, Meta(pattern="^[0-9a-f]{40}$")]
    checkpoint: str | None = None
    framework: str = "transformers"
    architecture: str
    task: str = "causal-language-model"
    weights_fingerprint: Fingerprint
    config_fingerprint: Fingerprint
    tokenizer_fingerprint: Fingerprint
    chat_template_fingerprint: Fingerprint | None
    hf_files: dict[str, Fingerprint]


class TokenizerInfo(_Record, frozen=True, kw_only=True):
    kind: str
    vocabulary_size: int
    byte_vocab: bool
    token_text_policy: str = "exact bytes as UTF-8, leading space kept, U+FFFD for a fragment"
    special_tokens: list[str]
    fingerprint: Fingerprint


class ChatInfo(_Record, frozen=True, kw_only=True):
    """`thinking_mode` is text or null only in bundle format 1."""

    template_fingerprint: Fingerprint | None = None
    supported_roles: list[str] = []
    system_message_policy: str | None = None
    beginning_of_sequence: str | None = None
    generation_prompt: str | None = None
    end_of_turn_tokens: list[str] = []
    conversation_end_token: str | None = None
    thinking_mode: bool | str | None = False
    assistant_prefill_supported: bool = False


class Execution(_Record, frozen=True, kw_only=True):
    mode: Literal["remote_http", "precomputed_only"] = "precomputed_only"
    protocol: str | None = None
    entrypoint: str | None = None
    public_runtime_url: str | None = None
    requires_remote_code: bool = False
    requires_auth: bool = False


class SequenceInfo(_Record, frozen=True, kw_only=True):
    causal: bool = True
    grid_compatible: bool = True
    activation_layout: str = "BTD"
    position_mapping: str = "token"
    bos_policy: str
    eos_policy: str = "generation stops at any EOS of the tokenizer or the generation config"


class TargetSite(_Record, frozen=True, kw_only=True):
    id: str = "decoder.final.post"
    display_name: str = "Final block output"
    width: int
    capture_semantics: str = "output of the last decoder block, before the final norm"


class Transport(_Record, frozen=True, kw_only=True):
    representation: str = "dense"
    tensor_key: str
    shape: tuple[int, int]
    source_mean_key: str | None


class Site(_Record, frozen=True, kw_only=True):
    id: str
    display_name: str
    order: int
    layout: str = "BTD"
    width: int
    capture_semantics: str = "output of the decoder block, after its residual additions"
    token_aligned: bool = True
    position_mapping: str = "token"
    logit_lens_supported: bool = True
    parent_stage: str
    component: str = "decoder-block-post-residual"
    transport: Transport


class CenteringInfo(_Record, frozen=True):
    mode: Centering
    target_mean_key: str | None


class LensInfo(_Record, frozen=True, kw_only=True):
    method: str = "average-input-output-jacobian"
    estimator: str
    estimator_kind: str | None
    centering: CenteringInfo
    artifact: str = "transports.safetensors"
    dtype: Precision = "float32"
    n_prompts: int | None
    max_seq_len: int | None
    skip_first_positions: int | None
    target_position_policy: str | None


class ValidationInfo(_Record, frozen=True, kw_only=True):
    artifact: str = "validation.json"
    status: Status


class FileInfo(_Record, frozen=True):
    fingerprint: Fingerprint
    size: int


class State(_Record, frozen=True):
    """A tensor that the decoder carries between calls. `shape` names its `batch` and `length` axes."""

    input: str
    output: str
    shape: list[int | str]
    dtype: Precision


class FusedGraphs(_Record, frozen=True):
    """The fused decoders whose products are in `dtype`, and the state that they carry."""

    dtype: Precision
    states: list[State]


class TextRules(_Record, frozen=True, kw_only=True):
    """`added_bos_id` is set by `--add-bos`; ids from `embedding_rows` up have no row."""

    added_bos_id: int | None
    eos_ids: list[int]
    embedding_rows: int
    template_tokens: dict[str, str]
    escapes_control_tokens: bool = False


class LensOrigin(_Record, frozen=True, kw_only=True):
    """`model_match` is `fingerprint` if the lens is known to be this model's, and `other` if it is known not to be.

    `stated` is what the lens's file says of itself.
    """

    source: str
    fingerprint: Fingerprint | None
    model_match: Literal["fingerprint", "name", "unchecked", "other"]
    notes: list[str]
    stated: dict[str, str] = {}


class NamedLens(_Record, frozen=True, kw_only=True):
    """`artifact` holds a matrix for each of `blocks`, in order, which carries it to the output of `target_block`.

    `add_bos` says whether it was fitted after a BOS, if that is known. `tuned_on` has the keys of the evaluation
    items that chose its weights. `approximate` marks a mean-field lens, whose matrices only approximate the average.
    """

    name: str
    method: LensMethod
    origin: LensOrigin
    artifact: str
    fingerprint: Fingerprint
    blocks: list[int]
    target_block: int
    n_prompts: int | None
    add_bos: bool | None = None
    tuned_on: list[str] = []
    approximate: bool = False


class Serving(_Record, frozen=True, kw_only=True):
    """What only a running server knows."""

    digest: Fingerprint
    provider: str
    limits: dict[str, int]
    path: str | None = None


class Build(_Record, frozen=True, kw_only=True):
    """`states` are the portable decoder's. Where `fused` is empty, `unfused_reason` says why.

    The first of `lenses` is the one that the protocol's own fields describe. A bundle of format 1 lists none.
    `edit_rows` is the most rows that the decoders' `edit_vectors` take. `webgpu_states` are those of WebGPU's decoders,
    and are empty where the bundle has none.
    """

    format_version: int = BUNDLE_FORMAT
    recipe: Recipe
    libraries: dict[str, str]
    min_onnxruntime: str = "1.32"
    dtype: Precision
    context_length: int
    states: list[State]
    fused: list[FusedGraphs] = []
    unfused_reason: str | None = None
    webgpu_states: list[State] = []
    text: TextRules
    unembedding_key: str
    lens_origin: LensOrigin
    lenses: list[NamedLens] = []
    edit_rows: int = 7
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    files: dict[str, FileInfo]
    serving: Serving | None = None


class Manifest(_Record, frozen=True, kw_only=True):
    format: Literal["blah-jacobian-lens"] = "blah-jacobian-lens"
    format_version: Literal[1] = 1
    platform: Platform = Platform()
    model: ModelInfo
    tokenizer: TokenizerInfo
    chat: ChatInfo
    execution: Execution = Execution()
    sequence: SequenceInfo
    target_site: TargetSite
    sites: Annotated[list[Site], Meta(min_length=1)]
    lens: LensInfo
    validation: ValidationInfo
    lensport: Build
