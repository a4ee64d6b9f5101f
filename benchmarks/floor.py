"""The least time that this processor needs for a request, from its measured matrix rates and memory bandwidth."""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import helper, numpy_helper

from benchmarks.serving import manifest_of
from lensport.backend.host import usable_cores
from lensport.backend.providers.provider import onnx_runtime

WIDTH, COLUMNS, ROWS = 768, 131072, 128


@dataclass
class Rates:
    """Multiply-adds a second in float32 and int8, and bytes a second."""

    float32: float
    int8: float
    bandwidth: float


class Gauge:
    """Sampled between the contenders' turns, since a shared machine's rates change by the minute."""

    def __init__(self):
        self._floats, self._integers = (
            _product("MatMul", np.float32, np.float32),
            _product("MatMulInteger", np.uint8, np.int8),
        )
        self._samples = []

    def sample(self):
        self._samples += [(self._floats(ROWS), self._integers(ROWS), self._floats(1)) for _ in range(3)]

    def rates(self):
        (floats, integers, single), size = np.median(self._samples, 0), WIDTH * COLUMNS
        return Rates(ROWS * size / floats, ROWS * size / integers, 4 * size / single)


def floor_seconds(bundle, rates, prompt, new_tokens, *, int8):
    """Each product takes the longer of its arithmetic and of reading its weights once. All else is free."""
    manifest = manifest_of(bundle)
    width, sites = manifest["target_site"]["width"], len(manifest["sites"])
    blocks = Path(bundle, "decoder.safetensors").stat().st_size / 4 + (sites - 1) * width**2
    head = manifest["tokenizer"]["vocabulary_size"] * width
    head_rate, head_bytes = (rates.int8, head) if int8 else (rates.float32, 4 * head)

    def call(tokens):
        decoder = max(tokens * blocks / rates.float32, 4 * blocks / rates.bandwidth)
        return decoder + max(tokens * (2 * sites - 1) * head / head_rate, head_bytes / rates.bandwidth)

    return call(prompt) + new_tokens * call(1)


def _product(op, dtype, weight_dtype):
    """A function that gives the seconds for a product of so many rows."""
    ort, weight = onnx_runtime(), np.ones((WIDTH, COLUMNS), weight_dtype)
    x = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None)
    node, y = helper.make_node(op, ["x", "w"], ["y"]), helper.make_empty_tensor_value_info("y")
    graph = helper.make_graph([node], op, [x], [y], [numpy_helper.from_array(weight, "w")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 24)], ir_version=11)
    options = ort.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])

    def once(rows):
        start = time.perf_counter()
        session.run(None, {"x": np.ones((rows, WIDTH), dtype)})
        return time.perf_counter() - start

    return once
