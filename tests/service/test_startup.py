"""A path serves only after it has proved itself, and a fault that is planted in it is found."""

from dataclasses import replace

import numpy as np
import pytest

import lensport
from lensport.backend import projection
from lensport.backend.decoders.fused import FusedDecoder
from lensport.backend.decoders.portable import PortableDecoder
from lensport.backend.memory import host_view
from lensport.backend.readouts import half as half_readout
from lensport_exporter.graphs import half_readout as half_graphs
from lensport_exporter.layers import attention
from lensport_exporter.validation.validator import Validator
from tests.support import tiny
from tests.support.commands import QUICK_FIT, attempt, messages_of, refusal, serving
from tests.support.commands import lensport as command
from tests.support.environments import ROOT
from tests.support.oracle import assert_matches
from tests.support.paths import open_on


def transposed_j(monkeypatch):
    upload = projection._upload

    def planted(memory, *args):
        found = upload(memory, *args)
        matrices = memory.upload(host_view(found.matrices).swapaxes(1, 2).copy())
        return replace(found, matrices=matrices)

    monkeypatch.setattr(projection, "_upload", planted)


def mask_off_by_one(monkeypatch):
    """Each query also sees the cache row before its sequence's first."""
    lengths = FusedDecoder._slot_inputs

    def planted(self, feeds, slots):
        found = lengths(self, feeds, slots)
        self.cache.lengths[-1] = self.cache.size.context + 1
        return found | {"last_positions": found["last_positions"] + (found["counts"] > 0)}

    monkeypatch.setattr(FusedDecoder, "_slot_inputs", planted)


def stale_cache_row(monkeypatch):
    """A slot's third row keeps what its last sequence left there."""
    run, left = FusedDecoder.run, {}

    def planted(self, feeds, **options):
        result = run(self, feeds, **options)
        for feed in (feed for feed in feeds if feed.start <= 2 < feed.end):
            for name, buffer in self.cache.bindings(range(feed.slot, feed.slot + 1))[0].items():
                row = host_view(buffer)[:, :, 2]
                row[...] = left.setdefault((name, feed.slot), row.copy())
        return result

    monkeypatch.setattr(FusedDecoder, "run", planted)


PATHS = [("float32", "fused"), ("float16", "fused"), ("float16", "gpu"), ("bfloat16", "fused"), ("bfloat16", "gpu")]


def assert_falls_back(path, bundle, cause="golden values failed"):
    with pytest.warns(RuntimeWarning, match=f"fast path failed.*{cause}"), pytest.raises(AssertionError):
        open_on(path, bundle)


@pytest.mark.parametrize(("dtype", "path"), PATHS)
@pytest.mark.parametrize("plant", [transposed_j, mask_off_by_one, stale_cache_row])
def test_a_planted_fault_fails_the_replay(plant, dtype, path, bundle_of, monkeypatch):
    bundle = bundle_of("qwen3", *["--dtype", dtype] * (dtype != "float32"))
    plant(monkeypatch)
    assert_falls_back(path, bundle, "off by")


def test_a_gpu_that_is_wrong_only_for_long_chunks_fails_the_replay(bundle_of, monkeypatch):
    bundle, run = bundle_of("qwen3", "--dtype", "bfloat16"), FusedDecoder.run

    def planted(self, feeds, **options):
        shuffled = [replace(feed, token_ids=feed.token_ids[:8] + feed.token_ids[:7:-1]) for feed in feeds]
        return run(self, shuffled, **options)

    monkeypatch.setattr(FusedDecoder, "run", planted)
    assert_falls_back("gpu", bundle, "off by")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_missing_attention_scale_fails_the_replay(dtype, model, bundle, tmp_path, monkeypatch):
    nodes = attention._fused_nodes
    unscaled = lambda layer: attention.Attention(layer.heads, layer.key_heads, 16, 16, 1.0, None, None)  # noqa: E731
    monkeypatch.setattr(attention, "_fused_nodes", lambda stream, layer, *rest: nodes(stream, unscaled(layer), *rest))
    for checks in ("_cpu_checks", "_gpu_checks"):
        monkeypatch.setattr(Validator, checks, lambda *_: [])
    command("export", model, "--lens", bundle, "--dtype", dtype, "--out", tmp_path / "out")
    for path in (path for each, path in PATHS if each == dtype):
        assert_falls_back(path, tmp_path / "out", "off by")


def test_a_readout_that_is_no_better_than_16_bits_is_not_kept(model, tmp_path, monkeypatch):
    scores = half_graphs._scores

    def rounded(graph, head, product):
        return scores(graph, head, graph.converted(graph.converted(product, "bfloat16"), "float32"))

    monkeypatch.setattr(half_graphs, "_scores", rounded)
    line = refusal("export", model, "--dtype", "bfloat16", "--out", tmp_path / "out", *QUICK_FIT)
    assert "16-bit readout's ranks" in line


def test_a_sampler_with_other_noise_is_not_used(bundle_of, monkeypatch):
    bundle, table = bundle_of("qwen3", "--dtype", "bfloat16"), half_readout.uniform_table
    monkeypatch.setattr(half_readout, "uniform_table", lambda size: np.roll(table(size), 1))
    assert_falls_back("gpu", bundle, "samples")


def test_the_fallback_is_said_aloud_and_is_right_and_verify_does_not_take_it(bundle, oracle, monkeypatch, caplog):
    transposed_j(monkeypatch)
    with pytest.warns(RuntimeWarning, match="portable decoder"), lensport.open(bundle) as lens:
        assert_matches(oracle, messages_of(lens, "Still right", max_new_tokens=3))
    lensport.create_app(bundle).close()
    assert "the fast path failed" in caplog.text
    assert attempt("verify", bundle).status == 1
    monkeypatch.setattr(PortableDecoder, "run", lambda *_, **__: 1 / 0)
    assert "golden values failed" in refusal("serve", bundle, "--port", 0)


def test_a_model_that_fused_attention_cannot_express_serves_on_the_portable_path(tmp_path):
    model = tiny.save_model(tmp_path / "model", "llama", head_dim=6)
    assert "portable decoder" in command("export", model, "--out", tmp_path / "out", *QUICK_FIT).err
    with lensport.open(tmp_path / "out") as lens:
        assert "multiple of 8" in lens._connection.service.verified.fallback


def test_a_user_may_name_the_decoder(bundle, oracle, monkeypatch):
    with serving(bundle, "--decoder", "portable") as server:
        assert server.get("/v1/lens/manifest").json()["lensport"]["serving"]["path"] == "portable decoder"
        assert_matches(oracle, server.analyze(prompt="A way out", max_new_tokens=2))
    assert "portable" in command("verify", bundle, "--decoder", "portable").out
    transposed_j(monkeypatch)
    assert "the fused decoder failed" in refusal("serve", bundle, "--port", 0, "--decoder", "fused")
    assert "of format 1" in refusal("verify", ROOT / "tests/fixtures/bundle-format-1", "--decoder", "fused")
    with pytest.raises(lensport.LensportError, match="must be auto, fused or portable, not 'fast'"):
        lensport.open(bundle, decoder="fast")
