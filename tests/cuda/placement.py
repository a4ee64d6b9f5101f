"""Where the CUDA provider puts a bundle's nodes."""

import collections
import tempfile

import onnx

FLOATS = {onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16, onnx.TensorProto.DOUBLE}


def graphs_in(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from graphs_in(attribute.g)


def placement(provider, path):
    """The CPU's nodes and the Memcpy nodes, subgraphs included, each with whether it touches floats."""
    with tempfile.TemporaryDirectory() as folder:
        options = provider.session_options()
        options.optimized_model_filepath = f"{folder}/placed.onnx"
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        session = provider.ort.InferenceSession(path, options, providers=["CUDAExecutionProvider"])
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


def placements(provider):
    """Of every graph that CUDA may run."""
    others = ("screen", "scores", "webgpu", "attribution")
    paths = [path for path in provider.bundle.folder.glob("*.onnx") if not path.name.startswith(others)]
    return {path.name: placement(provider, path) for path in paths if "float32" not in path.name}
