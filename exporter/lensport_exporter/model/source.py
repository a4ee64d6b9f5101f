"""Pin a model to its files at one revision, from the Hub or from a folder, and hash each of them."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
import yaml

from lensport.bundle import fingerprints, hub
from lensport.errors import LensportError, brief, first_line
from lensport_exporter.model.support import check_config

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_SMALL_FILES = ("*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt", "additional_chat_templates/*.jinja")
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True, slots=True)
class Source:
    """A model's files on this machine.

    `name` is the Hub id, or a local folder's own name. `files` maps file names to fingerprints. An adapter has a
    `base`. `notes` name the weights in the folder that are not loaded.
    """

    name: str
    revision: str
    folder: Path
    files: dict[str, str]
    notes: list[str]
    base: "Source | None" = None

    @property
    def all_files(self) -> dict[str, str]:
        """The fingerprints of its own files, and of its base's under `base/`."""
        return self.files | {f"base/{name}": found for name, found in (self.base.files if self.base else {}).items()}

    @property
    def weights_fingerprint(self) -> str:
        """One fingerprint for all the weights. An adapter's config counts too, since it scales the weights."""
        names = (".safetensors", ADAPTER_CONFIG)
        return fingerprints.of_listing({name: found for name, found in self.all_files.items() if name.endswith(names)})

    @property
    def config_fingerprint(self) -> str:
        return (self.base or self).files[CONFIG]

    @property
    def has_tokenizer(self) -> bool:
        return bool({"tokenizer.json", "tokenizer.model", "vocab.json"} & set(self.files))

    @property
    def license(self) -> Any:
        return license_in(self.folder) or (self.base and self.base.license)

    @contextmanager
    def hashed_files(self) -> Iterator[Path]:
        """Yield a folder of links to only the hashed files, so that a library which loads it can read nothing else."""
        with tempfile.TemporaryDirectory(prefix="lensport-") as folder:
            for name in self.files:
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).symlink_to(self.folder / name)
            yield Path(folder)


def license_in(folder: Path) -> Any:
    """Return the licence in the folder's model card: a name, a list of names, or None."""
    try:
        return huggingface_hub.ModelCard((folder / "README.md").read_text("utf-8-sig"), True).data.get("license")
    except (OSError, ValueError, yaml.YAMLError):
        return None


def pin(model: str, revision: str | None, base_model: str | None = None, base_revision: str | None = None) -> Source:
    """Fetch and fingerprint a model, or an adapter and its base. A folder's revision is a hash of its files.

    `base_model` replaces the base that an adapter names.
    """
    commit = None if Path(model).is_dir() else hub.resolve_commit(model, revision)
    # Links are not resolved, so that a link keeps the name that the user gave it.
    given = Path(os.path.abspath(model))  # noqa: PTH100
    folder = given if commit is None else _download(model, commit, [*_SMALL_FILES, "README.md"])
    base = _base_of(folder, model, base_model, base_revision, local=commit is None)
    weights = [ADAPTER_WEIGHTS] if base else _weight_files(folder, model, commit)
    if commit is not None:
        _download(model, commit, weights)
    for name in weights:
        if not (folder / name).is_file():
            raise LensportError(f"{model} has no {name}; only safetensors weights are loaded, never pickles")
    small = {path.relative_to(folder).as_posix() for pattern in _SMALL_FILES for path in folder.glob(pattern)}
    files = fingerprints.of_files(folder, small | set(weights))
    if commit is not None:
        return Source(model, commit, folder, files, [], base)
    found = fingerprints.of_listing(files).removeprefix("sha256:")[:40]
    if revision not in (None, found):
        raise LensportError(f"the files in {model} have revision {found}, not {revision}")
    others = sorted({path.name for path in folder.glob("*.safetensors")} - set(weights))
    notes = [f"The model's folder also holds {', '.join(others[:5])}, which was not loaded."] if others else []
    return Source(folder.name, found, folder, files, notes, base)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise LensportError(f"{path} is not a JSON object: {first_line(error)}") from error


def _download(repo: str, commit: str, patterns: list[str]) -> Path:
    # A star matches slashes too, so subfolders, which hold other formats of the model, must be excluded. The one that
    # may be wanted, `additional_chat_templates`, is let through by its first letter.
    ignored = ["*/*"] if not any("/" in pattern for pattern in patterns) else ["[!a]*/*"]
    with hub.hub_errors(repo):
        return Path(
            huggingface_hub.snapshot_download(repo, revision=commit, allow_patterns=patterns, ignore_patterns=ignored)
        )


def _base_of(folder: Path, model: str, given: str | None, revision: str | None, *, local: bool) -> Source | None:
    """Pin an adapter's base model, or return None if the folder holds no adapter."""
    if not (folder / ADAPTER_CONFIG).is_file():
        if given is not None or revision is not None:
            raise LensportError(f"{model} is no adapter, so it takes no --base or --base-revision")
        return None
    config = read_json(folder / ADAPTER_CONFIG)
    name = given or config.get("base_model_name_or_path")
    if not isinstance(name, str) or not name:
        raise LensportError(f"the adapter {model} names no base model; name one with --base")
    if not given and not local and Path(name).exists():
        raise LensportError(
            f"the adapter {model} names {brief(name)} as its base, which is a folder on this machine; "
            "if that is the one, confirm it with --base"
        )
    if Path(name).resolve() == folder.resolve():
        raise LensportError(f"{model} holds both a model and an adapter for it; move the adapter to its own folder")
    named_revision = None if given or Path(name).is_dir() else config.get("revision")
    try:
        base = pin(name, revision or named_revision)
    except (LensportError, RecursionError) as error:
        remedy = "" if given else ". To merge it into another model, pass --base MODEL"
        raise LensportError(f"the base {brief(name)} of the adapter {model}: {first_line(error)}{remedy}") from error
    if base.base is not None:
        raise LensportError(f"the base of the adapter {model} is an adapter too; merge that one first")
    return base


def _weight_files(folder: Path, model: str, commit: str | None) -> list[str]:
    """List the weight files that transformers would load. A model whose config is unsupported is refused first."""
    if not (folder / CONFIG).is_file():
        raise LensportError(f"{model} has no {CONFIG}, so it is not a transformers model")
    config = read_json(folder / CONFIG)
    check_config(folder, config)
    entry = config.get("transformers_weights")
    if entry is None:
        if commit is not None:
            _download(model, commit, [_WEIGHTS])
        entry = _INDEX if (folder / _INDEX).exists() and not (folder / _WEIGHTS).exists() else _WEIGHTS
    names = set(read_json(folder / entry).get("weight_map", {}).values()) if entry.endswith(".json") else {entry}
    for name in names:
        if not name.endswith(".safetensors") or name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise LensportError(f"{model} lists {brief(name)} as weights, which is no safetensors file of its own")
    return sorted(names)
