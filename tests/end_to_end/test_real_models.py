"""Real weights from the Hub, over a real socket, against plain PyTorch at every site, mode and position."""

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download

from tests.support.bundles import manifest_of
from tests.support.commands import attempt, serving
from tests.support.oracle import Oracle, assert_matches, tokens_of

PROMPT = "In 1969, 3 astronauts flew to the Moon \U0001f680 and the first to step out was"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]
NEW_TOKENS = 8


def float32_noise(oracle, exact, ids):
    """How far PyTorch's own float32 logits are from its float64 ones, in standard deviations of their row."""
    pairs = [(each, each.residuals(ids)) for each in (oracle, exact)]
    cells = ([each.logits(s, m, found) for each, found in pairs] for s in oracle.sites for m in ("jacobian", "logit"))
    return max((np.abs(single - double).max(1) / double.std(1)).max() for single, double in cells)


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

    with serving(bundle, "--revision", revision) as server:
        for request, ids in requests:
            expected = oracle.greedy(ids, NEW_TOKENS)
            # Two float32 results can each be the noise away from the truth, on either side.
            noise = float32_noise(oracle, exact, expected)
            for pins in (None, [ids[-1], expected[-1], 11, oracle.real - 1]):
                messages = server.analyze(**request, max_new_tokens=NEW_TOKENS, pinned_token_ids=pins)
                assert [token["id"] for token in tokens_of(messages)] == expected
                error = assert_matches(oracle, messages, max(2e-3, 2 * noise))
                print(f"{repo}, {next(iter(request))}, pins {bool(pins)}: error {error:.1e}, float32 noise {noise:.1e}")
        assert attempt("check", server.url).status == 0

    weights = sum(weight.nbytes for weight in oracle.model.parameters())
    sizes = {path.name: path.stat().st_size for path in bundle.rglob("*")}
    kept = sum(sizes.values()) - sizes["tokenizer.json"] - sizes["screen.safetensors"]
    assert kept < 1.05 * (weights + sizes["transports.safetensors"])
