"""Interpret the metadata in other tools' lens files. Each tool has its own names for the same few facts."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from lensport.errors import LensportError, brief
from lensport_exporter.lenses.transports import Description

_LONGEST_STATEMENT = 500
_MODEL_KEYS = ("model_id", "model_name", "hf_model_name")
_RELEVANCE = re.compile(r"(?i)(?<![a-z])(relp|lrp|relevance|r[-_]lens)(?![a-z])")
# This matches TransformerLens's names for a block's output.
_BLOCK_OUTPUT = re.compile(r".*(hook_out|resid_post)")


def statements(found: Mapping[str, Any]) -> dict[str, str]:
    """Return the metadata as short texts for the manifest, without the name of the machine that made the fit."""
    plain = {key: value for key, value in found.items() if not isinstance(value, Tensor | None) and key != "host"}
    return {str(key): str(value)[:_LONGEST_STATEMENT] for key, value in plain.items()}


def describe(path: Path, metadata: Mapping[str, Any], *, add_bos: bool | None) -> Description:
    """Build the description of a Jacobian lens or an R-lens. One that reads anything but block outputs is refused."""
    require_block_outputs(path, metadata)
    stated = statements(metadata)
    return Description(
        method="relevance" if _is_relevance(path, stated) else "jacobian",
        target_block=integer(metadata.get("target_layer")),
        n_prompts=integer(metadata.get("n_prompts")),
        add_bos=add_bos,
        model_name=next((stated[key] for key in _MODEL_KEYS if key in stated), None),
    )


def require_block_outputs(path: Path, metadata: Mapping[str, Any]) -> None:
    """Refuse a lens whose metadata says that it reads some other vector than lensport's residuals."""
    stated = statements(metadata)
    processing = metadata.get("processing")
    if (point := stated.get("capture_point", "block_output")) != "block_output":
        raise LensportError(f"{path} has capture_point {brief(point)}, and lensport reads only block_output")
    if not _BLOCK_OUTPUT.fullmatch(hook := stated.get("hook_convention", "resid_post")):
        raise LensportError(f"{path} has hook_convention {brief(hook)}, and lensport reads only a block's output")
    if (reduction := stated.get("stream_reduce", "none")).lower() not in ("none", ""):
        raise LensportError(f"{path} has stream_reduce {brief(reduction)}: its model has several residual streams")
    if isinstance(processing, Mapping) and processing.get("compatibility_mode"):
        raise LensportError(f"{path} was fitted in TransformerLens's compatibility mode, which changes the residuals")


def integer(value: Any) -> int | None:
    return None if value is None else int(value)


def _is_relevance(path: Path, stated: dict[str, str]) -> bool:
    """Say whether a lens is an R-lens. Its `estimator` decides, or else any other setting or its folder's name."""
    if "estimator" in stated:
        return bool(_RELEVANCE.search(stated["estimator"]))
    settings = (text for key, text in stated.items() if key not in (*_MODEL_KEYS, "corpus"))
    return any(map(_RELEVANCE.search, settings)) or path.parent.name == "r-lens"
