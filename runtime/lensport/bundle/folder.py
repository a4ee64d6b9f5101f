"""A bundle on disk, opened only after every file has matched its hash."""

import re
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
from numpy.typing import NDArray

from lensport.bundle import fingerprints, layout
from lensport.bundle.final_norm import FinalNorm, LogitFinish, final_norm_in, logit_finish_in
from lensport.bundle.held import HeldFiles
from lensport.bundle.lenses import BundleLens, listed_lenses
from lensport.bundle.tensors import TensorFile
from lensport.errors import BadBundle, LensportError, brief
from lensport.text.prompts import Prompter
from lensport_schemas.manifest import BUNDLE_FORMAT, Manifest
from lensport_schemas.reports import Golden


@dataclass(frozen=True)
class Bundle:
    """An open bundle. Its parts are read when they are first used.

    `digest` is the manifest's fingerprint. The manifest holds the fingerprints of all the other files, so the digest
    identifies the whole bundle. A bundle that is still being exported holds no files open.
    """

    folder: Path
    manifest: Manifest
    digest: str
    held: HeldFiles

    @property
    def width(self) -> int:
        return self.manifest.target_site.width

    @cached_property
    def sites(self) -> list[str]:
        """The sites' names, in order of depth. The rest of the runtime refers to a site by its index in this list."""
        return [site.id for site in self.manifest.sites]

    @cached_property
    def prompter(self) -> Prompter:
        templates = {kind: self._text(name) for kind, name in layout.CHAT_TEMPLATES.items() if self.has(name)}
        return Prompter(self._text(layout.TOKENIZER), templates, self.manifest.lensport.text)

    @cached_property
    def embeddings(self) -> TensorFile:
        return self._tensors(layout.EMBEDDINGS)

    @property
    def unembedding(self) -> NDArray[Any]:
        """The unembedding as it is stored, `[vocabulary, width]`, without the rows of zeros that may pad it."""
        build = self.manifest.lensport
        return self.embeddings[build.unembedding_key][: build.text.embedding_rows]

    @cached_property
    def final_norm(self) -> FinalNorm:
        return final_norm_in(self.read(layout.READOUT))

    @cached_property
    def logit_finish(self) -> LogitFinish:
        return logit_finish_in(self.read(layout.READOUT))

    @cached_property
    def decoder_weights(self) -> list[TensorFile]:
        names = [name for name in self.manifest.lensport.files if re.fullmatch(r"decoder.*\.safetensors", name)]
        return [self._tensors(name) for name in names]

    @property
    def quantized_experts(self) -> list[str]:
        """The names of the experts' integer weights. Each has its scales under the same name with `.scales` added."""
        names = [name for file in self.decoder_weights for name in file.extents]
        return [name for name in names if name.startswith(layout.EXPERTS_PREFIX) and f"{name}.scales" in names]

    @cached_property
    def lenses(self) -> list[BundleLens]:
        blocks = [site.order for site in self.manifest.sites]
        return [
            BundleLens(lens, [blocks.index(block) for block in lens.blocks], self._tensors(lens.artifact))
            for lens in listed_lenses(self.manifest)
        ]

    @cached_property
    def golden(self) -> Golden:
        return msgspec.json.decode(self._text(layout.GOLDEN), type=Golden)

    def has(self, name: str) -> bool:
        """Say whether the manifest lists a file of this name."""
        return name in self.manifest.lensport.files

    def read(self, name: str) -> bytes:
        """Read a file through the handle that was hashed, and check that it still has that hash."""
        if (file := self.held.files.get(name)) is None:
            return (self.folder / name).read_bytes()
        with self.held.reading:
            file.seek(0)
            data = file.read()
        if fingerprints.of_bytes(data) != self.manifest.lensport.files[name].fingerprint:
            raise BadBundle(f"the bundle's {name} was rewritten while it was open; restart, to check it again")
        return data

    def _text(self, name: str) -> str:
        return self.read(name).decode()

    def _tensors(self, name: str) -> TensorFile:
        return TensorFile(self.folder / name, self.held.files.get(name))


