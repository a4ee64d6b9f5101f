"""Gemma 4's mixture, whose experts have a GELU gate: `MoE` on CUDA, and a loop over the experts everywhere else."""

import onnx
import pytest
import torch
from transformers.activations import GELUTanh

from lensport_exporter.layers.geglu import GeGlu
from tests.support import relevance, tiny
from tests.support.commands import QUICK_FIT, lensport, messages_of
from tests.support.oracle import Oracle, assert_matches, rounded_oracle
from tests.support.paths import open_on, tolerance_of

# No router is near a tie on these tokens. Where one is, 16 bits may choose another expert.
PROMPT = "Experts with a"


def gates_in(path):
    nodes = [node for node in onnx.load(path, load_external_data=False).graph.node if node.op_type in ("MoE", "QMoE")]
    return {
        (node.op_type, each.s.decode()) for node in nodes for each in node.attribute if each.name == "activation_type"
    }


@pytest.mark.parametrize(
    "bits", [None, pytest.param(4, marks=pytest.mark.slow), pytest.param(8, marks=pytest.mark.slow)]
)
def test_every_path_matches_pytorch(bits, tmp_path):
    shape = {"hidden_size": 64, "moe_intermediate_size": 128, "num_hidden_layers": 2, "layer_types": tiny.MIXED[:2]}
    model, out = tiny.save_model(tmp_path / "model", "gemma4", dtype="float16", **shape), tmp_path / "out"
    lensport(
        "export", model, "--out", out, "--dtype", "float16", *QUICK_FIT, *(["--quantize", f"int{bits}"] * bool(bits))
    )
    assert gates_in(out / "fused-editing.float16.onnx") == {("QMoE" if bits else "MoE", "geglu")}
    oracle = rounded_oracle(model, out, bits) if bits else Oracle(model, out)
    for path in ("fused", "portable", "gpu", "webgpu"):
        exact = path in ("fused", "webgpu") and not bits
        with open_on(path, out) as lens:
            assert_matches(oracle, messages_of(lens, PROMPT, max_new_tokens=3), 2e-3 if exact else tolerance_of(out))


def test_the_r_lens_holds_gelus_factor_constant():
    gate, up = torch.randn(2, 50, generator=torch.Generator().manual_seed(0)).requires_grad_()
    expected = relevance.gated(GELUTanh(), gate, up)
    found = GeGlu().with_relevance(gate, up)
    torch.testing.assert_close(found, GeGlu()(gate, up))
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), (gate, up)) for each in (found, expected)))
