"""Write `resize.onnx`, which pads or crops a state tensor, so that cache rows can move without leaving the device."""

from pathlib import Path

from lensport.bundle import layout
from lensport_exporter.builder import INT64, KINDS, GraphBuilder
from lensport_schemas.recipe import Precision


def write_resize(folder: Path, dtype: Precision) -> None:
    graph = GraphBuilder("resize")
    kind = KINDS[dtype]
    state = graph.input("state", kind, ["outer", "length", "inner"])
    resized = graph.Pad(state, graph.input("pads", INT64, [6]))
    graph.output("resized", resized, kind, ["new_outer", "new_length", "new_inner"])
    graph.save(folder / layout.RESIZE)
