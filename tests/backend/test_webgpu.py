"""WebGPU's real kernels, on Mesa's software Vulkan driver or on this machine's GPU, against PyTorch."""

import json
import math
import os
from pathlib import Path

import msgspec
import numpy as np
import pytest

import lensport
from lensport.backend.backend import BackendOptions
from lensport.backend.decoders.decoder import EDIT_ROWS, Edit
from lensport.backend.providers import vulkan, webgpu
from lensport.bundle.folder import open_bundle
from lensport.engine.request import EngineRequest, all_columns
from lensport.engine.runner import ModelRunner, run_alone
from lensport.engine.sequence import Chunk, Sequence
from tests.support import commands, tiny
from tests.support.bundles import engine_of
from tests.support.commands import messages_of, refusal, serving
from tests.support.hosting import Gate
from tests.support.oracle import Oracle, assert_matches, hook_for, rounded_oracle, tokens_of

pytestmark = pytest.mark.skipif(
    not vulkan.device_types() and not os.environ.get("CI"), reason="no Vulkan driver; `make .lavapipe` installs one"
)

# In standard deviations of a row. It is one step of float16.
FLOAT16 = 1e-3
FIRST, SECOND = "block.000.post", "block.001.post"
EDITS = [
    {"kind": "swap", "sites": [FIRST, SECOND], "token_id": 200, "with_token_id": 61},
    {"kind": "steer", "sites": [FIRST], "token_id": 90, "strength": 0.6},
    {"kind": "patch", "sites": [SECOND], "positions": [2], "vectors": [[0.5, -1.0] * (tiny.WIDTH // 2)]},
]
REQUESTS = [
    # Past the sliding windows, one chunk, and the cache's first capacity.
    {"input_token_ids": list(range(40, 180)), "max_new_tokens": 2, "interventions": []},
    {"input_token_ids": list(range(60, 69)), "max_new_tokens": 3, "interventions": EDITS},
    {"input_token_ids": [70], "max_new_tokens": 4, "interventions": [], "pinned_token_ids": [5, 99], "logprobs": True},
]


@pytest.fixture(scope="module")
def float16_of(once):
    """A model whose checkpoint is float16 already, so that PyTorch has the very weights that the bundle has."""

    def made(family, *options, **settings):
        def make(folder):
            model = tiny.save_model(folder / "model", family, dtype="float16", **settings)
            commands.lensport(
                "export", model, "--dtype", "float16", *options, *commands.QUICK_FIT, "--out", folder / "out"
            )

        folder = once(make, "float16", "".join([family, *options]))
        return folder / "model", folder / "out"

    return made


@pytest.mark.parametrize(
    "family",
    [
        "qwen3",
        "qwen3_5_text",
        "qwen3_5_moe",
        "gpt_oss",
        "gemma2",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("gpt2", "gpt_neox", "gemma4_text", "lfm2")),
    ],
)
def test_requests_that_run_together_match_pytorch(family, float16_of):
    model, bundle = float16_of(family)
    oracle = Oracle(model, bundle)
    with lensport.open(bundle, provider="webgpu") as lens:
        gate = Gate(engine_of(lens))
        analyses = [lens.analyze(**request) for request in REQUESTS]
        gate.open()
        answers = [msgspec.to_builtins(list(analysis)) for analysis in analyses]
    assert max(gate.batches) >= 3
    for messages, request in zip(answers, REQUESTS, strict=True):
        edit = hook_for(oracle, request["interventions"], [token["id"] for token in tokens_of(messages)])
        assert_matches(oracle, messages, FLOAT16, edit=edit)


def test_concepts_score_as_on_the_cpu(float16_of):
    """The CPU has measured the background, which would take a software driver long."""
    request = {"input_token_ids": list(range(40, 80)), "max_new_tokens": 2, "sites": [], "concepts": ["a", "sabot"]}
    scores = []
    for provider in ("cpu", "webgpu"):
        with lensport.open(float16_of("qwen3")[1], provider=provider) as lens:
            scores.append(lens.analyze(**request).collect().concepts)
    np.testing.assert_allclose(*scores, atol=0.01, equal_nan=False)


def test_no_token_of_a_prompt_loses_a_quantized_expert(float16_of):
    """Given several tokens at once, the plug-in's QMoE is far off in about one prompt of twenty."""
    model, bundle = float16_of("qwen3_moe", "--quantize", "int4", hidden_size=64, moe_intermediate_size=64)
    assert open_bundle(bundle).quantized_experts
    oracle, dice = rounded_oracle(model, bundle, 4), np.random.default_rng(0)
    with lensport.open(bundle, provider="webgpu") as lens:
        for prompt in dice.integers(2, 300, (100, 7)).tolist():
            assert_matches(oracle, messages_of(lens, input_token_ids=prompt, max_new_tokens=0), FLOAT16)


def test_a_chat_goes_on_from_its_cached_prefix(float16_of):
    model, bundle = float16_of("qwen3_5_text")
    chat = [{"role": "user", "content": "Hello"}]
    with lensport.open(bundle, provider="webgpu") as lens:
        messages_of(lens, chat=chat, max_new_tokens=2, sites=[])
        chat += [{"role": "assistant", "content": "Another answer"}, {"role": "user", "content": "Again"}]
        cached = lens.analyze(chat=chat, max_new_tokens=0, read_from=-1).collect()
        assert messages_of(lens, chat=chat, max_new_tokens=0, read_from=-1)[-1]["cached_tokens"] > 0
    oracle = Oracle(model, bundle)
    expected = oracle.logits(SECOND, "jacobian", oracle.residuals(cached.token_ids.tolist()))[-1]
    assert cached.top_logits[-1, 1, 0] == pytest.approx(-np.sort(-expected)[:8], abs=FLOAT16 * expected.std())


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe"])
def test_no_node_that_stays_on_the_cpu_is_as_large_as_the_vocabulary(family, float16_of, tmp_path, monkeypatch):
    bundle = open_bundle(float16_of(family)[1])
    provider, sessions = webgpu.WebGpuProvider(bundle, BackendOptions(provider="webgpu")), []
    create = provider.ort.InferenceSession

    def profiled(graph, options, **others):
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / graph.name)
        sessions.append(create(graph, options, **others))
        return sessions[-1]

    monkeypatch.setattr(provider.ort, "InferenceSession", profiled)
    runner = ModelRunner(provider.fused(2, 16), bundle)
    edits = (Edit(0, np.ones((EDIT_ROWS, bundle.width), np.float32), np.array([0]), needs_twin=False),)
    for slot, own in enumerate([(), edits]):
        columns = tuple(dict.fromkeys(all_columns(len(bundle.sites))))
        request = EngineRequest(token_ids=[7], columns=columns, top_k=8, pinned_ids=(5,), logprobs=True, edits=own)
        run_alone(runner, [Chunk(Sequence(request, slots=(slot,)), 1)])

    events = [event for session in sessions for event in json.loads(Path(session.end_profiling()).read_text())]
    nodes = [event["args"] for event in events if event["name"].endswith("kernel_time")]
    on_cpu = [node for node in nodes if node["provider"] == "CPUExecutionProvider"]
    assert len(nodes) > 3 * len(on_cpu)
    # Rotary angles, the loop that drives a site's edits, and arithmetic on shapes.
    assert {node["op_name"] for node in on_cpu} <= {"Sin", "Cos", "Loop", "Shape", "Size", "Slice", "Squeeze", "Neg"}
    for node in on_cpu:
        shapes = [shape for tensor in node["input_type_shape"] + node["output_type_shape"] for shape in tensor.values()]
        assert max(map(math.prod, shapes)) < len(bundle.unembedding), node


def test_a_server_names_its_provider_and_conforms(float16_of):
    with serving(float16_of("qwen3")[1], "--provider", "webgpu") as server:
        assert server.get("/v1/lens/manifest").json()["lensport"]["serving"]["provider"] == "WebGpuExecutionProvider"
        assert "FAIL" not in commands.lensport("check", server.url).out


def test_the_proof_refuses_wrong_numbers(float16_of, monkeypatch):
    upload = webgpu.WebGpuProvider.upload
    monkeypatch.setattr(webgpu.WebGpuProvider, "upload", lambda self, array: upload(self, array[::-1].copy()))
    with pytest.raises(lensport.LensportError, match="golden values failed on WebGpuExecutionProvider"):
        lensport.open(float16_of("qwen3")[1], provider="webgpu")


def test_another_dtype_is_refused_with_the_remedy(bundle):
    assert "this bundle is float32; export the model again with --dtype float16" in refusal(
        "verify", bundle, "--provider", "webgpu"
    )


@pytest.mark.skipif(vulkan.has_gpu(), reason="this machine has a real GPU")
def test_a_software_driver_is_used_only_when_it_is_asked_for(float16_of, monkeypatch):
    bundle = float16_of("qwen3")[1]
    with serving(bundle) as server:
        assert "Provider CPUExecutionProvider" in server.log
    monkeypatch.delenv(webgpu.ALLOW_SOFTWARE)
    assert "no GPU was found" in refusal("verify", bundle, "--provider", "webgpu")


def test_auto_takes_a_real_adapter(float16_of, monkeypatch):
    """The driver at hand stands in for a GPU."""
    find = webgpu.WebGpuProvider._find_adapter
    asked_for = webgpu.WebGpuProvider(open_bundle(float16_of("qwen3")[1]), BackendOptions(provider="webgpu"))
    monkeypatch.setattr(webgpu.WebGpuProvider, "_find_adapter", lambda _: (find(asked_for)[0], False))
    assert "WebGpuExecutionProvider" in commands.lensport("verify", float16_of("qwen3")[1]).out
