"""An ONNX graph under construction, with deterministic names and its large tensors in safetensors files."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from lensport.bundle.tensors import TensorFile

# At opset 25, Attention has no CUDA kernel.
OPSET = 24
_IR_VERSION = 11
FLOAT, HALF, INT64, BOOL = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.INT64, TensorProto.BOOL

Operand = str | float | Sequence[int] | NDArray[Any]
Shape = Sequence[int | str | None]


class GraphBuilder:
    """`graph.MatMul(a, b)` adds a node and gives its output's name.

    An operand is a value's name or a constant: a Python float becomes float32, and ints become int64.
    """

    def __init__(self, name: str, numbers: Iterator[int] | None = None) -> None:
        self.proto = onnx.GraphProto(name=name)
        self._numbers = numbers or itertools.count()
        self._constants: dict[tuple[str, tuple[int, ...], bytes], str] = {}
        self._external: dict[str, str] = {}

    def __getattr__(self, op: str) -> Callable[..., str]:
        if not op[0].isupper():
            raise AttributeError(op)
        return partial(self._single, op)

    def node(self, op: str, *operands: Operand, outputs: int, **attributes: Any) -> list[str]:
        names = [self._fresh(op) for _ in range(outputs)]
        inputs = [self.constant(operand) for operand in operands]
        self.proto.node.append(helper.make_node(op, inputs, names, name=names[0], **attributes))
        return names

    def constant(self, value: Operand) -> str:
        if isinstance(value, str):
            return value
        kind = np.float32 if isinstance(value, float) else np.int64
        array = value if isinstance(value, np.ndarray) else np.array(value, kind)
        key = (array.dtype.str, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self._fresh("constant")
            self.proto.initializer.append(numpy_helper.from_array(array, self._constants[key]))
        return self._constants[key]

    def external(self, file: str, key: str) -> str:
        """A tensor of one of the bundle's safetensors files, under its name there."""
        self._external[key] = file
        return key

    def input(self, name: str | None, kind: int, shape: Shape) -> str:
        name = name or self._fresh("input")
        self.proto.input.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def output(self, name: str | None, value: str, kind: int, shape: Shape) -> None:
        """Renames the value's node output where it can, since an Identity would copy it."""
        name = name or self._fresh("output")
        if any(value in node.output for node in self.proto.node) and value not in _names(self.proto.output):
            _rename(self.proto, value, name)
        else:
            self.proto.node.append(helper.make_node("Identity", [value], [name], name=name))
        self.proto.output.append(helper.make_tensor_value_info(name, kind, shape))

    def subgraph(self, name: str) -> "GraphBuilder":
        """A branch or loop body, which may use this graph's values."""
        child = GraphBuilder(name, self._numbers)
        child._external = self._external
        return child

    def save(self, path: Path) -> None:
        """The safetensors files that it points into must already lie beside `path`."""
        model = helper.make_model(
            self.proto,
            ir_version=_IR_VERSION,
            opset_imports=[helper.make_opsetid("", OPSET)],
            producer_name="lensport",
        )
        extents = {file: TensorFile(path.parent / file).extents for file in set(self._external.values())}
        for key, file in self._external.items():
            extent = extents[file][key]
            kind = helper.np_dtype_to_tensor_dtype(extent.dtype)
            tensor = TensorProto(name=key, data_type=kind, dims=extent.shape, data_location=TensorProto.EXTERNAL)
            for field, value in (("location", file), ("offset", extent.offset), ("length", extent.size)):
                tensor.external_data.add(key=field, value=str(value))
            model.graph.initializer.append(tensor)
        path.write_bytes(model.SerializeToString(deterministic=True))

    def _single(self, op: str, *operands: Operand, **attributes: Any) -> str:
        return self.node(op, *operands, outputs=1, **attributes)[0]

    def _fresh(self, stem: str) -> str:
        return f"{stem}.{next(self._numbers)}"


def _names(values: Sequence[onnx.ValueInfoProto]) -> set[str]:
    return {value.name for value in values}


def _rename(graph: onnx.GraphProto, old: str, new: str) -> None:
    for node in graph.node:
        for names in (node.input, node.output):
            if old in names:
                names[:] = [new if name == old else name for name in names]
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                _rename(attribute.g, old, new)
