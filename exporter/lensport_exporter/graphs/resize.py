"""`resize.onnx`: pad or crop a state tensor, so that the runtime can move cache rows without leaving the device."""

from pathlib import Path

from lensport import layout
from lensport_exporter.graphs.draft import FLOAT, HALF, INT64, Draft
from lensport_schemas.recipe import Precision


def write_resize(folder: Path, dtype: Precision) -> None:
    draft, kind = Draft("resize"), FLOAT if dtype == "float32" else HALF
    state = draft.input("state", kind, ["outer", "length", "inner"])
    resized = draft.Pad(state, draft.input("pads", INT64, [6]))
    draft.output("resized", resized, kind, ["new_outer", "new_length", "new_inner"])
    draft.save(folder / layout.RESIZE)
