"""A model whose residual is not understood still exports, and is split by blocks."""

import json
from dataclasses import replace

import msgspec
import pytest
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import lensport
from lensport.bundle.folder import open_bundle
from lensport_exporter.validation.attribution import checked_attribution
from lensport_schemas.reports import Validation
from tests.support import commands


def test_a_graph_whose_terms_do_not_add_up_is_left_out(scratch_bundle):
    bundle = open_bundle(scratch_bundle)
    graph = bundle.manifest.lensport.attribution
    build = msgspec.structs.replace(bundle.manifest.lensport, attribution=None)
    bundle = replace(bundle, manifest=msgspec.structs.replace(bundle.manifest, lensport=build))
    report = msgspec.json.decode(bundle.read("validation.json"), type=Validation)
    assert report.tests[-1].name == "attribution_sums"
    wrong = msgspec.structs.replace(graph, carries=[1.0, 1.0, 0.99])
    manifest, report = checked_attribution(bundle, report, wrong, [5, 6, 7])
    assert manifest.lensport.attribution is None
    assert "only by blocks" in report.known_limitations[-1]
    assert not (scratch_bundle / "attribution.onnx").exists()


@pytest.mark.slow
def test_a_norm_on_the_residual_itself_gives_the_split_by_blocks(model_of, tmp_path, monkeypatch):
    forward = LlamaDecoderLayer.forward
    monkeypatch.setattr(
        LlamaDecoderLayer, "forward", lambda self, *args, **named: self.input_layernorm(forward(self, *args, **named))
    )
    outcome = commands.lensport("export", model_of("llama"), *commands.QUICK_FIT, "--out", tmp_path / "out")
    assert "only by blocks" in outcome.err
    assert "only by blocks" in json.loads((tmp_path / "out/validation.json").read_text())["known_limitations"][-1]
    with lensport.open(tmp_path / "out") as lens:
        assert [part.kind for part in lens.attribute("Why?", site=1, token_id=77).parts] == ["block", "block"]
