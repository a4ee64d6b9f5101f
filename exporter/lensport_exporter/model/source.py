"""A model's files at one revision, from the Hub or a folder, and the PyTorch model that they hold."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers

from lensport.bundle import fingerprints, hub
from lensport.errors import LensportError, first_line
from lensport_exporter.errors import UnsupportedModel

_SMALL_FILES = ("*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt", "README.md")
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True, slots=True)
class Source:
    """`name` is the Hub id, or a local folder's own name. `files` maps file names to fingerprints."""

    name: str
    revision: str
    folder: Path
    files: dict[str, str]
    local: bool

    @property
    def weights_fingerprint(self) -> str:
        return fingerprints.of_listing({n: f for n, f in self.files.items() if n.endswith(".safetensors")})

    @property
    def license(self) -> str | None:
        card = self.folder / "README.md"
        text = card.read_text(encoding="utf-8", errors="replace") if card.is_file() else ""
        found = re.search(r"^license:\s*['\"]?([\w.-]+)", text, re.MULTILINE)
        return found[1] if found else None


def pin(model: str, revision: str | None) -> Source:
    """Fetch and fingerprint a model. A folder's revision is a hash of its files."""
    if not Path(model).is_dir():
        commit = hub.resolve_commit(model, revision)
        folder = _download(model, commit, list(_SMALL_FILES))
        _check_config(folder, model)
        _download(model, commit, _weight_files(folder))
        return Source(model, commit, folder, _fingerprint(folder, model), local=False)
    folder = Path(os.path.abspath(model))  # noqa: PTH100  (a link keeps the name that the user gave it)
    _check_config(folder, model)
    files = _fingerprint(folder, model)
    found = fingerprints.of_listing(files).removeprefix("sha256:")[:40]
    if revision not in (None, found):
        raise LensportError(f"the files in {model} have revision {found}, not {revision}")
    return Source(folder.name, found, folder, files, local=True)


def load_model(source: Source, dtype: torch.dtype = torch.float32) -> Any:
    """In evaluation mode, frozen, with plain attention, from safetensors and with no remote code."""
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            source.folder,
            dtype=dtype,
            attn_implementation="eager",
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except Exception as error:  # transformers has no common type for a checkpoint that it can't read.
        raise UnsupportedModel(f"transformers can't load it as a causal language model: {first_line(error)}") from error
    if missing := sorted(report["missing_keys"]):
        raise UnsupportedModel(f"its checkpoint lacks {len(missing)} tensors, {missing[0]} among them")
    for name, weight in model.named_parameters():
        if weight.numel() and not torch.stack(torch.aminmax(weight.detach())).isfinite().all():
            raise UnsupportedModel(f"its tensor {name} holds a NaN or an infinity")
    return model.eval().requires_grad_(False)


def _download(repo: str, commit: str, patterns: list[str]) -> Path:
    with hub.hub_errors(repo):
        return Path(
            huggingface_hub.snapshot_download(repo, revision=commit, allow_patterns=patterns, ignore_patterns="*/*")
        )


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise LensportError(f"{path} is not a JSON object: {first_line(error)}") from error


def _check_config(folder: Path, model: str) -> None:
    """Refuse what the config alone rules out, before gigabytes of weights are fetched."""
    if not (folder / "config.json").is_file():
        raise LensportError(f"{model} has no config.json, so it is not a transformers model")
    config = _read_json(folder / "config.json")
    kind = config.get("model_type")
    if kind not in transformers.CONFIG_MAPPING:
        cause = "needs remote code, which is never run" if "auto_map" in config else "is unknown to transformers"
        raise UnsupportedModel(f"its type {kind!r} {cause}")
    if config.get("quantization_config"):
        raise UnsupportedModel("its weights are quantized; export the original checkpoint")
    if config.get("is_encoder_decoder"):
        raise UnsupportedModel(f"{kind} is an encoder-decoder, and a lens reads a decoder-only model")


def _weight_files(folder: Path) -> list[str]:
    if not (folder / _INDEX).exists():
        return [_WEIGHTS]
    return sorted(set(_read_json(folder / _INDEX).get("weight_map", {}).values()))


def _fingerprint(folder: Path, model: str) -> dict[str, str]:
    weights = _weight_files(folder)
    for name in weights:
        if not (folder / name).is_file():
            raise LensportError(f"{model} has no {name}; only safetensors weights are loaded, never pickles")
    small = {path.name for pattern in _SMALL_FILES for path in folder.glob(pattern)} - {"README.md"}
    return fingerprints.of_files(folder, small | set(weights))
