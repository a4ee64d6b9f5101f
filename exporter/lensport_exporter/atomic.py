"""Replace files and folders either whole or not at all, even if the process is killed.

New content is written under a temporary name, flushed to disk, and then renamed. A folder that can't be renamed, such
as a mount point, has its files moved in one by one instead, in a way that a later run can finish.
"""

import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import filelock
import msgspec

from lensport.bundle import layout
from lensport.errors import LensportError

WORK_INSIDE = ".lensport"
# Under `WORK_INSIDE`, these are the new folder whose files are being moved in, and the list of old files to delete.
_READY = "ready"
_STALE = "stale.json"
# These are Linux's constants for `renameat2`.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a file to write. It takes the place of `path` only if the block succeeds."""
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


def link_or_copy(source: Path, path: Path) -> None:
    """Make `path` a hard link to `source`, which costs no space, or a copy if they are on different file systems."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.hardlink_to(source.resolve())
    except OSError:
        shutil.copyfile(source, path)


@dataclass(frozen=True, slots=True)
class Destination:
    """An output folder. Work in progress is kept beside it, or `inside` it if the folder can't be renamed."""

    folder: Path
    inside: bool

    @classmethod
    def of(cls, folder: Path) -> "Destination":
        folder = folder.resolve()
        return cls(folder, folder.is_dir() and (folder == Path.cwd() or not _reachable_by_rename(folder)))

    def work(self, suffix: str, *, hidden: bool = True) -> Path:
        """Return the path for one kind of work in progress, such as `.OUT.partial` beside the folder."""
        dot = "." if hidden else ""
        if self.inside:
            return self.folder / WORK_INSIDE / f"{dot}{suffix}"
        return self.folder.with_name(f"{dot}{self.folder.name}.{suffix}")

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keep a second lensport from writing the same folder. The lock ends with its process."""
        path = self.work("lock")
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise LensportError(f"another lensport is writing {self.folder}") from None
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()
                (self.folder / WORK_INSIDE).rmdir()
            lock.release()

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """Yield an empty folder, whose files replace all of the destination's if the block succeeds.

        The caller must hold `exclusive`.
        """
        stage = self.work("partial")
        shutil.rmtree(stage, ignore_errors=True)
        stage.mkdir()
        try:
            yield stage
            for name in file_names(stage):
                with (stage / name).open("rb") as file:
                    os.fsync(file.fileno())
            if self.inside:
                _move_files(stage, self.folder)
            elif self.folder.exists():
                _exchange(stage, self.folder)
            else:
                stage.rename(self.folder)
        finally:
            shutil.rmtree(stage, ignore_errors=True)


def finish_interrupted_move(folder: Path) -> None:
    """Complete a folder whose new files were moving in when their process was killed."""
    if (folder / WORK_INSIDE / _READY).is_dir():
        with Destination(folder, inside=True).exclusive():
            _move_ready_files(folder)


def file_names(folder: Path) -> set[str]:
    """Return the relative paths of all the files under a folder, except for lensport's own work in progress."""
    found = (path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir())
    return {path.as_posix() for path in found if path.parts[0] != WORK_INSIDE}


def _reachable_by_rename(folder: Path) -> bool:
    """Try a rename from beside the folder into it. `os.path.ismount` would miss a bind mount, such as Docker's."""
    probe = f".lensport-probe-{os.getpid()}"
    try:
        (folder.parent / probe).mkdir()
        (folder.parent / probe).rename(folder / probe).rmdir()
    except OSError:
        with suppress(OSError):
            (folder.parent / probe).rmdir()
        return False
    return True


def _move_files(stage: Path, folder: Path) -> None:
    """Move the stage's files into the folder.

    Until the stage is renamed, the old files are untouched. After that the move will be finished, now or by a later
    run.
    """
    write_json(folder / WORK_INSIDE / _STALE, sorted(file_names(folder) - file_names(stage)))
    try:
        stage.rename(folder / WORK_INSIDE / _READY)
        _move_ready_files(folder)
    except KeyboardInterrupt:
        _move_ready_files(folder)
        raise


def _move_ready_files(folder: Path) -> None:
    """Delete the stale files and move the new ones in. This can be run again after a stop at any point.

    The manifest goes last, so that a mix of two bundles fails its hashes.
    """
    ready = folder / WORK_INSIDE / _READY
    stale = folder / WORK_INSIDE / _STALE
    if ready.is_dir():
        # The folder may have come from anywhere, so only names that really lie in it count.
        for name in file_names(folder) & msgspec.json.decode(stale.read_bytes(), type=set[str]):
            (folder / name).unlink()
        for name in sorted(file_names(ready), key=lambda name: name in (layout.MANIFEST, layout.DIGEST)):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (ready / name).replace(folder / name)
        shutil.rmtree(ready)
    stale.unlink(missing_ok=True)


def _exchange(stage: Path, folder: Path) -> None:
    """Swap the two folders.

    Linux does that in one step. Elsewhere, a kill between the renames leaves the old folder as `NAME.previous`.
    """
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
