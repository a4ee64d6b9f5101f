"""Find the lens that `--lens` names: a path, a file in a Hub repository, or Neuronpedia's for this model."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
import yaml

from lensport.bundle import hub, layout
from lensport.errors import LensportError

NEURONPEDIA = "neuronpedia/jacobian-lens"
_SUFFIX = "_jacobian_lens.pt"
_ON_HUB = re.compile(r"(?:hf://)?(?P<repo>\w[\w.-]*/[\w.-]+)(?:@(?P<revision>[^/:]+))?(?:[/:](?P<path>.+))?")
_FOLDER_FILES = (layout.TRANSPORTS, layout.MANIFEST, layout.FIT_REPORT, layout.FIT_PROMPTS)


@dataclass(frozen=True, slots=True)
class Located:
    """`source` finds the same lens again: a Hub file at its commit, or a local name without its folder."""

    path: Path
    source: str
    listed_for_model: bool = False


def locate_lens(source: str, model: str) -> Located:
    path = Path(source)
    if path.is_dir() and (names := [p.relative_to(path).as_posix() for p in path.glob("*/jlens/*/*")]):
        return Located(path / _choose(names, model, lambda name: path / name), path.resolve().name, True)
    if path.exists():
        return Located(path, path.resolve().name)
    name, _, revision = source.partition("@")
    if name == "neuronpedia":
        commit = hub.resolve_commit(NEURONPEDIA, revision or None)
        names = hub.list_files(NEURONPEDIA, commit)
        chosen = _choose(names, model, lambda name: _fetch(NEURONPEDIA, commit, name))
        return Located(_fetch(NEURONPEDIA, commit, chosen), f"neuronpedia@{commit}", True)
    remote = _ON_HUB.fullmatch(source)
    if remote is None or not (remote["revision"] or source.startswith("hf://")):
        raise LensportError(f"no lens at {source}; give a file, a folder, owner/repo@revision/path or neuronpedia")
    repo, inner = remote["repo"], (remote["path"] or "").strip("/")
    commit = hub.resolve_commit(repo, remote["revision"])
    pinned = f"{repo}@{commit}/{inner}".rstrip("/")
    if inner.endswith((".pt", ".pth", ".ckpt")):
        return Located(_fetch(repo, commit, inner), pinned)
    folder = inner.rpartition("/")[0] if inner.endswith(".safetensors") else inner
    wanted = [inner, *(f"{folder}/{file}".lstrip("/") for file in _FOLDER_FILES)]
    with hub.hub_errors(repo):
        snapshot = huggingface_hub.snapshot_download(repo, revision=commit, allow_patterns=wanted)
    return Located(Path(snapshot) / inner, pinned)


def same_model(first: str, second: str) -> bool:
    """Owners are compared only if both names have one, as `gpt2` and `openai-community/gpt2` are one model."""
    if "/" not in first or "/" not in second:
        first, second = first.rpartition("/")[2], second.rpartition("/")[2]
    return first.casefold() == second.casefold()


def _fetch(repo: str, commit: str, name: str) -> Path:
    with hub.hub_errors(repo):
        return Path(huggingface_hub.hf_hub_download(repo, name, revision=commit))


def _choose(names: list[str], model: str, fetch: Callable[[str], Path]) -> str:
    """A lens's model is in the `config.yaml` beside it, or failing that, in its file name."""
    matches = []
    for name in sorted(name for name in names if name.endswith(_SUFFIX)):
        folder, _, file = name.rpartition("/")
        listed = _listed_model(fetch(f"{folder}/config.yaml")) if f"{folder}/config.yaml" in names else None
        if same_model(listed or file.removesuffix(_SUFFIX), model):
            matches.append(name)
    if not matches:
        raise LensportError(f"Neuronpedia has no lens for {model}; fit one with `lensport fit`")
    if len(matches) > 1:
        raise LensportError(f"Neuronpedia has several lenses for {model}; give --lens one of {', '.join(matches)}")
    return matches[0]


def _listed_model(path: Path) -> str | None:
    try:
        config = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError:
        return None
    name = config.get("hf_model_name") if isinstance(config, dict) else None
    return name if isinstance(name, str) else None
