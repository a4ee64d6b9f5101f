"""The content of a lens file in any format, before it is checked against a model."""

from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from lensport_exporter.lenses.transports import UNKNOWN_FIT, Description, FitPrompt
from lensport_schemas.reports import FitReport


@dataclass(frozen=True, slots=True, kw_only=True)
class StoredLens:
    """A lens as its file gives it. Whatever the file does not say is None or empty.

    `transports` maps a block to its J `[out, in]`. `numbered_by_site` means that nothing says which blocks the matrices
    belong to, so the keys are only their order. `ends_at_last_block` means that this format always includes the model's
    last block. `stated` keeps the file's metadata in its own words, and `notes` are warnings for the user.
    """

    path: Path
    transports: dict[int, Tensor]
    description: Description
    source_means: dict[int, Tensor] = field(default_factory=dict)
    target_mean: Tensor | None = None
    numbered_by_site: bool = False
    ends_at_last_block: bool = False
    depth: int | None = None
    model_files: dict[str, str] = field(default_factory=dict)
    report: FitReport = UNKNOWN_FIT
    prompts: list[FitPrompt] = field(default_factory=list)
    stated: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
