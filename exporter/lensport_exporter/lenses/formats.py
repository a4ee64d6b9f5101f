"""Read a lens in any known format. This module reads `transports.safetensors`, and delegates the others."""

import json
import re
import zipfile
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import safetensors.torch

from lensport.bundle import layout
from lensport.errors import LensportError, first_line
from lensport_exporter.lenses.arrays import read_arrays, read_npz
from lensport_exporter.lenses.pickled import TUNED_WEIGHTS, read_pickled
from lensport_exporter.lenses.stored import StoredLens
from lensport_exporter.lenses.transports import CHECKPOINT, UNKNOWN_FIT, Description, FitPrompt, Header
from lensport_schemas.reports import FitReport

# A folder's lens is the first of these files that it has.
LENS_FILES = (layout.TRANSPORTS, TUNED_WEIGHTS, "lens.pt", "lens.safetensors", "lens.npz")
# The readers' libraries raise any of these for a damaged file.
_MALFORMED = (
    *(ValueError, KeyError, TypeError, AttributeError, IndexError, RuntimeError, EOFError),
    *(safetensors.SafetensorError, zipfile.BadZipFile),
)


def read_stored(path: Path) -> StoredLens:
    """Read a lens from a file, or from a folder that has one."""
    if path.name == CHECKPOINT:
        path = path.parent
    if path.is_dir():
        path = next((path / name for name in LENS_FILES if (path / name).is_file()), path / layout.TRANSPORTS)
    try:
        readers = {".safetensors": _read_transports, ".npz": read_npz}
        return readers.get(path.suffix.lower(), read_pickled)(path)
    except _MALFORMED as error:
        raise LensportError(f"{path} is not a readable lens ({type(error).__name__}: {first_line(error)})") from error


def _read_transports(path: Path) -> StoredLens:
    """Read a safetensors lens, together with the report, prompts and manifest beside it."""
    folder = path.parent
    if (folder / CHECKPOINT).exists() and not (folder / layout.FIT_REPORT).exists():
        raise LensportError(f"the fit in {folder} is unfinished; run its `lensport fit` command again")
    if not path.is_file():
        raise LensportError(f"{folder} holds no lens: it has no {path.name}")
    tensors = {name: tensor.float() for name, tensor in safetensors.torch.load_file(path).items()}
    numbers = sorted(int(name.removeprefix("transport.")) for name in tensors if re.fullmatch(r"transport\.\d+", name))
    if not numbers:
        return read_arrays(path, tensors, [])
    manifest = json.loads((folder / layout.MANIFEST).read_bytes()) if (folder / layout.MANIFEST).exists() else {}
    report = _our_report(folder)
    header = _own_header(path) or _header_beside(report, manifest)
    blocks = dict(zip(numbers, header.blocks or numbers, strict=True))
    centered = layout.TARGET_MEAN_KEY in tensors and manifest.get("lens", {}).get("centering", {}).get("mode") != "none"
    return StoredLens(
        path=path,
        transports={block: tensors[layout.transport_key(n)] for n, block in blocks.items()},
        description=header.description,
        source_means={block: tensors[layout.source_mean_key(n)] for n, block in blocks.items() if centered},
        target_mean=tensors[layout.TARGET_MEAN_KEY] if centered else None,
        numbered_by_site=not header.blocks,
        ends_at_last_block=True,
        # A bundle that only imported its lens is no evidence of which model the lens was fitted on.
        model_files={} if "lensport" in manifest else manifest.get("model", {}).get("hf_files") or {},
        report=report,
        prompts=_our_prompts(folder) if report.fitting else [],
    )


def _own_header(path: Path) -> Header | None:
    with safetensors.safe_open(path, "pt") as file:
        text = (file.metadata() or {}).get("lensport")
    return None if text is None else msgspec.json.decode(text, type=Header)


def _header_beside(report: FitReport, manifest: dict[str, Any]) -> Header:
    """Work out a header from the files beside a lens that has none: one of format 1, or another tool's."""
    if fitting := report.fitting:
        description = Description(
            n_prompts=fitting.n_prompts,
            add_bos=fitting.add_bos,
            model_name=fitting.model,
            weights_fingerprint=fitting.weights_fingerprint,
        )
        return Header(fitting.sites, description)
    description = Description(
        n_prompts=manifest.get("lens", {}).get("n_prompts"),
        add_bos=manifest.get("lensport", {}).get("recipe", {}).get("add_bos"),
        model_name=manifest.get("model", {}).get("repo_id"),
    )
    return Header([site["order"] for site in manifest.get("sites", [])], description)


def _our_report(folder: Path) -> FitReport:
    """Read the fit's report, unless it is missing or is another tool's file of the same name."""
    try:
        return msgspec.json.decode((folder / layout.FIT_REPORT).read_bytes(), type=FitReport)
    except (FileNotFoundError, msgspec.ValidationError):
        return UNKNOWN_FIT


def _our_prompts(folder: Path) -> list[Any]:
    path = folder / layout.FIT_PROMPTS
    return msgspec.json.Decoder(FitPrompt).decode_lines(path.read_bytes()) if path.exists() else []
