"""Write the int8 screen, which finds each row's likely top tokens in int8 and scores only those in float32.

`quantize.py` centers, rescales and randomly rotates the unembedding before rounding it. The rounding errors are then
nearly Gaussian, with a size that the graph computes for each row. Tokens are ranked by an upper bound, which is the
int8 score plus six standard deviations of that error. A row is *trusted* only if its k-th exact logit beats the bound
of every token that was left out.

The sample of residuals only tunes the rescaling. An unrepresentative sample only makes the screen slower.

`screen-normalizing.onnx` is the same graph with the normalizers of `screen_normalizer.py` added.
"""

from pathlib import Path

import numpy as np
from torch import Tensor

from lensport.bundle import layout
from lensport.bundle.tensors import write_tensors
from lensport_exporter.builder import BOOL, FLOAT, INT64, GraphBuilder
from lensport_exporter.graphs.head import StoredHead
from lensport_exporter.graphs.quantize import quantize
from lensport_exporter.graphs.rough_scores import RoughScores, last, stored
from lensport_exporter.graphs.screen_normalizer import Normalizer

# For a smaller vocabulary, the dense product is as quick.
_SMALLEST_VOCABULARY = 2048


def write_screen(folder: Path, head: StoredHead, residuals: Tensor) -> None:
    """Write the screen's weights and graphs, unless the vocabulary is small.

    `residuals` are a sample `[rows, width]`.
    """
    if head.real.sum() < _SMALLEST_VOCABULARY:
        return
    tensors = quantize(head, residuals)
    with (folder / layout.SCREEN_WEIGHTS).open("wb") as file:
        write_tensors(file, tensors)
    groups = len(tensors["screen.ids"])
    _screen(head, groups, normalizing=False).save(folder / layout.SCREEN)
    _screen(head, groups, normalizing=True).save(folder / layout.NORMALIZING_SCREEN)


def _screen(head: StoredHead, groups: int, *, normalizing: bool) -> GraphBuilder:
    graph = GraphBuilder("screen")
    rough = RoughScores(graph, head.normed(graph, *head.row_inputs(graph)), groups)
    k, count = graph.input("top_k", INT64, [1]), graph.input("candidates", INT64, [1])
    words_only = graph.input("words_only", BOOL, ["rows"])
    hidden = graph.And(graph.Unsqueeze(words_only, [1]), stored(graph, "non_words"))
    found = rough.candidates(graph, rough.rows, graph.Where(hidden, -np.inf, rough.slack), count)
    # The candidates are sorted by id, so that ties go to the lower one as they do in the dense readout.
    ids, order = graph.node("TopK", found.ids, count, outputs=2, largest=0)
    exact = head.rescored(graph, rough.normed, found.ids)
    values, places = graph.node("TopK", graph.GatherElements(exact, order, axis=1), k, outputs=2)
    clear = graph.Greater(last(graph, values), graph.Add(found.cutoff, rough.mean))
    trusted = graph.And(clear, graph.Greater(found.cutoff, -np.inf))
    graph.output("top_ids", graph.GatherElements(ids, places, axis=1), INT64, ["rows", "k"])
    graph.output("top_logits", head.finish(graph, values), FLOAT, ["rows", "k"])
    if normalizing:
        wanted, unwanted = graph.subgraph("normalize"), graph.subgraph("skip")
        normalizers, accurate = Normalizer(wanted, head, rough).of_all_rows(found, exact, words_only)
        for branch, results in (
            (wanted, (normalizers, wanted.And(trusted, accurate))),
            (unwanted, (rough.mean, trusted)),
        ):
            branch.output(None, results[0], FLOAT, ["rows", 1])
            branch.output(None, results[1], BOOL, ["rows", 1])
        normalize = graph.input("normalize", BOOL, [])
        normalizers, trusted = graph.node(
            "If", normalize, outputs=2, then_branch=wanted.body, else_branch=unwanted.body
        )
        graph.output("log_normalizers", graph.Squeeze(normalizers, [1]), FLOAT, ["rows"])
    graph.output("trusted", graph.Squeeze(trusted, [1]), BOOL, ["rows"])
    return graph
