"""SHA-256 fingerprints of bytes and files. Each is written as `sha256:` and 64 hex digits."""

import hashlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

# hashlib releases the GIL, so several files can be hashed at once.
_THREADS = 4


def of_bytes(*parts: bytes | memoryview) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return "sha256:" + digest.hexdigest()


def of_file(path: Path) -> str:
    with path.open("rb") as file:
        return _of_open_file(file)


def of_open_files(files: Mapping[str, BinaryIO]) -> dict[str, str]:
    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(zip(files, pool.map(_of_open_file, files.values()), strict=True))


def _of_open_file(file: Any) -> str:
    return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


def of_files(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Return the fingerprints of some of a folder's files, by name and in sorted order."""
    ordered = sorted(names)
    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(zip(ordered, pool.map(of_file, (folder / name for name in ordered)), strict=True))


def of_listing(fingerprints: dict[str, str]) -> str:
    """Combine several named fingerprints into one, whatever their order."""
    return of_bytes("".join(f"{value} {name}\n" for name, value in sorted(fingerprints.items())).encode())
