"""Write the embedding file, and build the nodes of the model's head that all the readouts share."""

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
    """The model's head as the bundle stores it. Its methods add nodes to a graph.

    `key` names the unembedding in the embedding file, and is the embedding's own key if the two are equal. `real` and
    `words` are masks over the vocabulary. A token's *score* is its logit before the model's final scale and soft cap.

    A 16-bit unembedding is stored with rows of zeros up to a multiple of 128. A graph reads only the rows before those,
    unless its head `is_padded`.
    """

    head: Head
    key: str
    dtype: Precision
    real: NDArray[np.bool_]
    words: NDArray[np.bool_]
    is_padded: bool = False

    def padded(self) -> "StoredHead":
        """Return the head whose vocabulary includes the rows of zeros, which belong to no token."""
        padding = (0, _padding(len(self.real), self.dtype))
        return replace(self, real=np.pad(self.real, padding), words=np.pad(self.words, padding), is_padded=True)

    def row_inputs(self, graph: GraphBuilder) -> tuple[Value, Value]:
        """Declare a readout's two inputs: the vectors, which the graphs call `states`, and the rows to read."""
        return graph.input("states", FLOAT, ["states", self.head.weight.shape[1]]), graph.input("rows", INT64, ["rows"])

    def normed(self, graph: GraphBuilder, vectors: Value, rows: Value) -> Value:
        """Pick the rows, and apply the final norm to them."""
        return norm_node(graph, graph.Gather(vectors, rows), self.head.norm)

    def stored(self, graph: GraphBuilder) -> Value:
        """Return the unembedding `[vocabulary, width]` in its stored dtype."""
        return self._by_token(graph, self.key, self.dtype)

    def weight(self, graph: GraphBuilder) -> Value:
        """Return the unembedding in float32."""
        return graph.converted(self.stored(graph), "float32")

    def bias(self, graph: GraphBuilder) -> Value | None:
        return None if self.head.bias is None else self._by_token(graph, layout.UNEMBEDDING_BIAS_KEY, "float32")

    def token_ids(self, graph: GraphBuilder) -> Value:
        """Return all the ids `[vocabulary]`, as float32."""
        return graph.Range(0.0, float(len(self.real)), 1.0)

    def weights_of(self, graph: GraphBuilder, ids: Value) -> Value:
        """Return the unembedding rows of the tokens `ids`, as float32 `[rows, count, width]`."""
        return graph.converted(graph.Gather(self.stored(graph), ids), "float32")

    def rescored(self, graph: GraphBuilder, normed: Value, ids: Value, weights: Value | None = None) -> Value:
        """Score the tokens `ids` `[rows, count]` in float32. Pass their `weights` if those are already at hand."""
        weights = weights or self.weights_of(graph, ids)
        exact = graph.Squeeze(graph.MatMul(weights, graph.Unsqueeze(normed, [2])), [2])
        bias = self.bias(graph)
        return graph.Add(exact, graph.Gather(bias, ids)) if bias else exact

    def masked(self, graph: GraphBuilder, scores: Value) -> Value:
        """Give minus infinity to the ids that are not real tokens."""
        return scores if self.real.all() else graph.Where(self.real, scores, -np.inf)

    def filtered(self, graph: GraphBuilder, scores: Value, words_only: Value) -> Value:
        """Give minus infinity to the tokens that are not words, in the rows that have `words_only`."""
        return graph.Where(graph.And(graph.Unsqueeze(words_only, [1]), ~self.words), -np.inf, scores)

    def ranks(self, graph: GraphBuilder, scores: Value, own: Value, ids: Value) -> Value:
        """Rank the tokens `ids` `[..., 1]`, whose scores are `own`, among all the `scores`. Ties go to the lower id."""
        lower_id = graph.Less(self.token_ids(graph), graph.Cast(ids, to=FLOAT))
        ahead = graph.Or(graph.Greater(scores, own), graph.And(graph.Equal(scores, own), lower_id))
        # The count is in float32, which is exact below 2**24, and is a product, which needs no cuDNN. Both its operands
        # are plain matrices, since broadcasting uploads a table of addresses on every run, which a CUDA graph can't
        # hold.
        flags = graph.Flatten(graph.Cast(ahead, to=FLOAT), axis=-1)
        count = graph.Reshape(graph.MatMul(flags, graph.Expand(1.0, [len(self.real), 1])), graph.Shape(own, end=-1))
        return graph.Add(graph.Cast(count, to=INT64), 1)

    def log_normalizers(self, graph: GraphBuilder, scores: Value) -> Value:
        """Return each row's log-sum-exp, as one logit less its own LogSoftmax. That operator needs no cuDNN."""
        logits = self.finish(graph, scores)
        real_id = int(self.real.argmax())
        return graph.Sub(*(graph.Gather(source, real_id, axis=1) for source in (logits, graph.LogSoftmax(logits))))

    def finish(self, graph: GraphBuilder, scores: Value) -> Value:
        """Turn scores into logits. Ranking uses the scores, since a soft cap can make large ones equal."""
        scale = self.head.scale
        softcap = self.head.softcap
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
    """Write the embedding, the unembedding, its bias and its mean row. Rows past the last real token are left out."""
    head = loaded.structure.head
    vocabulary = loaded.text.prompter.vocabulary
    embedding = as_held(loaded.structure.model.get_input_embeddings().weight)[: vocabulary.rows]
    unembedding = as_held(head.weight)
    key = layout.EMBEDDING_KEY if torch.equal(embedding, unembedding) else "unembedding"
    (rows, width) = unembedding.shape
    padding = _padding(len(unembedding), dtype)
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
