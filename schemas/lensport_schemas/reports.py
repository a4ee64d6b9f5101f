"""The measured files of a lens or bundle: `fit-report.json`, `validation.json` and `fixtures/golden.json`."""

from typing import Literal

from msgspec import Struct

from lensport_schemas.manifest import Status
from lensport_schemas.messages import TopToken
from lensport_schemas.recipe import Centering, Estimator, Precision
from lensport_schemas.requests import ChatMessage


class CorpusInfo(Struct, frozen=True, kw_only=True):
    """`fingerprint` covers the prompts' token ids, so it does not depend on the file's format."""

    source: str
    fingerprint: str
    prompts: int
    valid_positions: int


class Fitting(Struct, frozen=True, kw_only=True):
    """`sites` are block indices in the order of `transports.safetensors`."""

    model: str
    revision: str
    weights_fingerprint: str
    depth: int
    width: int
    sites: list[int]
    n_prompts: int
    max_seq_len: int
    skip_first_positions: int
    seed: int
    add_bos: bool
    centering: Centering
    device: str
    dtype: str
    batch_size: int
    threads: int
    libraries: dict[str, str]


class SkippedPrompt(Struct, frozen=True):
    index: int
    tokens: int
    reason: str


class Agreement(Struct, frozen=True):
    """J of the even prompts against J of the odd ones. `relative_error` estimates that of their mean."""

    site: str
    cosine: float
    relative_error: float


class Tuning(Struct, frozen=True):
    """How J++ weighs one site's experts. `hit_rate` is the recall at 10 on the items that chose the weights."""

    site: str
    cluster_sizes: list[int]
    weights: list[float]
    hit_rate: float | None


class FitReport(Struct, frozen=True, kw_only=True):
    """For a lens from elsewhere, whatever its file does not say is null."""

    format: Literal["blah-jacobian-lens-fit-report"] = "blah-jacobian-lens-fit-report"
    version: Literal[1] = 1
    method: str = "average-input-output-jacobian"
    estimator_kind: Estimator | None
    corpus: CorpusInfo | None
    fitting: Fitting | None
    skipped_prompts: list[SkippedPrompt]
    split_half_convergence: list[Agreement] | None
    tuning: list[Tuning] | None = None


class Check(Struct, frozen=True, kw_only=True):
    name: str
    status: Literal["pass", "fail", "skip"]
    measurements: dict[str, float]
    tolerance: float | None


class Validation(Struct, frozen=True, kw_only=True):
    format: Literal["blah-jacobian-lens-validation"] = "blah-jacobian-lens-validation"
    version: Literal[1] = 1
    status: Status
    model_revision: str
    weights_fingerprint: str
    runtime_version: str
    device: str
    dtype: Precision
    known_limitations: list[str]
    tests: list[Check]


class GoldenPosition(Struct, frozen=True, kw_only=True):
    """PyTorch's logits at one position. Each list has an entry for every site, then mode."""

    position: int
    spread: list[float]
    top_logits: list[list[float]]
    pinned_logits: list[list[float]]


class GoldenCase(Struct, frozen=True, kw_only=True):
    """The first `prompt_length` tokens are read as a prompt, the rest one step at a time."""

    token_ids: list[int]
    prompt_length: int
    pinned_token_ids: list[int]
    positions: list[GoldenPosition]


class GoldenReadout(Struct, frozen=True):
    position: int
    logit: list[TopToken]
    jacobian: list[TopToken]


class Golden(Struct, frozen=True, kw_only=True):
    """`tolerance` is the logit error allowed, in units of a row's standard deviation (`spread`).

    `rms_tolerance` bounds the root mean square of a position's errors, which rounding moves far less than the largest.
    The fields after `cases` are those of the protocol's other server, and describe the first case.
    """

    dtype: Precision
    tolerance: float
    rms_tolerance: float | None = None
    cases: list[GoldenCase]
    raw_text: str | None = None
    chat: list[ChatMessage] = []
    formatted_text: str | None = None
    token_ids: list[int] = []
    token_strings: list[str] = []
    model_revision: str | None = None
    weights_fingerprint: str | None = None
    tokenizer_fingerprint: str | None = None
    sites: list[str] = []
    selected_sites: list[str] = []
    tensor_artifact: str | None = None
    final_top_k: list[list[TopToken]] = []
    readouts: dict[str, list[GoldenReadout]] = {}
