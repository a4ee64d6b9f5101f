"""Read an export's recipe from the command line, a TOML file or a bundle's manifest."""

import tomllib
from pathlib import Path
from typing import Any

import msgspec

from lensport.bundle import layout
from lensport.bundle.folder import read_manifest
from lensport.errors import LensportError
from lensport_schemas.recipe import Recipe


def read_recipe(source: str, options: dict[str, Any], fit_options: dict[str, Any]) -> Recipe:
    """Build a recipe from a model, a TOML file or a manifest. Options that are not None override that `source`."""
    path = Path(source)
    if path.name == layout.MANIFEST:
        base = msgspec.to_builtins(read_manifest(path.parent)[0].lensport.recipe)
    elif path.suffix.lower() == ".toml":
        base = _read_toml(path)
    else:
        base = {"model": source}
    base |= {name: value for name, value in options.items() if value is not None}
    base["fit"] = base.get("fit", {}) | {name: value for name, value in fit_options.items() if value is not None}
    try:
        return msgspec.convert(base, Recipe)
    except msgspec.ValidationError as error:
        raise LensportError(f"bad setting for {source}: {error}") from error


def _read_toml(path: Path) -> dict[str, Any]:
    """Read a recipe file. A path in it is relative to the recipe, if a file exists there."""
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise LensportError(f"{path} is not UTF-8, which TOML requires") from error
    except tomllib.TOMLDecodeError as error:
        raise LensportError(f"{path} is not valid TOML: {error}") from error
    fit = content.setdefault("fit", {})
    if not isinstance(fit, dict):
        raise LensportError(f"{path}: `fit` must be a table")
    for table, keys in ((content, ("model", "base", "lens", "other_lenses")), (fit, ("corpus", "tune_on"))):
        table |= {key: _beside(path, table[key]) for key in keys if key in table}
    return content


def _beside(recipe: Path, value: Any) -> Any:
    """Resolve a path, a `NAME=PATH`, or a list of those against the recipe's folder."""
    if isinstance(value, list):
        return [_beside(recipe, each) for each in value]
    if not isinstance(value, str):
        return value
    name, equals, source = value.partition("=")
    if (recipe.parent / value).exists():
        return str(recipe.parent / value)
    return f"{name}={recipe.parent / source}" if equals and (recipe.parent / source).exists() else value
