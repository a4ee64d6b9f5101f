"""SHA-256 fingerprints, written `sha256:` and 64 hex digits."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def of_bytes(*parts: bytes | memoryview) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return "sha256:" + digest.hexdigest()


def of_file(path: Path) -> str:
    with path.open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


def of_files(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """By name, in sorted order."""
    ordered = sorted(names)
    with ThreadPoolExecutor(4) as pool:
        return dict(zip(ordered, pool.map(of_file, (folder / name for name in ordered)), strict=True))


def of_listing(fingerprints: dict[str, str]) -> str:
    """One fingerprint for several named ones."""
    return of_bytes("".join(f"{value} {name}\n" for name, value in sorted(fingerprints.items())).encode())
