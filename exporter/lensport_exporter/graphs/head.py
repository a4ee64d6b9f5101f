"""The embedding file, and the nodes of the head that the readout and the screen share."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from lensport.bundle import layout
from lensport.bundle.tensors import Deferred, write_tensors
from lensport_exporter.builder import FLOAT, INT64, GraphBuilder, Value
from lensport_exporter.layers.norm import norm_node
from lensport_exporter.layers.widening import as_held
from lensport_exporter.model.head import Head
from lensport_exporter.model.loaded import LoadedModel
from lensport_exporter.tensorfile import deferred
from lensport_schemas.recipe import Precision

_ROWS_AT_ONCE = 8192
# cuBLAS takes its quick 16-bit kernels only for aligned widths, and 128 is a whole tile of them.
_PRODUCT_MULTIPLE = 128


@dataclass(frozen=True, slots=True)
class StoredHead:
    """`key` names the unembedding in the embedding file. It is the embedding's own if the two are equal.

    A token's score is its logit before the model's final scale and soft cap. A 16-bit unembedding is stored with rows
    of zeros up to a multiple of 128. Graphs read only the rows before those, unless their head `is_padded`.
    """

    head: Head
    key: str
    dtype: Precision
    real: NDArray[np.bool_]
    words: NDArray[np.bool_]
    is_padded: bool = False

    def padded(self) -> "StoredHead":
        """The head whose vocabulary includes the rows of zeros, which no token owns."""
        padding = (0, _padding(len(self.real), self.dtype))
        return replace(self, real=np.pad(self.real, padding), words=np.pad(self.words, padding), is_padded=True)

    def row_inputs(self, graph: GraphBuilder) -> tuple[Value, Value]:
        return graph.input("states", FLOAT, ["states", self.head.weight.shape[1]]), graph.input("rows", INT64, ["rows"])

    def normed(self, graph: GraphBuilder, vectors: Value, rows: Value) -> Value:
        return norm_node(graph, graph.Gather(vectors, rows), self.head.norm)

    def stored(self, graph: GraphBuilder) -> Value:
        return self._by_token(graph, self.key, self.dtype)

    def weight(self, graph: GraphBuilder) -> Value:
        return graph.converted(self.stored(graph), "float32")

    def bias(self, graph: GraphBuilder) -> Value | None:
        return None if self.head.bias is None else self._by_token(graph, layout.UNEMBEDDING_BIAS_KEY, "float32")

    def token_ids(self, graph: GraphBuilder) -> Value:
        """`[vocabulary]`, in float32."""
        return graph.Range(0.0, float(len(self.real)), 1.0)

    def weights_of(self, graph: GraphBuilder, ids: Value) -> Value:
        """`[rows, count, width]`, in float32."""
        return graph.converted(graph.Gather(self.stored(graph), ids), "float32")

    def rescored(self, graph: GraphBuilder, normed: Value, ids: Value, weights: Value | None = None) -> Value:
        """The scores of the tokens `ids` `[rows, count]`, in float32. `weights` are theirs, if they are at hand."""
        weights = weights or self.weights_of(graph, ids)
        exact, bias = graph.Squeeze(graph.MatMul(weights, graph.Unsqueeze(normed, [2])), [2]), self.bias(graph)
        return graph.Add(exact, graph.Gather(bias, ids)) if bias else exact

    def masked(self, graph: GraphBuilder, scores: Value) -> Value:
        """Rows that no token owns get minus infinity."""
        return scores if self.real.all() else graph.Where(self.real, scores, -np.inf)

    def filtered(self, graph: GraphBuilder, scores: Value, words_only: Value) -> Value:
        return graph.Where(graph.And(graph.Unsqueeze(words_only, [1]), ~self.words), -np.inf, scores)

    def ranks(self, graph: GraphBuilder, scores: Value, own: Value, ids: Value) -> Value:
        """Of the tokens `ids` `[..., 1]`, whose scores are `own`. Ties go to the lower id."""
        lower_id = graph.Less(self.token_ids(graph), graph.Cast(ids, to=FLOAT))
        ahead = graph.Or(graph.Greater(scores, own), graph.And(graph.Equal(scores, own), lower_id))
        # Counted in float32, which is exact below 2**24, and by a product, which needs no cuDNN. It is of two plain
        # matrices, since a broadcast one uploads a table of addresses on every run, which a CUDA graph can't hold.
        flags = graph.Flatten(graph.Cast(ahead, to=FLOAT), axis=-1)
        count = graph.Reshape(graph.MatMul(flags, graph.Expand(1.0, [len(self.real), 1])), graph.Shape(own, end=-1))
        return graph.Add(graph.Cast(count, to=INT64), 1)

    def log_normalizers(self, graph: GraphBuilder, scores: Value) -> Value:
        """`logsumexp` of each row's logits, by way of LogSoftmax, which needs no cuDNN either."""
        logits, real_id = self.finish(graph, scores), int(self.real.argmax())
        return graph.Sub(*(graph.Gather(source, real_id, axis=1) for source in (logits, graph.LogSoftmax(logits))))

    def finish(self, graph: GraphBuilder, scores: Value) -> Value:
        """Scores as logits. Tokens are ranked by score, since a soft cap makes large ones equal."""
        scale, softcap = self.head.scale, self.head.softcap
        if softcap is None:
            return scores if scale == 1 else graph.Mul(scores, scale)
        # The CPU's Tanh can pass 1 by a rounding.
        capped = graph.Mul(graph.Clip(graph.Tanh(graph.Mul(scores, scale / softcap)), -1.0, 1.0), softcap)
        return graph.Where(graph.Less(graph.Abs(scores), np.inf), capped, scores)

    def _by_token(self, graph: GraphBuilder, key: str, dtype: Precision) -> Value:
        if self.is_padded or not _padding(len(self.real), self.dtype):
            return graph.external(key, dtype)
        return graph.first_rows(key, len(self.real), dtype)


def _padding(rows: int, dtype: Precision) -> int:
    return 0 if dtype == "float32" else -rows % _PRODUCT_MULTIPLE


def write_embeddings(folder: Path, loaded: LoadedModel, dtype: Precision) -> StoredHead:
    """Rows past the last real token are left out."""
    head, vocabulary = loaded.structure.head, loaded.text.prompter.vocabulary
    embedding = as_held(loaded.structure.model.get_input_embeddings().weight)[: vocabulary.rows]
    unembedding = as_held(head.weight)
    key = layout.EMBEDDING_KEY if torch.equal(embedding, unembedding) else "unembedding"
    (rows, width), padding = unembedding.shape, _padding(len(unembedding), dtype)
    tensors: dict[str, NDArray[Any] | Deferred] = {
        layout.EMBEDDING_KEY: deferred(dtype, tuple(embedding.shape), embedding.detach),
        key: deferred(dtype, (rows + padding, width), lambda: functional.pad(unembedding, (0, 0, 0, padding))),
    }
    real = torch.from_numpy(np.flatnonzero(vocabulary.real))
    total = torch.stack([unembedding[ids].double().sum(0) for ids in real.split(_ROWS_AT_ONCE)]).sum(0)
    tensors[layout.UNEMBEDDING_MEAN_KEY] = (total / len(real)).float().numpy()
    if head.bias is not None:
        tensors[layout.UNEMBEDDING_BIAS_KEY] = functional.pad(head.bias, (0, padding)).numpy()
    with (folder / layout.EMBEDDINGS).open("wb") as file:
        write_tensors(file, tensors)
    return StoredHead(head, key, dtype, vocabulary.real, vocabulary.words)
