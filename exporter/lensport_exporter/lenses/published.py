"""Find the lens that `--lens` names: a path, a file in a Hub repository, or a collection's lens for this model."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import huggingface_hub
import yaml

from lensport.bundle import hub, layout
from lensport.bundle.folder import read_manifest
from lensport.errors import LensportError
from lensport_exporter.lenses.arrays import SIDECARS
from lensport_exporter.lenses.formats import LENS_FILES
from lensport_exporter.lenses.pickled import TUNED_CONFIG, TUNED_WEIGHTS

NEURONPEDIA = "neuronpedia/jacobian-lens"
# This is a Space, which has each lens in `lens/MODEL/`.
TUNED_LENSES = "AlignmentResearch/tuned-lens"
# These are the patterns of Neuronpedia's file names, for each kind of lens.
_FILE_NAMES = {"jlens": r"(.+)_jacobian_lens(?:_n\d+)?\.pt", "jpp": r"(.+)_jpp_lens(?:_n\d+)?\.pt"}
_ON_HUB = re.compile(
    r"(?:hf://(?:(?P<type>space|dataset)s/)?)?(?P<repo>\w[\w.-]*/[\w.-]+)"
    r"(?:@(?P<revision>[^/:]+))?(?:[/:](?P<path>.+))?"
)
_FILES_BESIDE = (layout.MANIFEST, layout.FIT_REPORT, layout.FIT_PROMPTS, TUNED_CONFIG)


@dataclass(frozen=True, slots=True)
class Located:
    """A lens's file or folder on this machine.

    `source` is what the manifest records to find it again: a Hub file at its commit, or a local name without its
    folder. `listed_for_model` is true if a collection lists the lens under this model.
    """

    path: Path
    source: str
    listed_for_model: bool = False


def locate_lens(source: str, model: str) -> Located:
    """Find the lens that `source` names, and download it if it is on the Hub.

    The forms are tried in this order:

    - `BUNDLE#NAME` is one of a bundle's lenses.
    - A local copy of Neuronpedia's collection gives its lens for `model`, and any other path gives itself.
    - `neuronpedia` and `tuned-lens` give those collections' lens for `model`. `:jpp` after Neuronpedia's asks for J++.
    - `owner/repo@revision/path`, or a URL that starts with `hf://`, is a file or folder on the Hub.
    """
    bundle, _, name = source.rpartition("#")
    if bundle and not Path(source).exists() and Path(bundle, layout.MANIFEST).is_file():
        artifacts = {lens.name: lens.artifact for lens in read_manifest(Path(bundle))[0].lensport.lenses}
        if name not in artifacts:
            raise LensportError(f"{bundle} has no lens {name!r}, only {', '.join(artifacts) or 'an unnamed one'}")
        return Located(Path(bundle, artifacts[name]), f"{Path(bundle).resolve().name}#{name}")
    place = re.sub(r":jpp(?=$|@)", "", source)
    kind, tag = ("jlens", "") if place == source else ("jpp", ":jpp")
    path = Path(place)
    listed = [file for each in _FILE_NAMES for file in path.glob(f"*/{each}/*/*")] if path.is_dir() else []
    if listed:
        chosen = _choose([file.relative_to(path).as_posix() for file in listed], kind, model, lambda name: path / name)
        return Located(path / chosen, path.resolve().name + tag, listed_for_model=True)
    if Path(source).exists():
        return Located(Path(source), Path(source).resolve().name)
    name, _, revision = place.partition("@")
    if name == "neuronpedia":
        commit = hub.resolve_commit(NEURONPEDIA, revision or None)
        chosen = _choose(
            hub.list_files(NEURONPEDIA, commit), kind, model, lambda name: _fetch(NEURONPEDIA, commit, name)
        )
        return Located(_fetch(NEURONPEDIA, commit, chosen), f"neuronpedia{tag}@{commit}", listed_for_model=True)
    if name == "tuned-lens":
        return _tuned_lens(model, revision or None)
    remote = _ON_HUB.fullmatch(source)
    if remote is None or not (remote["revision"] or source.startswith("hf://")):
        raise LensportError(
            f"no lens at {source}; give a file, a folder, owner/repo@revision/path, neuronpedia or tuned-lens"
        )
    repo = remote["repo"]
    repo_type = remote["type"] or "model"
    inner = (remote["path"] or "").strip("/")
    commit = hub.resolve_commit(repo, remote["revision"], repo_type)
    pinned = (f"hf://{repo_type}s/" if remote["type"] else "") + f"{repo}@{commit}/{inner}".rstrip("/")
    return Located(_fetch_lens(repo, repo_type, commit, inner), pinned)


def _tuned_lens(model: str, revision: str | None) -> Located:
    commit = hub.resolve_commit(TUNED_LENSES, revision, "space")
    listed = (
        re.fullmatch(f"lens/(.+)/{TUNED_WEIGHTS}", name) for name in hub.list_files(TUNED_LENSES, commit, "space")
    )
    folders = [f"lens/{found[1]}" for found in listed if found and same_model(found[1], model)]
    if not folders:
        raise LensportError(f"the Space {TUNED_LENSES} has no lens for {model}")
    if len(folders) > 1:
        sources = ", ".join(f"hf://spaces/{TUNED_LENSES}/{folder}" for folder in folders)
        raise LensportError(f"there are several tuned lenses for {model}; give --lens one of {sources}")
    return Located(
        _fetch_lens(TUNED_LENSES, "space", commit, folders[0]), f"tuned-lens@{commit}", listed_for_model=True
    )


def _fetch_lens(repo: str, repo_type: str, commit: str, inner: str) -> Path:
    """Download a lens file or folder of a repository, with the files that describe it."""
    given = PurePosixPath(inner)
    is_file = given.suffix in (".pt", ".pth", ".ckpt", ".safetensors", ".npz")
    lenses = [given] if is_file else [given / name for name in LENS_FILES]
    wanted = [*lenses, *(lenses[0].with_name(name) for name in _FILES_BESIDE)]
    wanted += [lens.with_suffix(suffix) for lens in lenses for suffix in SIDECARS]
    with hub.hub_errors(repo):
        snapshot = huggingface_hub.snapshot_download(
            repo, repo_type=repo_type, revision=commit, allow_patterns=[inner, *map(str, wanted)]
        )
    if not Path(snapshot, inner).exists():
        raise LensportError(f"{repo} has no lens at {inner or 'its top level'}")
    return Path(snapshot, inner)


def same_model(first: str, second: str) -> bool:
    """Say whether two names mean one model. Owners count only if both names have one, as `gpt2` has none."""
    if "/" not in first or "/" not in second:
        first = first.rpartition("/")[2]
        second = second.rpartition("/")[2]
    return first.casefold() == second.casefold()


def _fetch(repo: str, commit: str, name: str) -> Path:
    with hub.hub_errors(repo):
        return Path(huggingface_hub.hf_hub_download(repo, name, revision=commit))


def _choose(names: list[str], kind: str, model: str, fetch: Callable[[str], Path]) -> str:
    """Choose this model's lens among the file `names` of Neuronpedia's collection.

    A lens's model is named in the nearest `config.yaml` of its model's folder, or failing that in its file name. Of
    several lenses in one folder, the one with no count of prompts in its name is taken, or else the one with the
    largest count.
    """
    by_folder = {}
    for name in sorted(names, key=lambda name: (not re.search(r"_n\d+\.pt$", name), len(name), name)):
        folder, _, file = name.rpartition("/")
        if found := re.fullmatch(_FILE_NAMES[kind], file):
            configs = [c for c in names if c.endswith("/config.yaml") and c.split("/")[0] == name.split("/")[0]]
            configs.sort(key=lambda config: config != f"{folder}/config.yaml")
            if same_model((_listed_model(fetch(configs[0])) if configs else None) or found[1], model):
                by_folder[folder] = name
    matches = sorted(by_folder.values())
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
