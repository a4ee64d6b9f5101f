"""The embedding file, and the nodes of the head that the readout and the screen share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lensport.bundle import layout
from lensport_exporter.builder import FLOAT, INT64, GraphBuilder
from lensport_exporter.layers.norm import norm_node
from lensport_exporter.model.head import Head
from lensport_exporter.model.loaded import LoadedModel
from lensport_exporter.tensorfile import Deferred, write_tensors
from lensport_schemas.recipe import Precision

_BIAS_KEY = "unembedding.bias"


@dataclass(frozen=True, slots=True)
class StoredHead:
    """`key` names the unembedding in the embedding file. It is the embedding's own if the two are equal."""

    head: Head
    key: str
    dtype: Precision
    real: NDArray[np.bool_]
    words: NDArray[np.bool_]

    def normed_rows(self, graph: GraphBuilder) -> str:
        """Declare the inputs `states` and `rows`, and give the chosen rows after the final norm."""
        states = graph.input("states", FLOAT, ["states", self.head.weight.shape[1]])
        return norm_node(graph, graph.Gather(states, graph.input("rows", INT64, ["rows"])), self.head.norm)

    def weight(self, graph: GraphBuilder, ids: str | None = None) -> str:
        """In float32: the whole matrix, or its rows at `ids`."""
        weight = graph.external(layout.EMBEDDINGS, self.key)
        weight = weight if ids is None else graph.Gather(weight, ids)
        return weight if self.dtype == "float32" else graph.Cast(weight, to=FLOAT)

    def bias(self, graph: GraphBuilder) -> str | None:
        return None if self.head.bias is None else graph.external(layout.EMBEDDINGS, _BIAS_KEY)

    def finish(self, graph: GraphBuilder, logits: str) -> str:
        scale, softcap = self.head.scale, self.head.softcap
        if softcap is not None:
            return graph.Mul(graph.Tanh(graph.Mul(logits, scale / softcap)), softcap)
        return logits if scale == 1 else graph.Mul(logits, scale)


def write_embeddings(folder: Path, loaded: LoadedModel, dtype: Precision) -> StoredHead:
    """Rows past the last real token are left out."""
    head, vocabulary = loaded.structure.head, loaded.text.prompter.vocabulary
    embedding = loaded.structure.model.get_input_embeddings().weight[: vocabulary.rows]
    key = layout.EMBEDDING_KEY if torch.equal(embedding, head.weight) else "unembedding"
    tensors: dict[str, NDArray[Any] | Deferred] = {
        name: Deferred(np.dtype(dtype), tuple(matrix.shape), matrix.numpy)
        for name, matrix in {layout.EMBEDDING_KEY: embedding, key: head.weight}.items()
    }
    mean = head.weight.numpy().mean(0, np.float64, where=vocabulary.real[:, None])
    tensors[layout.UNEMBEDDING_MEAN_KEY] = mean.astype(np.float32)
    if head.bias is not None:
        tensors[_BIAS_KEY] = head.bias.numpy()
    with (folder / layout.EMBEDDINGS).open("wb") as file:
        write_tensors(file, tensors)
    return StoredHead(head, key, dtype, vocabulary.real, vocabulary.words)
