"""`projection.onnx`: J, as an input, applied to some tokens at a run of sites."""

from pathlib import Path

from lensport.bundle import layout
from lensport_exporter.builder import FLOAT, INT64, GraphBuilder


def write_projection(folder: Path, width: int) -> None:
    graph = GraphBuilder("projection")
    residuals = graph.input("residuals", FLOAT, ["sites", "all_tokens", width])
    chosen = graph.Gather(residuals, graph.input("tokens", INT64, ["tokens"]), axis=1)
    centered = graph.Sub(chosen, graph.input("source_means", FLOAT, ["sites", 1, width]))
    # J on the left: the CPU would pack a right-hand matrix again on every run, which costs more than a step's product.
    columns = graph.MatMul(
        graph.input("transports", FLOAT, ["sites", width, width]), graph.Transpose(centered, perm=[0, 2, 1])
    )
    projections = graph.Add(graph.Transpose(columns, perm=[0, 2, 1]), graph.input("target_mean", FLOAT, [width]))
    graph.output("projections", projections, FLOAT, ["sites", "tokens", width])
    graph.save(folder / layout.PROJECTION)
