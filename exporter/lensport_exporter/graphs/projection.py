"""Write `projection.onnx`, which takes J as an input and applies it to some tokens at consecutive sites."""

from pathlib import Path

from lensport.bundle import layout
from lensport_exporter.builder import FLOAT, INT64, GraphBuilder


def write_projection(folder: Path, width: int) -> None:
    graph = GraphBuilder("projection")
    residuals = graph.input("residuals", FLOAT, ["sites", "all_tokens", width])
    chosen = graph.Gather(residuals, graph.input("tokens", INT64, ["tokens"]), axis=1)
    centered = graph.Sub(chosen, graph.input("source_means", FLOAT, ["sites", 1, width]))
    # J goes on the left. The CPU would pack a right-hand matrix again on every run, which costs more than the product.
    columns = graph.MatMul(
        graph.input("transports", FLOAT, ["sites", width, width]), graph.Transpose(centered, perm=[0, 2, 1])
    )
    projections = graph.Add(graph.Transpose(columns, perm=[0, 2, 1]), graph.input("target_mean", FLOAT, [width]))
    graph.output("projections", projections, FLOAT, ["sites", "tokens", width])
    graph.save(folder / layout.PROJECTION)
