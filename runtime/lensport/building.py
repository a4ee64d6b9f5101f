"""`export` and `fit` as functions. They need the `export` extra, which is imported only when one is called."""

from importlib import import_module
from os import PathLike
from typing import Any

_EXPORTER = "lensport_exporter.api"


def export(model: str | PathLike[str], out: str | PathLike[str], **options: Any) -> str:
    """`lensport export`, with its options as keywords. Gives the bundle's digest.

    `lens` is a source, a list of them, or a dictionary of sources by name.
    """
    return str(import_module(_EXPORTER).export(model, out, **options))


def fit(model: str | PathLike[str], out: str | PathLike[str], **options: Any) -> None:
    """`lensport fit`, with its options as keywords."""
    import_module(_EXPORTER).fit(model, out, **options)
