"""Build ONNX graphs from Python expressions, with deterministic names and their large tensors in safetensors files."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes import common as passes

from lensport.bundle import layout
from lensport.bundle.tensors import TensorFile
from lensport_schemas.recipe import Precision

# At opset 25, Attention has no CUDA kernel.
OPSET = 24
CONTRIB = "com.microsoft"
_IR_VERSION = 11
FLOAT = ir.DataType.FLOAT
DOUBLE = ir.DataType.DOUBLE
BOOL = ir.DataType.BOOL
INT32 = ir.DataType.INT32
INT64 = ir.DataType.INT64
KINDS: dict[str, ir.DataType] = {"float32": FLOAT, "float16": ir.DataType.FLOAT16, "bfloat16": ir.DataType.BFLOAT16}
# These operators only move values about, so they can run before a widening as well as after it.
MOVING = frozenset({"Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"})

Value = ir.Value
Operand = Value | float | Sequence[int] | NDArray[Any] | None
Shape = Sequence[int | str | None]


def is_half(value: Value) -> bool:
    return value.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


class GraphBuilder:
    """An ONNX graph under construction. `graph.MatMul(a, b)` adds a node, and returns its output.

    An operand is a value or a constant: a Python float becomes float32, and ints become int64. A node whose first
    operand has 16 bits is assumed to give 16 bits. A `prefix` keeps the names apart from another builder's.
    """

    def __init__(self, name: str, parent: "GraphBuilder | None" = None, *, prefix: str = "") -> None:
        self.body = ir.Graph([], [], nodes=[], name=name, opset_imports={} if parent else {"": OPSET})
        self._root: GraphBuilder = parent._root if parent else self
        self._prefix = prefix
        self._numbers = itertools.count()
        self._constants: dict[tuple[str, tuple[int, ...], bytes], Value] = {}
        self._external: dict[str, Value] = {}
        self._first_rows: dict[str, tuple[str, int]] = {}
        self._casts: dict[tuple[Value, ir.DataType], Value] = {}

    def __getattr__(self, op: str) -> Callable[..., Value]:
        if not op[0].isupper():
            raise AttributeError(op)
        return partial(self._single, op)

    def node(self, op: str, *operands: Operand, outputs: int, domain: str = "", **attributes: Any) -> list[Value]:
        """Add a node with any number of outputs, and return them. An operand of None is an optional input left out."""
        inputs = [None if operand is None else self.constant(operand) for operand in operands]
        results = [Value(name=self._fresh(op)) for _ in range(outputs)]
        self.body.append(ir.node(op, inputs, attributes, domain=domain, outputs=results, name=results[0].name))
        if domain:
            self._root.body.opset_imports[domain] = 1
        first = inputs[0] if inputs else None
        for result in results:
            if op == "Cast":
                result.dtype = ir.DataType(attributes["to"])
            elif op != "Shape" and first is not None and first.dtype is not None and is_half(first):
                result.dtype = first.dtype
        return results

    def constant(self, value: Value | float | Sequence[int] | NDArray[Any]) -> Value:
        """Return a value for a constant, which is stored once in the graph however often it is used."""
        if isinstance(value, Value):
            return value
        kind = np.float32 if isinstance(value, float) else np.int64
        array = value if isinstance(value, np.ndarray) else np.array(value, kind)
        key = (array.dtype.str, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = Value(name=self._fresh("constant"), const_value=ir.tensor(array))
            self.body.register_initializer(self._constants[key])
        return self._constants[key]

    def external(self, key: str, dtype: Precision | None = None) -> Value:
        """Return a value for the tensor of this name in one of the safetensors files beside the saved graph."""
        kind = None if dtype is None else ir.TensorType(KINDS[dtype])
        return self._root._external.setdefault(key, Value(name=key, type=kind))

    def first_rows(self, key: str, rows: int, dtype: Precision) -> Value:
        """Return the first rows of a stored tensor.

        They point at the same bytes, so unlike a `Slice` this costs no copy.
        """
        name = layout.unpadded_key(key)
        self._root._first_rows[name] = (key, rows)
        return self.external(name, dtype)

    def converted(self, value: Value, dtype: Precision) -> Value:
        """Return a float tensor in `dtype`. It is cast only once, however often this is called."""
        kind = KINDS[dtype]
        if (value.dtype or FLOAT) == kind:
            return value
        if (value, kind) not in self._casts:
            self._casts[value, kind] = self.Cast(value, to=kind)
        return self._casts[value, kind]

    def reshaped(self, value: Value, shape: Sequence[int]) -> Value:
        """Reshape a value, skipping any reshapes just before. `shape` must have no 0, which would copy an old axis."""
        while (node := value.producer()) is not None and node.op_type == "Reshape" and node.inputs[0] is not None:
            value = node.inputs[0]
        return self.Reshape(value, shape)

    def input(self, name: str | None, kind: ir.DataType, shape: Shape) -> Value:
        """Declare an input. In a subgraph it needs no name, since inputs there go by position."""
        value = ir.val(name or self._fresh("input"), kind, ir.Shape(shape))
        self.body.inputs.append(value)
        return value

    def output(self, name: str | None, value: Value, kind: ir.DataType, shape: Shape) -> None:
        """Declare an output. The value itself is renamed where that is possible, since an `Identity` would copy it."""
        producer = value.producer()
        if producer is None or producer.graph is not self.body or value.is_graph_output():
            value = self.Identity(value)
        value.name, value.type, value.shape = name or value.name, ir.TensorType(kind), ir.Shape(shape)
        self.body.outputs.append(value)

    def subgraph(self, name: str) -> "GraphBuilder":
        """Start a branch or a loop's body, which may use this graph's values."""
        return GraphBuilder(name, self)

    def save(self, path: Path, *, weights_as_inputs: bool = False) -> None:
        """Write the graph. The safetensors files that it points into must already be beside `path`.

        With `weights_as_inputs` it points into no file, and whoever runs it must pass those tensors by name.
        """
        files = [TensorFile(file) for file in sorted(path.parent.glob("*.safetensors"))]
        for name, value in self._external.items():
            key, rows = self._first_rows.get(name, (name, None))
            file = next(file for file in files if key in file.extents)
            extent = file.extents[key]
            if rows is not None:
                extent = replace(extent, shape=(rows, *extent.shape[1:]))
            kind = value.dtype or ir.DataType.from_numpy(extent.dtype)
            shape = ir.Shape(extent.shape)
            if weights_as_inputs:
                value.type, value.shape = ir.TensorType(kind), shape
                self.body.inputs.append(value)
            else:
                value.const_value = ir.ExternalTensor(
                    file.path.name, extent.offset, extent.size, kind, shape=shape, name=name
                )
                self.body.register_initializer(value)
        model = ir.Model(self.body, ir_version=_IR_VERSION, producer_name="lensport")
        passes.RemoveUnusedNodesPass()(model)
        put_constants_first(self.body, self._external.values())
        path.write_bytes(ir.to_proto(model).SerializeToString(deterministic=True))

    def _single(self, op: str, *operands: Operand, **attributes: Any) -> Value:
        return self.node(op, *operands, outputs=1, **attributes)[0]

    def _fresh(self, stem: str) -> str:
        return f"{self._root._prefix}{stem}.{next(self._root._numbers)}"


def put_constants_first(graph: ir.Graph, weights: Iterable[Value] = ()) -> None:
    """Reorder the nodes so that each weight is widened just before its use, not all before the first block.

    ONNX Runtime orders nodes by a search back from the outputs, which visits first the operand that is last in the
    file. With the constant nodes first in the file, it computes a product's other operand before its weight.
    """
    constant = {*graph.initializers.values(), *weights}
    others = []
    for node in graph:
        branches = any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())
        if not branches and all(operand is None or operand in constant for operand in node.inputs):
            constant.update(node.outputs)
        else:
            others.append(node)
    graph.remove(others)
    graph.extend(others)
