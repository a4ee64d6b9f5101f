"""Print as JSON where the CUDA provider puts a bundle's nodes, and what serving asks of the driver.

Runs in the environment that has onnxruntime-gpu, over the stub libraries: `python placement.py BUNDLE [DEVICE]`.
"""

import collections
import ctypes
import json
import sys
import tempfile

import onnx
from stubs import RUNTIME, SEEN, wanted_symbols

from lensport.backend.loading import Loader, open_device
from lensport.bundle.folder import open_bundle
from lensport.engine.edits import edit_of
from lensport.engine.request import EngineRequest, all_columns
from lensport.engine.runner import ModelRunner
from lensport.engine.scheduler import Chunk
from lensport.engine.sequence import Sequence
from lensport_schemas.requests import Swap

SYMBOLS = {name: found for name, found in wanted_symbols().items() if name.startswith(("libcudart", "libcublas"))}
FLOATS = {onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16, onnx.TensorProto.DOUBLE}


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


def counted(prefix):
    counts = collections.Counter()
    for library, symbols in (SYMBOLS if prefix != "seen" else {RUNTIME: SEEN}).items():
        loaded = ctypes.CDLL(library)
        counts.update({name: ctypes.c_long.in_dll(loaded, f"{prefix}_{name}").value for name in symbols})
    return +counts


def drive(runner, bundle, count, **options):
    """A prompt and then steps, for `count` requests at once. Gives what the last step asked of the driver."""
    columns = tuple(dict.fromkeys(all_columns(len(bundle.sites))))
    request = EngineRequest(token_ids=[5] * 9, columns=columns, max_new_tokens=50, top_k=8, **options)
    sequences = [
        Sequence(request, slots=tuple(range(i * request.slots, (i + 1) * request.slots))) for i in range(count)
    ]
    for _ in range(4):
        calls, seen = counted("calls"), counted("seen")
        for batch in runner.batches([Chunk(each, each.pending) for each in sequences]):
            for outcome in runner.step(batch):
                assert isinstance(outcome, list), outcome
    step = {"calls": counted("calls") - calls, "bytes_to_host": (counted("seen") - seen)["bytes_to_host"]}
    for slot in range(count * request.slots):
        runner.backend.decoder.release(slot)
    return step


def main():
    bundle = open_bundle(sys.argv[1])
    device = open_device(bundle, "cuda", device_id=int(sys.argv[2]) if sys.argv[2:] else 0)
    loader = Loader(bundle, device)
    backend = loader.portable(6, 200) if loader.why_not_fused() else loader.for_gpu(loader.half_readout(), 6, 200)
    runner = ModelRunner(backend, bundle)
    swap = [edit_of(bundle, bundle.lenses[0], Swap(sites=bundle.sites, token_id=5, with_token_id=6), 0)]
    everything = {"temperature": 1.0, "words_only": True, "pinned_ids": (3, 4), "logprobs": True}
    steps = {
        "greedy": drive(runner, bundle, 1),
        "sampled": drive(runner, bundle, 1, temperature=1.0),
        "everything": drive(runner, bundle, 1, **everything),
        "batch": drive(runner, bundle, min(5, backend.cache_size.slots), temperature=1.0),
        "edited": drive(runner, bundle, 1, edits=tuple(swap), **everything),
    }
    found = {"path": backend.path, "steps": steps, "captured": counted("captured"), "seen": counted("seen")}
    if not loader.why_not_fused():
        drive(ModelRunner(loader.portable(6, 200), bundle), bundle, 2, **everything)
    paths = [p for p in bundle.folder.glob("*.onnx") if p.stem not in ("screen", "scores") and "float32" not in p.name]
    print(json.dumps(found | {"graphs": {path.name: placement(device, path) for path in paths}}))


if __name__ == "__main__":
    main()
