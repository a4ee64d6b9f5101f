"""Read lenses that have one array for each block, with their metadata in JSON files beside them.

jlens-qwen36 writes an `.npz` with the keys `J_0`, `J_1` and so on, and jlens-mlx a safetensors file with `0`, `1` and
so on. In both, the number is the block whose output J reads, and J is `[out, in]`.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lensport.errors import LensportError, brief
from lensport_exporter.lenses.metadata import describe, statements
from lensport_exporter.lenses.stored import StoredLens

# A metadata file is named like the lens's file, with one of these in place of its suffix.
SIDECARS = (".json", ".sidecar.json", ".provenance.json")
_MATRIX = re.compile(r"(?:J_)?(\d+)")
_MAY_BE_CHAINED = (
    "An .npz file does not say how it was fitted. jlens-qwen36's own fits multiply each layer's mean Jacobian, which "
    "only approximates the Jacobian lens."
)


def read_npz(path: Path) -> StoredLens:
    with np.load(path, allow_pickle=False) as file:
        arrays = {name: torch.from_numpy(file[name]) for name in file.files}
    return read_arrays(path, arrays, [_MAY_BE_CHAINED])


def read_arrays(path: Path, arrays: Mapping[str, Tensor], notes: list[str]) -> StoredLens:
    """Build a lens from named arrays. Scalars are metadata, and an unknown array is refused, since it might matter."""
    transports: dict[int, Tensor] = {}
    metadata: dict[str, Any] = {}
    for sidecar in filter(Path.is_file, map(path.with_suffix, SIDECARS)):
        metadata |= json.loads(sidecar.read_bytes())
    for name, array in arrays.items():
        if block := _MATRIX.fullmatch(name):
            transports[int(block[1])] = array.float()
        elif array.ndim == 0 or name == "source_layers":
            metadata[name] = array.tolist()
        else:
            raise LensportError(f"{path} is not a lens that lensport knows: its array {brief(name)} is no block's J")
    description = describe(path, metadata, add_bos=None)
    return StoredLens(
        path=path, transports=transports, description=description, stated=statements(metadata), notes=notes
    )
