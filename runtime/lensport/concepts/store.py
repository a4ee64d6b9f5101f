"""Keep each bundle's background in the user's cache folder, so that it is measured once."""

import logging
import os
from contextlib import ExitStack, suppress
from dataclasses import fields
from pathlib import Path

import filelock

from lensport.bundle import fingerprints
from lensport.bundle.tensors import TensorFile, write_tensors
from lensport.concepts.background import LONGEST_TEXT, Background, measure_background, ordinary_text
from lensport.concepts.passes import Passes

# Raise this whenever the method of measuring changes.
_VERSION = 1
_NAMES = [field.name for field in fields(Background)]

log = logging.getLogger("lensport")


def cache_folder() -> Path:
    if folder := os.environ.get("LENSPORT_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "lensport")  # noqa: PTH111


def background_of(passes: Passes) -> Background:
    """Load a bundle's background from the cache, or measure it if it is missing or damaged.

    If several processes need it at once, one measures it and the others wait.
    """
    identity = f"{_VERSION} {passes.bundle.digest} {min(passes.context, LONGEST_TEXT)} {ordinary_text()}"
    name = fingerprints.of_bytes(identity.encode()).removeprefix("sha256:")[:32]
    path = cache_folder() / "backgrounds" / f"{name}.safetensors"
    with ExitStack() as stack:
        with suppress(OSError):  # A folder that can't be written may still hold the file.
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path.with_suffix(".lock")))
        if (stored := _load(path)) is not None:
            return stored
        measured = measure_background(passes)
        try:
            _save(path, measured)
        except OSError as error:
            log.warning("the concepts' background could not be kept (%s); set LENSPORT_CACHE to another folder", error)
        # The mapped file is preferred, since the system can drop its pages when memory is short.
        return _load(path) or measured


def _load(path: Path) -> Background | None:
    try:
        file = TensorFile(path)
        background = Background(*(file[name] for name in _NAMES))
        return background if file.metadata["lensport"] == _checksum(background) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _save(path: Path, background: Background) -> None:
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            write_tensors(file, {name: getattr(background, name) for name in _NAMES}, _checksum(background))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _checksum(background: Background) -> str:
    return fingerprints.of_bytes(*(getattr(background, name).data for name in _NAMES))
