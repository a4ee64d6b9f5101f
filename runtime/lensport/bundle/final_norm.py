"""Read the gain of a model's final norm, which a bundle holds only as a constant of `readout.onnx`.

Serving does without the onnx package, so the graph is read with protobuf, which comes with ONNX Runtime.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# These are the numbers of the fields in onnx.proto.
_MODEL_GRAPH = 7
_GRAPH_NODE = 1
_GRAPH_INITIALIZER = 5
_NODE_INPUT = 1
_NODE_OP_TYPE = 4
_TENSOR_NAME = 8
_TENSOR_RAW_DATA = 9
_CENTERED = {b"LayerNormalization": True, b"RMSNormalization": False}


@dataclass(frozen=True, slots=True)
class FinalNorm:
    """The norm before the unembedding. A `centered` one, such as LayerNorm, first subtracts its input's mean."""

    gain: NDArray[np.float32]  # [width]
    centered: bool


def final_norm_in(readout: bytes) -> FinalNorm:
    """Find the one norm in the bytes of `readout.onnx`."""
    (graph,) = _field(readout, _MODEL_GRAPH)
    (node,) = [node for node in _field(graph, _GRAPH_NODE) if _field(node, _NODE_OP_TYPE)[0] in _CENTERED]
    name = _field(node, _NODE_INPUT)[1]
    (gain,) = [tensor for tensor in _field(graph, _GRAPH_INITIALIZER) if _field(tensor, _TENSOR_NAME) == [name]]
    return FinalNorm(np.frombuffer(_field(gain, _TENSOR_RAW_DATA)[0], "<f4"), _CENTERED[_field(node, _NODE_OP_TYPE)[0]])


def _field(message: bytes, number: int) -> list[Any]:
    """Return the values of one field of a serialized message. To an empty message type, every field is unknown."""
    from google.protobuf import empty_pb2, unknown_fields

    fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    return [field.data for field in fields if field.field_number == number]
