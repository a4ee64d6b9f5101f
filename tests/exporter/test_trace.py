"""The trace's tensors are the model's own weights and the trace's own constants, and never one for the other."""

import gc

import torch

from lensport_exporter.graphs import trace
from tests.support import tiny
from tests.support.checkpoints import load


def test_no_later_tensor_is_mistaken_for_a_16_bit_weight(tmp_path):
    """Weights are found by the addresses of their stand-ins, which would be used again if those were freed."""
    structure = load(tiny.save_model(tmp_path, "llama", dtype="bfloat16", num_hidden_layers=12)).structure
    originals = {}
    with trace._plain_parameters(structure, {*structure.linears, *structure.norms}, originals):
        pass
    gc.collect()
    later = [torch.zeros(()) for _ in range(10_000)]
    assert len(originals) > 80
    assert not originals.keys() & {tensor.data_ptr() for tensor in later}
