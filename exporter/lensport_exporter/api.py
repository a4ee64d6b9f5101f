"""The exporter's commands as functions. They import torch only when run, so `lensport --help` works without it."""

import gc
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from lensport.bundle.sites import blocks_of
from lensport.errors import LensportError
from lensport_exporter.recipes import read_recipe
from lensport_schemas.recipe import FitSettings, Recipe

# This maps each fit setting to the name of its option.
_FIT_OPTIONS = {name: name for name in FitSettings.__struct_fields__} | {"dtype": "fit_dtype"}


def export(model: str | PathLike[str], out: str | PathLike[str], **options: Any) -> str:
    """Do the work of `lensport.export`."""
    recipe = _recipe(model, options)
    with export_extra():
        from lensport_exporter import pipeline
    return pipeline.export(recipe, Path(out))


def fit(model: str | PathLike[str], out: str | PathLike[str], **options: Any) -> bool:
    """Do the work of `lensport.fit`. Returns whether this process wrote the lens, as only one does under `torchrun`."""
    if unused := [name for name in ("lens", "quantize", "allow_other_model") if name in options]:
        raise LensportError(f"{unused[0]} is an option of export, not of fit")
    recipe = _recipe(model, {"fit_dtype": options.pop("dtype", None), **options})
    with export_extra():
        from lensport_exporter import pipeline
    return pipeline.fit(recipe, Path(out))


def add_lens(
    bundle: str,
    out: str | PathLike[str],
    lenses: Sequence[str] | None,
    *,
    name: str | None,
    allow_other_model: bool | None,
    threads: int | None,
    **options: Any,
) -> str:
    """Make a bundle with the stored `lenses` added, and one fitted lens if `options` has a `method`."""
    options = {key: value for key, value in options.items() if value not in (None, [], ())}
    recipe = None
    if "method" in options:
        recipe = _recipe(options.pop("model", ""), options | {"threads": threads})
    elif unused := [*options, *(["name"] if name else [])]:
        raise LensportError(f"--{unused[0].replace('_', '-')} is for a lens that is fitted, so it goes with --method")
    elif not lenses:
        raise LensportError("give a stored lens as NAME=SOURCE, or --method to fit one")
    with export_extra():
        from lensport_exporter import extension
    return extension.add_lenses(
        bundle,
        lenses or [],
        Path(out),
        fitted=None if recipe is None else extension.FittedLens(name or recipe.fit.method, recipe),
        allow_other_model=bool(allow_other_model),
        threads=threads,
    )


@contextmanager
def export_extra() -> Iterator[None]:
    """Prepare for importing the `export` extra inside the block. If it is missing, the error says how to install it."""
    for name, value in (("TRANSFORMERS_VERBOSITY", "error"), ("HF_HUB_DISABLE_TELEMETRY", "1")):
        os.environ.setdefault(name, value)
    # PyTorch then asks Linux for huge pages. Widening a weight otherwise spends half of its time on page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Importing and tracing make millions of lasting objects, which the collector would otherwise scan again and again.
    gc.set_threshold(50_000)
    try:
        yield
    except ModuleNotFoundError as error:
        raise LensportError(f"this command needs {error.name}: pip install 'lensport[export]'") from error


def _recipe(model: str | PathLike[str], options: dict[str, Any]) -> Recipe:
    """Build a recipe from keyword options. An option that is None or an empty list counts as not given."""
    options = {name: _plain(value) for name, value in options.items() if _is_given(value)}
    fit_options = {field: options.pop(name, None) for field, name in _FIT_OPTIONS.items()}
    if fit_options["sites"] is not None:
        fit_options["sites"] = blocks_of(fit_options["sites"])
    if isinstance(fit_options["tune_on"], str):
        fit_options["tune_on"] = [fit_options["tune_on"]]
    if isinstance(lenses := options.get("lens"), list | str):
        options["lens"], *options["other_lenses"] = [lenses] if isinstance(lenses, str) else lenses
    return read_recipe(os.fspath(model), options, fit_options)


def _is_given(value: Any) -> bool:
    return bool(value) if isinstance(value, list | tuple) else value is not None


def _plain(value: Any) -> Any:
    """Convert an option to plain values. Paths become text, arrays lists, and lenses by name `NAME=SOURCE`."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return [f"{name}={source}" for name, source in value.items()]
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_plain(each) for each in value]
    return os.fspath(value) if isinstance(value, PathLike) else value
