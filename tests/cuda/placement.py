"""Print as JSON where the CUDA provider puts a bundle's nodes, and what one step asks of the driver.

Runs in the environment that has onnxruntime-gpu, over the stub libraries: `python placement.py BUNDLE`.
"""

import collections
import ctypes
import json
import sys
import tempfile

import numpy as np
import onnx
from stubs import wanted_symbols

from lensport.backend.growing_cache import Seat
from lensport.backend.loading import load_graphs
from lensport.backend.readout import Query
from lensport.bundle.folder import open_bundle
from lensport.engine.edits import edits_of
from lensport_schemas.requests import Swap

FLOATS = {onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE}


def graphs_in(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from graphs_in(attribute.g)


def placement(device, path):
    """The CPU's nodes and the Memcpy nodes, subgraphs included, each with whether it touches floats."""
    with tempfile.TemporaryDirectory() as folder:
        options = device.session_options()
        options.optimized_model_filepath = f"{folder}/placed.onnx"
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        session = device.ort.InferenceSession(path, options, providers=["CUDAExecutionProvider"])
        placed = onnx.load(options.optimized_model_filepath, load_external_data=False)
    graphs = list(graphs_in(onnx.shape_inference.infer_shapes(placed).graph))
    kinds = {v.name: v.type.tensor_type.elem_type for g in graphs for v in (*g.input, *g.output, *g.value_info)}
    kinds |= {tensor.name: tensor.data_type for graph in graphs for tensor in graph.initializer}
    nodes = {node.name: node for graph in graphs for node in graph.node}
    by_provider = collections.defaultdict(set)
    for part in session.get_provider_graph_assignment_info():
        by_provider[part.ep_name] |= {node.name for node in part.get_nodes()}

    def described(node):
        found = [kinds.get(name) or onnx.TensorProto.FLOAT for name in (*node.input, *node.output) if name]
        return {"op": node.op_type, "floats": bool(FLOATS & set(found))}

    return {
        "on_cuda": len(by_provider["CUDAExecutionProvider"]),
        "on_cpu": [described(nodes[name]) for name in sorted(by_provider["CPUExecutionProvider"] & set(nodes))],
        "copies": [described(node) for node in nodes.values() if node.op_type.startswith("Memcpy")],
    }


def driver_calls():
    counts = collections.Counter()
    for library, symbols in wanted_symbols().items():
        if library.startswith(("libcudart", "libcublas", "libcudnn")):
            loaded = ctypes.CDLL(library)
            counts.update({name: ctypes.c_long.in_dll(loaded, f"calls_{name}").value for name in symbols})
    return counts


def drive(bundle, graphs):
    """A prompt with every feature on, a move to a longer cache, then plain steps."""
    sites, seat, pair = len(bundle.sites), Seat(1, 200), Seat(2, 200)

    def run(seat, first, length, edits, **query):
        cache, positions = (
            graphs.caches.gather([seat], first + length),
            np.tile(np.arange(length) + first, (seat.rows, 1)),
        )
        states = graphs.decoder.run(cache, np.ones_like(positions), positions, edits, project=True)
        (reading,) = graphs.readout.read(states.flat, [Query(np.arange(2 * sites * length), 8, **query)])
        owners = [buffer.owner for buffer in (states.buffer, *cache.buffers.values())]
        return {"devices": sorted({owner.device_name() for owner in owners}), "top": list(reading.ids.shape)}

    swap = edits_of(bundle, Swap(sites=bundle.sites, token_id=5, with_token_id=6), [0])
    prompt = run(pair, 0, 9, [swap, ()], words_only=True, pinned_ids=(3, 4), normalize=True, whole=True)
    run(seat, 0, 9, [()])
    run(seat, 40, 1, [()])
    before = driver_calls()
    step = run(seat, 41, 1, [()])
    return {"prompt": prompt, "step": step, "calls": dict(driver_calls() - before)}


if __name__ == "__main__":
    opened = open_bundle(sys.argv[1])
    loaded = load_graphs(opened, "cuda")
    places = {
        name: placement(loaded.device, opened.folder / f"{name}.onnx") for name in ("decoder", "readout", "resize")
    }
    print(json.dumps({"provider": loaded.device.provider, "graphs": places, **drive(opened, loaded)}))
