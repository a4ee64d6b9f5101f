"""Read and write lenses that are saved by `torch.save`.

These are the reference implementation's and TransformerLens's files, R-lenses, J++ lenses and tuned lenses. Only plain
tensors and containers are unpickled, so a file can't run code.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from lensport.errors import LensportError
from lensport_exporter import atomic
from lensport_exporter.lenses.metadata import describe, integer, require_block_outputs, statements
from lensport_exporter.lenses.stored import StoredLens
from lensport_exporter.lenses.transports import Description

TUNED_WEIGHTS = "params.pt"
TUNED_CONFIG = "config.json"
_TOP_LEVEL_METADATA = ("target_layer", "model_name", "model_revision", "corpus")
# A tuned lens's bias must be reproduced to within this share of its length.
_BIAS_TOLERANCE = 1e-3


def read_pickled(path: Path) -> StoredLens:
    """Read a `.pt` file, and recognise its format by its keys."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A refused pickle and a broken archive raise unrelated types.
        raise LensportError(f"{path} is not a .pt file of plain tensors; pickled code is never run") from error
    keys = set(content) if isinstance(content, dict) else set()
    if keys & {"J", "jacobian_sum"}:
        return _read_reference(path, content)
    if "parameters" in keys:
        return _read_jpp(path, content)
    if "0.weight" in keys:
        return _read_tuned(path, content)
    raise LensportError(f"{path} is not a lens: it has no `J`, `jacobian_sum`, `parameters` or `0.weight`")


def write_pt(stored: StoredLens, path: Path) -> None:
    """Save a lens in the reference's format, which leaves out the last block. It is float32, so it can't overflow."""
    blocks = sorted(stored.transports)[:-1]
    description = stored.description
    content = {
        "J": {block: stored.transports[block].float().clone() for block in blocks},
        "n_prompts": description.n_prompts or 0,
        "source_layers": blocks,
        "d_model": len(stored.transports[blocks[0]]),
        "lensport": {"model": description.model_name, **msgspec.to_builtins(description)},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic.replacing(path) as file:
        torch.save(content, file)


def _read_reference(path: Path, content: dict[str, Any]) -> StoredLens:
    """Read the reference's lens or checkpoint. That code puts a BOS before its prompts if the tokenizer has one."""
    metadata = {key: content.get(key) for key in _TOP_LEVEL_METADATA}
    for key in ("metadata", "provenance"):
        metadata |= {name: value for name, value in (content.get(key) or {}).items() if value is not None}
    matrices = content.get("J")
    count = content.get("n_prompts")
    notes = []
    if matrices is None:
        count = content["n_done"]
        if count < 1:
            raise LensportError(f"{path} is the checkpoint of a fit that finished no prompt")
        matrices = {block: total.float() / count for block, total in content["jacobian_sum"].items()}
        notes.append(f"{path.name} is the checkpoint of an unfinished fit, here averaged over its {count} prompts.")
    description = describe(path, metadata if count is None else metadata | {"n_prompts": count}, add_bos=True)
    stated = statements(metadata)
    if ours := content.get("lensport"):
        known = {"n_prompts": description.n_prompts, "model_name": ours.get("model"), **ours}
        description = msgspec.convert(known, Description)
    return StoredLens(path=path, transports=_by_block(matrices), description=description, stated=stated, notes=notes)


def _read_jpp(path: Path, content: dict[str, Any]) -> StoredLens:
    """Read a J++ lens, whose matrices are either keyed by block or listed in the order of `source_layers`."""
    config = content.get("config") or {}
    matrices = content["parameters"]["jacobians"]
    if not isinstance(matrices, Mapping):
        matrices = dict(zip(content["source_layers"], matrices, strict=True))
    stated = statements(config)
    require_block_outputs(path, config)
    description = Description(
        method="jpp",
        target_block=integer(config.get("relative_end_transport_layer", -1)),
        n_prompts=integer(config.get("num_prompts_trained_on")),
        add_bos=True,
        model_name=stated.get("hf_model_name"),
    )
    return StoredLens(path=path, transports=_by_block(matrices), description=description, stated=stated)


def _read_tuned(path: Path, content: dict[str, Tensor]) -> StoredLens:
    """Read a tuned lens, and rewrite its translators as a centered lens.

    Translator i reads block i's input, which is the output of block i - 1, and gives `h + A h + b`. That equals
    `J (h - mean)`, with `J = I + A` and with the mean that solves `J mean = -b`.
    """
    beside = path.with_name(TUNED_CONFIG)
    stated = statements(json.loads(beside.read_bytes()) if beside.is_file() else {})
    depth = sum(name.endswith(".weight") for name in content)
    width = len(content["0.weight"])
    transports = {}
    means = {}
    for block in range(depth - 1):
        transports[block] = torch.eye(width) + content[f"{block + 1}.weight"].float()
        bias = content.get(f"{block + 1}.bias", torch.zeros(width)).float()
        means[block] = -torch.linalg.solve_ex(transports[block].double(), bias.double()).result.float()
        if not (transports[block] @ means[block] + bias).norm() <= _BIAS_TOLERANCE * bias.norm():
            raise LensportError(f"{path}: translator {block + 1} is singular or not finite, so its bias can't be kept")
    return StoredLens(
        path=path,
        transports=transports,
        source_means=means,
        target_mean=torch.zeros(width),
        description=Description(method="tuned", model_name=stated.get("base_model_name_or_path")),
        depth=depth,
        stated=stated,
    )


def _by_block(matrices: Mapping[Any, Tensor]) -> dict[int, Tensor]:
    return {int(block): matrix.detach().float() for block, matrix in matrices.items()}
