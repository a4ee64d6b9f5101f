"""Collect the decoders' weights, and store each once, in files that are small enough for the Hub."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lensport.bundle import layout
from lensport.bundle.tensors import Deferred, write_tensors
from lensport_exporter.builder import GraphBuilder, Value
from lensport_exporter.layers.quantization import Storage
from lensport_exporter.tensorfile import deferred

_SHARD_BYTES = 5 * 10**9


class WeightStore:
    """The weights that the graphs have asked for. All graphs of one trace use the same names, and so share them."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.dtype = storage.dtype
        self._tensors: dict[str, NDArray[Any] | Deferred] = {}

    def matrix(self, graph: GraphBuilder, key: str, shape: tuple[int, ...], compute: Callable[[], Tensor]) -> Value:
        """Add a tensor in the bundle's dtype, which is computed only when it is written."""
        self._tensors[key] = deferred(self.dtype, shape, compute)
        return graph.external(key, self.dtype)

    def integers(self, graph: GraphBuilder, key: str, shape: tuple[int, ...], compute: Callable[[], Tensor]) -> Value:
        """Add a tensor of packed bytes, which is computed only when it is written."""
        self._tensors[key] = Deferred(np.dtype(np.uint8), shape, lambda: compute().numpy())
        return graph.external(key)

    def exact(self, graph: GraphBuilder, key: str, array: NDArray[Any]) -> Value:
        """Add a tensor that is stored as it is, with no rounding."""
        self._tensors[key] = array
        return graph.external(key)

    def write(self, folder: Path) -> None:
        shards: list[dict[str, NDArray[Any] | Deferred]] = [{}]
        for key, tensor in self._tensors.items():
            if shards[-1] and sum(each.nbytes for each in shards[-1].values()) + tensor.nbytes > _SHARD_BYTES:
                shards.append({})
            shards[-1][key] = tensor
        for index, shard in enumerate(shards):
            with (folder / layout.decoder_weights(index)).open("wb") as file:
                write_tensors(file, shard)
