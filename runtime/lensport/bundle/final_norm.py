"""A model's final norm, and the scale and soft cap of its logits.

Only `readout.onnx` holds these in bundles of every format. Serving does without the onnx package, so the graph is read
with protobuf, which comes with ONNX Runtime.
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
_NODE_OUTPUT = 2
_NODE_OP_TYPE = 4
_NODE_ATTRIBUTE = 5
_ATTRIBUTE_NAME = 1
_ATTRIBUTE_FLOAT = 2
_TENSOR_NAME = 8
_TENSOR_RAW_DATA = 9
_CENTERED = {b"LayerNormalization": True, b"RMSNormalization": False}


@dataclass(frozen=True, slots=True)
class FinalNorm:
    """`gain * x / sqrt(mean(x^2) + eps) + bias`. A `centered` norm, such as LayerNorm, first removes the mean of x."""

    gain: NDArray[np.float32]  # [width]
    centered: bool
    bias: NDArray[np.float32]  # [width]
    eps: float


@dataclass(frozen=True, slots=True)
class LogitFinish:
    """A logit is `softcap * tanh(z / softcap)`, or just `z`, where `z` is `scale` times the unembedding's output."""

    scale: float
    softcap: float | None


def final_norm_in(readout: bytes) -> FinalNorm:
    """Read the final norm from the content of `readout.onnx`."""
    graph = _Graph(readout)
    (norm,) = graph.nodes(*_CENTERED)
    _, gain_name, *bias_names = _field(norm, _NODE_INPUT)
    # An RMS norm's bias is added by a node of its own.
    for addition in graph.nodes(b"Add"):
        first, second = _field(addition, _NODE_INPUT)
        if first in _field(norm, _NODE_OUTPUT):
            bias_names.append(second)
    gain = graph.constant(gain_name)
    attributes = {_field(each, _ATTRIBUTE_NAME)[0]: each for each in _field(norm, _NODE_ATTRIBUTE)}
    (eps_bits,) = _field(attributes[b"epsilon"], _ATTRIBUTE_FLOAT)
    return FinalNorm(
        gain=gain,
        centered=_CENTERED[_field(norm, _NODE_OP_TYPE)[0]],
        bias=graph.constant(bias_names[0]) if bias_names else np.zeros_like(gain),
        eps=float(np.uint32(eps_bits).view(np.float32)),
    )


def logit_finish_in(readout: bytes) -> LogitFinish:
    """Read the scale and the soft cap from the content of `readout.onnx`, whose only products by a number they are."""
    graph = _Graph(readout)
    factors = [graph.constant(_field(node, _NODE_INPUT)[1]).item() for node in graph.nodes(b"Mul")[:2]]
    if not graph.nodes(b"Tanh"):
        return LogitFinish(factors[0] if factors else 1.0, None)
    scale_over_softcap, softcap = factors
    return LogitFinish(scale_over_softcap * softcap, softcap)


class _Graph:
    """The nodes and the float32 constants of a serialized model, without those of its branches and loops."""

    def __init__(self, model: bytes) -> None:
        (graph,) = _field(model, _MODEL_GRAPH)
        self._nodes, self._tensors = _field(graph, _GRAPH_NODE), _field(graph, _GRAPH_INITIALIZER)

    def nodes(self, *op_types: bytes) -> list[bytes]:
        return [node for node in self._nodes if _field(node, _NODE_OP_TYPE)[0] in op_types]

    def constant(self, name: bytes) -> NDArray[np.float32]:
        (tensor,) = [tensor for tensor in self._tensors if _field(tensor, _TENSOR_NAME) == [name]]
        return np.frombuffer(_field(tensor, _TENSOR_RAW_DATA)[0], "<f4")


def _field(message: bytes, number: int) -> list[Any]:
    """The values of one field of a serialized message."""
    from google.protobuf import empty_pb2, unknown_fields

    fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    return [field.data for field in fields if field.field_number == number]
