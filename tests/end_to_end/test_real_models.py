"""Real weights from the Hub, over a real socket, against plain PyTorch at every site, mode and position."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download

from tests.support.bundles import manifest_of
from tests.support.commands import attempt, serving
from tests.support.oracle import Oracle, assert_matches, hook_for, tokens_of

PROMPT = "In 1969, 3 astronauts flew to the Moon \U0001f680 and the first to step out was"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]
NEW_TOKENS = 8


def float32_noise(oracle, exact, ids):
    """How far PyTorch's own float32 logits are from its float64 ones, in standard deviations of their row."""
    pairs = [(each, each.residuals(ids)) for each in (oracle, exact)]
    cells = ([each.logits(s, m, found) for each, found in pairs] for s in oracle.sites for m in ("jacobian", "logit"))
    return max((np.abs(single - double).max(1) / double.std(1)).max() for single, double in cells)


def assert_a_ragged_batch_matches(server, oracle, tolerance):
    """More requests than slots, so that some take a slot that another has left."""
    ids, sites = oracle.tokenizer(PROMPT * 3).input_ids, list(oracle.sites)
    steer = {"kind": "steer", "sites": sites[1:3], "token_id": ids[3], "strength": 0.1}
    swap = {"kind": "swap", "sites": sites[2:4], "token_id": ids[4], "with_token_id": ids[8]}
    requests = [
        {
            "input_token_ids": ids[n : n + length],
            "max_new_tokens": 1 + n % 4,
            "interventions": edits,
            "sites": sites[-1:],
        }
        for n, (length, edits) in enumerate(zip([1, 40, 7, 2, 17, 9] * 2, [[], [steer], [], [swap]] * 3, strict=True))
    ]
    with ThreadPoolExecutor(len(requests)) as pool:
        answers = list(pool.map(lambda request: server.analyze(**request), requests))
    for request, messages in zip(requests, answers, strict=True):
        edit = hook_for(oracle, request["interventions"], [token["id"] for token in tokens_of(messages)])
        assert_matches(oracle, messages, tolerance, edit=edit)


@pytest.mark.parametrize(
    "repo",
    [
        "EleutherAI/pythia-70m-deduped",
        pytest.param("openai-community/gpt2", marks=pytest.mark.slow),
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_streams_match_pytorch(repo, real_bundle_of):
    bundle = real_bundle_of(repo)
    revision = manifest_of(bundle)["model"]["revision"]
    folder = snapshot_download(repo, revision=revision, allow_patterns="config.json")
    oracle, exact = Oracle(folder, bundle), Oracle(folder, bundle, torch.float64)
    requests = [({"prompt": PROMPT}, oracle.tokenizer(PROMPT).input_ids)]
    if oracle.tokenizer.chat_template:
        ids = oracle.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
        requests.append(({"chat": CHAT}, ids))

    # Most other tests give an engine one thread.
    with serving(bundle, "--revision", revision, "--threads", 2) as server:
        for request, ids in requests:
            expected = oracle.greedy(ids, NEW_TOKENS)
            # Two float32 results can each be the noise away from the truth, on either side.
            noise = float32_noise(oracle, exact, expected)
            for pins in (None, [ids[-1], expected[-1], 11, oracle.real - 1]):
                messages = server.analyze(**request, max_new_tokens=NEW_TOKENS, pinned_token_ids=pins)
                assert [token["id"] for token in tokens_of(messages)] == expected
                error = assert_matches(oracle, messages, max(2e-3, 2 * noise))
                print(f"{repo}, {next(iter(request))}, pins {bool(pins)}: error {error:.1e}, float32 noise {noise:.1e}")
        assert_a_ragged_batch_matches(server, oracle, max(2e-3, 4 * noise))
        assert "Fast path" in server.log
        assert attempt("check", server.url).status == 0

    weights = sum(weight.nbytes for weight in oracle.model.parameters())
    sizes = {path.name: path.stat().st_size for path in bundle.rglob("*")}
    kept = sum(sizes.values()) - sizes["tokenizer.json"] - sizes["screen.safetensors"]
    assert kept < 1.05 * (weights + sizes["transports.safetensors"])
