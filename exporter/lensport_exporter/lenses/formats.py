"""Lens files as they are found: the reference's `.pt` and checkpoint, and folders with `transports.safetensors`."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from lensport.bundle import layout
from lensport.errors import LensportError, first_line
from lensport_exporter import atomic
from lensport_exporter.lenses.transports import CHECKPOINT, UNKNOWN_FIT, FitPrompt
from lensport_schemas.reports import FitReport


@dataclass(frozen=True, slots=True, kw_only=True)
class StoredLens:
    """A file's content, not yet checked against a model. Whatever it does not say is None or empty.

    `numbered_by_site` means that nothing says which blocks the matrices belong to.
    """

    path: Path
    transports: dict[int, Tensor]
    source_means: dict[int, Tensor] = field(default_factory=dict)
    target_mean: Tensor | None = None
    numbered_by_site: bool = False
    n_prompts: int | None = None
    model_name: str | None = None
    weights_fingerprint: str | None = None
    model_files: dict[str, str] = field(default_factory=dict)
    report: FitReport = UNKNOWN_FIT
    prompts: list[FitPrompt] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read_stored(path: Path) -> StoredLens:
    if path.suffix == ".safetensors" and path.name != CHECKPOINT:
        reader, path = _read_transports, path
    elif path.is_dir() or path.name == CHECKPOINT:
        reader, path = _read_transports, (path if path.is_dir() else path.parent) / layout.TRANSPORTS
    else:
        reader = _read_pt
    try:
        return reader(path)
    except (
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        IndexError,
        safetensors.SafetensorError,
    ) as error:
        raise LensportError(f"{path} is not a readable lens ({type(error).__name__}: {first_line(error)})") from error


def write_pt(stored: StoredLens, path: Path) -> None:
    """In the reference's format, which leaves out the last block, and in float32, which can't overflow."""
    blocks = sorted(stored.transports)[:-1]
    content = {
        "J": {block: stored.transports[block].float().clone() for block in blocks},
        "n_prompts": stored.n_prompts or 0,
        "source_layers": blocks,
        "d_model": len(stored.transports[blocks[0]]),
        "lensport": {"model": stored.model_name, "weights_fingerprint": stored.weights_fingerprint},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic.replacing(path) as file:
        torch.save(content, file)


def _read_pt(path: Path) -> StoredLens:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A refused pickle and a broken archive raise unrelated types.
        raise LensportError(f"{path} is not a .pt file of plain tensors; pickled code is never run") from error
    if not isinstance(content, dict) or not {"J", "jacobian_sum"} & set(content):
        raise LensportError(f"{path} is not a lens: it has neither `J` nor `jacobian_sum`")
    if "J" in content:
        matrices, count, divisor, notes = content["J"], content.get("n_prompts"), 1, []
    else:
        matrices, count = content["jacobian_sum"], content["n_done"]
        if count < 1:
            raise LensportError(f"{path} is the checkpoint of a fit that finished no prompt")
        divisor, notes = (
            count,
            [f"{path.name} is the checkpoint of an unfinished fit, here averaged over its {count} prompts."],
        )
    ours = content.get("lensport", {})
    return StoredLens(
        path=path,
        transports={int(block): matrix.detach().float() / divisor for block, matrix in matrices.items()},
        n_prompts=None if count is None else int(count),
        model_name=ours.get("model"),
        weights_fingerprint=ours.get("weights_fingerprint"),
        notes=notes,
    )


def _read_transports(path: Path) -> StoredLens:
    folder = path.parent
    if (folder / CHECKPOINT).exists() and not (folder / layout.FIT_REPORT).exists():
        raise LensportError(f"the fit in {folder} is unfinished; run its `lensport fit` command again")
    if not path.is_file():
        raise LensportError(f"{folder} holds no lens: it has no {path.name}")
    tensors = {name: tensor.float() for name, tensor in safetensors.torch.load_file(path).items()}
    numbers = sorted(int(name[10:]) for name in tensors if re.fullmatch(r"transport\.\d+", name))
    manifest = json.loads((folder / layout.MANIFEST).read_bytes()) if (folder / layout.MANIFEST).exists() else {}
    report, model = _our_report(folder), manifest.get("model", {})
    fitting = report.fitting
    listed = [site["order"] for site in manifest["sites"]] if manifest else fitting.sites if fitting else None
    blocks = dict(zip(numbers, listed or numbers, strict=True))
    centered = layout.TARGET_MEAN_KEY in tensors and manifest.get("lens", {}).get("centering", {}).get("mode") != "none"
    return StoredLens(
        path=path,
        transports={block: tensors[layout.transport_key(n)] for n, block in blocks.items()},
        source_means={block: tensors[layout.source_mean_key(n)] for n, block in blocks.items() if centered},
        target_mean=tensors[layout.TARGET_MEAN_KEY] if centered else None,
        numbered_by_site=listed is None,
        n_prompts=fitting.n_prompts if fitting else manifest.get("lens", {}).get("n_prompts"),
        model_name=fitting.model if fitting else model.get("repo_id"),
        weights_fingerprint=fitting.weights_fingerprint if fitting else None,
        # A bundle that only imported its lens is no evidence of which model the lens was fitted on.
        model_files={} if "lensport" in manifest else model.get("hf_files") or {},
        report=report,
        prompts=_our_prompts(folder) if fitting else [],
    )


def _our_report(folder: Path) -> FitReport:
    """Other tools write a report of this name with fields of their own."""
    try:
        return msgspec.json.decode((folder / layout.FIT_REPORT).read_bytes(), type=FitReport)
    except (FileNotFoundError, msgspec.ValidationError):
        return UNKNOWN_FIT


def _our_prompts(folder: Path) -> list[Any]:
    path = folder / layout.FIT_PROMPTS
    return msgspec.json.Decoder(FitPrompt).decode_lines(path.read_bytes()) if path.exists() else []
