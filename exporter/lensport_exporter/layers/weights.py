"""The decoders' weights: stored once, at the bundle's dtype, in files that the Hub takes."""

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
    """Every graph over one trace asks for the same tensors by the same names."""

    def __init__(self, storage: Storage) -> None:
        self.storage, self.dtype = storage, storage.dtype
        self._tensors: dict[str, NDArray[Any] | Deferred] = {}

    def matrix(self, graph: GraphBuilder, key: str, shape: tuple[int, ...], compute: Callable[[], Tensor]) -> Value:
        """Rounded to the bundle's dtype, and computed only when it is written."""
        self._tensors[key] = deferred(self.dtype, shape, compute)
        return graph.external(key, self.dtype)

    def integers(self, graph: GraphBuilder, key: str, shape: tuple[int, ...], compute: Callable[[], Tensor]) -> Value:
        self._tensors[key] = Deferred(np.dtype(np.uint8), shape, lambda: compute().numpy())
        return graph.external(key)

    def exact(self, graph: GraphBuilder, key: str, array: NDArray[Any]) -> Value:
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
