"""A bundle on disk, opened only after every file has matched its hash."""

import re
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path, PurePosixPath

import msgspec

from lensport.bundle import fingerprints, layout
from lensport.bundle.tensors import TensorFile
from lensport.errors import BadBundle, LensportError, brief
from lensport.text.prompts import Prompter
from lensport_schemas.manifest import BUNDLE_FORMAT, Manifest
from lensport_schemas.reports import Golden


@dataclass(frozen=True)
class Bundle:
    """`digest` is the manifest's fingerprint, and the manifest holds those of all the other files."""

    folder: Path
    manifest: Manifest
    digest: str

    @property
    def width(self) -> int:
        return self.manifest.target_site.width

    @cached_property
    def sites(self) -> list[str]:
        return [site.id for site in self.manifest.sites]

    @cached_property
    def prompter(self) -> Prompter:
        template = self._text(layout.CHAT_TEMPLATE) if self.has(layout.CHAT_TEMPLATE) else None
        return Prompter(self._text(layout.TOKENIZER), template, self.manifest.lensport.text)

    @cached_property
    def embeddings(self) -> TensorFile:
        return TensorFile(self.folder / layout.EMBEDDINGS)

    @cached_property
    def decoder_weights(self) -> list[TensorFile]:
        names = [name for name in self.manifest.lensport.files if re.fullmatch(r"decoder.*\.safetensors", name)]
        return [TensorFile(self.folder / name) for name in names]

    @cached_property
    def transports(self) -> TensorFile:
        return TensorFile(self.folder / layout.TRANSPORTS)

    @cached_property
    def golden(self) -> Golden:
        return msgspec.json.decode(self._text(layout.GOLDEN), type=Golden)

    def has(self, name: str) -> bool:
        return name in self.manifest.lensport.files

    def _text(self, name: str) -> str:
        return (self.folder / name).read_bytes().decode()


def open_bundle(source: str | PathLike[str], *, revision: str | None = None, digest: str | None = None) -> Bundle:
    """`source` is a folder or a Hub `repo@revision`. `revision` pins the model's commit, `digest` the bundle."""
    folder = _locate(str(source))
    manifest, found = read_manifest(folder)
    if digest is not None and digest.lower().removeprefix("sha256:") != found.removeprefix("sha256:"):
        raise BadBundle(f"{folder} has digest {found}, not the pinned {brief(digest)}")
    if revision is not None and revision.lower() != manifest.model.revision:
        raise BadBundle(f"{folder} holds model revision {manifest.model.revision}, not the pinned {brief(revision)}")
    _check_files(folder, manifest)
    return Bundle(folder, manifest, found)


def read_manifest(folder: Path) -> tuple[Manifest, str]:
    """The manifest and its fingerprint. The files that it lists are not checked."""
    path = folder / layout.MANIFEST
    for name in (layout.MANIFEST, layout.DIGEST):
        if not (folder / name).is_file():
            raise BadBundle(f"{folder} is not a whole bundle: {name} is missing")
    data = path.read_bytes()
    _refuse_newer(path, data)
    digest = fingerprints.of_bytes(data)
    if (folder / layout.DIGEST).read_bytes() != layout.digest_line(digest):
        raise BadBundle(f"{path} does not match {layout.DIGEST}; one of the two is damaged")
    try:
        return msgspec.json.decode(data, type=Manifest), digest
    except ValueError as error:
        raise BadBundle(f"{path} is not a lensport manifest: {error}") from error


def _locate(source: str) -> Path:
    if Path(source).is_dir():
        return Path(source)
    remote = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)@(\S+)", source)
    if remote is None:
        raise LensportError(f"no bundle at {source}; give a folder from `lensport export`, or owner/repo@revision")
    from lensport.bundle import hub

    return hub.download_bundle(remote[1], remote[2])


def _refuse_newer(path: Path, data: bytes) -> None:
    try:
        version = int(msgspec.json.decode(data)["lensport"]["format_version"])
    except (ValueError, KeyError, TypeError, RecursionError):
        return
    if version > BUNDLE_FORMAT:
        raise BadBundle(
            f"{path} has bundle format {version}, and this lensport reads up to {BUNDLE_FORMAT}; upgrade it"
        )


def _check_files(folder: Path, manifest: Manifest) -> None:
    files = manifest.lensport.files
    for name in (*layout.REQUIRED, *([layout.SCREEN_WEIGHTS] if layout.SCREEN in files else [])):
        if name not in files:
            raise BadBundle(f"{folder / layout.MANIFEST} does not list {name}")
    for name, info in files.items():
        path = folder / name
        plain = re.fullmatch(r"\w[\w./-]*", name) and ".." not in PurePosixPath(name).parts
        if not plain or not path.resolve().is_relative_to(folder.resolve()):
            raise BadBundle(f"{brief(name)} in {folder} points outside the bundle's folder")
        if not path.is_file():
            raise BadBundle(f"{path} is missing")
        if (size := path.stat().st_size) != info.size:
            raise BadBundle(
                f"{path} is {'truncated' if size < info.size else 'damaged'}: {size} bytes, not {info.size}"
            )
    for name, found in fingerprints.of_files(folder, files).items():
        if found != files[name].fingerprint:
            raise BadBundle(f"{folder / name} is damaged: its hash is not the manifest's")
