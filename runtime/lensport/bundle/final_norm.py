"""The gain of a model's final norm. Bundles of every format hold it only as a constant of `readout.onnx`.

Serving does without the onnx package, so the graph is read with protobuf, which comes with ONNX Runtime.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The numbers of the fields in onnx.proto.
_MODEL_GRAPH = 7
_GRAPH_NODE, _GRAPH_INITIALIZER = 1, 5
_NODE_INPUT, _NODE_OP_TYPE = 1, 4
_TENSOR_NAME, _TENSOR_RAW_DATA = 8, 9
_CENTERED = {b"LayerNormalization": True, b"RMSNormalization": False}


@dataclass(frozen=True, slots=True)
class FinalNorm:
    """A `centered` norm, such as LayerNorm, first removes its input's mean."""

    gain: NDArray[np.float32]  # [width]
    centered: bool


def final_norm_in(readout: bytes) -> FinalNorm:
    (graph,) = _field(readout, _MODEL_GRAPH)
    (node,) = [node for node in _field(graph, _GRAPH_NODE) if _field(node, _NODE_OP_TYPE)[0] in _CENTERED]
    name = _field(node, _NODE_INPUT)[1]
    (gain,) = [tensor for tensor in _field(graph, _GRAPH_INITIALIZER) if _field(tensor, _TENSOR_NAME) == [name]]
    return FinalNorm(np.frombuffer(_field(gain, _TENSOR_RAW_DATA)[0], "<f4"), _CENTERED[_field(node, _NODE_OP_TYPE)[0]])


def _field(message: bytes, number: int) -> list[Any]:
    """The values of one field of a serialized message."""
    from google.protobuf import empty_pb2, unknown_fields

    fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    return [field.data for field in fields if field.field_number == number]