def open_bundle(source: str | PathLike[str], *, revision: str | None = None, digest: str | None = None) -> Bundle:
    """Open a folder, or a Hub repository given as `owner/repo@revision`, and check all its files.

    If `revision` is given, the model's commit must be that one. If `digest` is given, the bundle's digest must be.
    """
    folder = locate(str(source))
    manifest, found = read_manifest(folder)
    if digest is not None and digest.lower().removeprefix("sha256:") != found.removeprefix("sha256:"):
        raise BadBundle(f"{folder} has digest {found}, not the pinned {brief(digest)}")
    if revision is not None and revision.lower() != manifest.model.revision:
        raise BadBundle(f"{folder} holds model revision {manifest.model.revision}, not the pinned {brief(revision)}")
    return Bundle(folder, manifest, found, _checked_files(folder, manifest))


def read_manifest(folder: Path) -> tuple[Manifest, str]:
    """Return a bundle's manifest and its digest. The files that the manifest lists are not checked."""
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


def locate(source: str, *, manifest_only: bool = False) -> Path:
    """Return a bundle's folder, first downloading it if `source` names a Hub repository."""
    if Path(source).is_dir():
        return Path(source)
    remote = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)@(\S+)", source)
    if remote is None:
        raise LensportError(f"no bundle at {source}; give a folder from `lensport export`, or owner/repo@revision")
    from lensport.bundle import hub

    names = None if manifest_only else lambda folder: list(read_manifest(folder)[0].lensport.files)
    return hub.download_bundle(remote[1], remote[2], names)


def _refuse_newer(path: Path, data: bytes) -> None:
    """Refuse a newer format before the manifest is parsed, so that the error says to upgrade, not what failed."""
    try:
        version = int(msgspec.json.decode(data)["lensport"]["format_version"])
    except (ValueError, KeyError, TypeError, RecursionError):
        return
    if version > BUNDLE_FORMAT:
        raise BadBundle(
            f"{path} has bundle format {version}, and this lensport reads up to {BUNDLE_FORMAT}; upgrade it"
        )


def _checked_files(folder: Path, manifest: Manifest) -> HeldFiles:
    """Open all the manifest's files, and check that each lies inside the bundle and has the right size and hash."""
    files = manifest.lensport.files
    artifacts = [lens.artifact for lens in manifest.lensport.lenses]
    required = [*layout.REQUIRED, *artifacts]
    if len(artifacts) > 1:
        required.append(layout.PROJECTION)
    if layout.SCREEN in files:
        required.append(layout.SCREEN_WEIGHTS)
    if manifest.lensport.attribution is not None:
        required.append(layout.ATTRIBUTION)
    for name in required:
        if name not in files:
            raise BadBundle(f"{folder / layout.MANIFEST} does not list {name}")
    for name, info in files.items():
        path = folder / name
        plain = re.fullmatch(r"\w[\w./-]*", name) and ".." not in PurePosixPath(name).parts
        if not plain or not path.resolve().is_relative_to(_home_of(folder)):
            raise BadBundle(f"{brief(name)} in {folder} points outside the bundle's folder")
        if not path.is_file():
            raise BadBundle(f"{path} is missing")
        if (size := path.stat().st_size) != info.size:
            raise BadBundle(
                f"{path} is {'truncated' if size < info.size else 'damaged'}: {size} bytes, not {info.size}"
            )
    held = HeldFiles(folder, files)
    for name, found in fingerprints.of_open_files(held.files).items():
        if found != files[name].fingerprint:
            raise BadBundle(f"{folder / name} is damaged: its hash is not the manifest's")
    return held


def _home_of(folder: Path) -> Path:
    """Return the folder that a bundle's files must really lie under, once links are followed.

    That is the bundle's own folder, except in the Hub's cache, where `REPO/snapshots/COMMIT` holds only links.
    """
    folder = folder.resolve()
    in_cache = folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")
    return folder.parents[2] if in_cache else folder
