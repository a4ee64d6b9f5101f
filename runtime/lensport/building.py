"""`export` and `fit` as functions. They need the `export` extra, which is imported only when one is called."""

from importlib import import_module
from os import PathLike
from typing import Any

_EXPORTER = "lensport_exporter.api"


def export(model: str | PathLike[str], out: str | PathLike[str], **options: Any) -> str:
    """Export a model with its lens as a validated bundle, as the command `lensport export` does.

    It needs the `export` extra. Unless `lens` is given, it fits a lens first.

    Args:
        model: A Hub id, a model's folder, a recipe's TOML file, or a bundle's `lens-manifest.json`.
        out: The folder to write the bundle to.
        **options: The command's options, with underscores for hyphens, such as `dtype="bfloat16"`,
            `method="mean-field"` or `max_seq_len=64`. `lens` is one source, a list of them, or a dictionary from each
            lens's name to its source. `sites` may be a list or a range.

    Returns:
        The bundle's digest, by which `lensport.open` can refuse any other bundle.
    """
    return str(import_module(_EXPORTER).export(model, out, **options))


def fit(model: str | PathLike[str], out: str | PathLike[str], **options: Any) -> None:
    """Fit a lens and store it in a folder, as the command `lensport fit` does. It needs the `export` extra.

    Args:
        model: A Hub id, a model's folder, a recipe's TOML file, or a bundle's `lens-manifest.json`.
        out: The lens's folder, which `export` takes as `lens`. A fit that is already there is resumed or extended.
        **options: The command's options, with underscores for hyphens, such as `corpus="prompts.txt"`, `prompts=64`
            or `sites=range(8, 24)`.
    """
    import_module(_EXPORTER).fit(model, out, **options)
