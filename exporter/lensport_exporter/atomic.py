"""Files and folders that are replaced whole or not at all."""

import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import filelock
import msgspec

from lensport.errors import LensportError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    with replacing(path) as file:
        file.write(msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n")


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Keep a second lensport from writing the same folder. The lock dies with its process."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    path = folder.absolute().with_name(f".{folder.absolute().name}.lock")
    lock = filelock.FileLock(path)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise LensportError(f"another lensport is writing {folder}") from None
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        lock.release()


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """An empty folder that takes `folder`'s place if the block succeeds. Hold `exclusive(folder)` meanwhile."""
    stage = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(stage, ignore_errors=True)
    stage.mkdir()
    try:
        yield stage
        for path in stage.rglob("*"):
            if path.is_file():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
        if folder.exists():
            _exchange(stage, folder)
        else:
            stage.rename(folder)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _exchange(stage: Path, folder: Path) -> None:
    """In one step on Linux. Elsewhere a kill between the renames leaves the old folder as `NAME.previous`."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if rename and rename(_AT_FDCWD, bytes(stage), _AT_FDCWD, bytes(folder), _RENAME_EXCHANGE) == 0:
        return
    previous = folder.rename(folder.with_name(f"{folder.name}.previous"))
    try:
        stage.rename(folder)
    except OSError:
        previous.rename(folder)
        raise
    previous.rename(stage)
