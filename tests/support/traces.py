"""Trace each architecture once. Many tests export the same tiny model with other options, or with other weights."""

import functools
from contextlib import contextmanager
from unittest import mock

from onnx_ir.tensor_adapters import TorchTensor
from torch.onnx._internal.exporter._registration import ONNXRegistry

from lensport_exporter.graphs import trace


@contextmanager
def shared():
    """Meanwhile, a model with the settings of an earlier one gets a copy of that one's graph, with its own weights."""
    graphs, to_onnx = {}, trace._to_onnx

    def remembering(module, example):
        tensors = dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers())
        settings = module.model.config.to_dict() | {"_name_or_path": None}
        # A test may patch a layer's class, which makes another architecture with the same settings.
        code = frozenset(type(layer).forward for layer in module.modules())
        key = (repr((type(module.model), settings, list(tensors))), code)
        if key not in graphs:
            graphs[key] = to_onnx(module, example)
        model = graphs[key].clone()
        for name in model.graph.initializers.keys() & tensors.keys():
            model.graph.initializers[name].const_value = TorchTensor(tensors[name].detach(), name)
        return model

    # PyTorch would parse the source of all its ONNX operators again for each trace.
    registry = mock.patch.object(
        ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib))
    )
    with mock.patch.object(trace, "_to_onnx", remembering), registry:
        yield
