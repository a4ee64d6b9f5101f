"""One's own vectors: edits, probes, activations, directions and decompositions, alike from a bundle and a URL."""

import hashlib
import json
from pathlib import Path

import httpx2
import numpy as np
import pytest
import torch
from safetensors.numpy import load
from scipy.optimize import nnls

import lensport
from lensport.service.decomposition import _non_negative_least_squares
from tests.support import commands
from tests.support.commands import messages_of
from tests.support.oracle import Oracle, assert_matches, hook_for, tokens_of
from tests.support.paths import open_on

VECTORS = np.random.default_rng(0).normal(size=(5, 32)).astype(np.float32)
FIRST, SECOND, IDS = ["block.000.post"], ["block.001.post"], list(range(60, 80))
EDITS = {
    "steer": [{"kind": "steer", "sites": FIRST, "vector": VECTORS[0].tolist(), "strength": 0.7}],
    "ablate": [{"kind": "ablate", "sites": FIRST + SECOND, "vector": VECTORS[1].tolist()}],
    "add": [{"kind": "add", "sites": FIRST + SECOND, "vector": VECTORS[2].tolist(), "strength": -2}],
    "patch": [{"kind": "patch", "sites": SECOND, "positions": [21, 0, 9], "vectors": VECTORS[:3].tolist()}],
    "swap": [{"kind": "swap", "sites": FIRST + SECOND, "token_id": 200, "with_token_id": 61, "strength": 0.5}],
}
EDITS["all"] = [edit for name in ("add", "swap", "patch", "steer") for edit in EDITS[name]]


@pytest.fixture(params=["bundle", "url"])
def either(request, lens, server):
    if request.param == "bundle":
        yield lens
    else:
        with lensport.open(server.url) as remote:
            yield remote


@pytest.mark.parametrize("name", EDITS)
def test_edits_and_probes_match_hooks(name, server, oracle):
    messages = server.analyze(input_token_ids=IDS, max_new_tokens=4, interventions=EDITS[name], probes=VECTORS.tolist())
    ids = [token["id"] for token in tokens_of(messages)]
    edit = hook_for(oracle, EDITS[name], ids)
    assert_matches(oracle, messages, edit=edit)
    found = [[site["values"] for site in token["probes"]] for token in tokens_of(messages)]
    np.testing.assert_allclose(found, np.stack(oracle.residuals(ids, edit), 1) @ VECTORS.T, atol=2e-3)
    assert [site["site"] for site in messages[2]["probes"]] == messages[0]["sites"]


@pytest.mark.parametrize(
    ("family", "path", "options"),
    [("qwen3", "portable", []), ("qwen3_5_text", "fused", []), ("qwen3", "gpu", ["--dtype", "float16"])],
)
def test_the_other_decoders_take_every_edit(family, path, options, model_of, bundle_of):
    oracle = Oracle(model_of(family), bundle_of(family, *options))
    with open_on(path, bundle_of(family, *options), max_context=64) as lens:
        messages = messages_of(lens, input_token_ids=IDS, max_new_tokens=4, interventions=EDITS["all"])
    edit = hook_for(oracle, EDITS["all"], [token["id"] for token in tokens_of(messages)])
    assert_matches(oracle, messages, 0.1 if options else 2e-3, edit=edit)


def test_a_swap_of_no_strength_is_a_control(lens):
    control = messages_of(
        lens, input_token_ids=IDS, max_new_tokens=4, interventions=[EDITS["swap"][0] | {"strength": 0}]
    )
    assert control[-1] == messages_of(lens, input_token_ids=IDS, max_new_tokens=4)[-1]


def test_activations_directions_and_decoding(either, oracle):
    residuals = oracle.residuals(IDS, hook_for(oracle, EDITS["add"], IDS))
    found = either.activations(input_token_ids=IDS, sites=[1, 0], read_positions=[-1, 3], interventions=EDITS["add"])
    assert (found.sites, found.positions.tolist(), found.token_ids.tolist()) == (SECOND + FIRST, [3, 19], IDS)
    np.testing.assert_allclose(found.residuals, np.stack([residuals[1], residuals[0]], 1)[[3, 19]], atol=1e-4)
    np.testing.assert_allclose(found.projections[:, 0], oracle.project(SECOND[0], residuals)[[3, 19]], atol=1e-4)

    head = oracle.model.get_output_embeddings().weight[: oracle.real]
    expected = oracle.lens["transport.0001"].T @ (head[either.token_id(" q")] - head.mean(0))
    np.testing.assert_allclose(either.direction(" q", 1), expected / expected.norm(), atol=1e-5)

    vectors = torch.randn(70, 32, generator=torch.Generator().manual_seed(0))
    for mode in ("jacobian", "logit"):
        rows = oracle.logits(SECOND[0], mode, {1: vectors})
        tops = either.decode(vectors, 1, mode=mode, top_k=3)
        assert [top[0].id for top in tops] == rows.argmax(1).tolist()
        np.testing.assert_allclose([[entry.logit for entry in top] for top in tops], -np.sort(-rows)[:, :3], atol=1e-3)


def test_activations_over_http_are_safetensors_within_a_limit(bundle, lens):
    with commands.serving(bundle, "--max-activation-bytes", 2000) as server:
        answer, refused = (
            httpx2.post(f"{server.url}/v1/lens/activations", json={"input_token_ids": IDS} | fields, trust_env=False)
            for fields in ({"read_positions": [2, 5]}, {})
        )
    np.testing.assert_allclose(
        load(answer.content)["residuals"], lens.activations(input_token_ids=IDS).residuals[[2, 5]], atol=1e-5
    )
    assert refused.status_code == 400 and "max_activation_bytes" in refused.text


@pytest.mark.parametrize(("block", "k"), [(0, 6), (1, 25), (2, 64)])
def test_a_decomposition_matches_a_stored_dictionary_and_scipys_solver(block, k, either, oracle):
    x = oracle.residuals(IDS)[block][7].double().numpy()
    head = oracle.model.get_output_embeddings().weight[: oracle.real]
    atoms, chosen, remainder = (head @ oracle.lens[f"transport.{block:04d}"]).double().numpy(), [], x
    while len(chosen) < k:
        scores = atoms @ remainder / np.linalg.norm(atoms, axis=1)
        scores[chosen] = -np.inf
        if scores.max() <= 3.45e-4 * np.linalg.norm(x):
            break
        chosen.append(int(scores.argmax()))
        weights, _ = nnls(atoms[chosen].T, x)
        remainder = x - weights @ atoms[chosen]
    found = either.decompose(input_token_ids=IDS, site=block, position=7, k=k)
    assert [atom.id for atom in found.tokens] == chosen and (len(chosen) < k) == (k == 64)
    np.testing.assert_allclose([atom.weight for atom in found.tokens], weights, atol=1e-3 * weights.max())
    assert found.share == pytest.approx(np.square(np.linalg.qr(atoms[chosen].T).Q.T @ x).sum() / (x @ x), abs=1e-5)


def test_weights_that_would_be_negative_are_held_at_zero():
    generator, held = np.random.default_rng(0), 0
    for _ in range(50):
        atoms, x = generator.normal(size=(8, 12)) + 1, generator.normal(size=12) + 1
        weights = _non_negative_least_squares(atoms, x, np.zeros(8))
        np.testing.assert_allclose(weights, nnls(atoms.T, x)[0], atol=1e-9)
        held += (weights == 0).sum()
    assert held > 50


def test_decompose_on_the_command_line(bundle, lens):
    printed = json.loads(commands.lensport("decompose", bundle, "Some text", "--site", 1, "-k", 3, "--json").out)
    assert [atom["id"] for atom in printed["tokens"]] == [
        atom.id for atom in lens.decompose("Some text", site=1, k=3).tokens
    ]
    assert "3 tokens span" in commands.lensport("decompose", bundle, "Some text", "--site", 1, "-k", 3).out
    assert "outside this input" in commands.refusal("decompose", bundle, "a", "--site", 1, "--position", 4)


def test_meta_names_the_experiment_and_all_that_had_no_effect(server, lens):
    edits = [EDITS["add"][0] | {"position": [3]}, EDITS["patch"][0]]
    fields = {
        "input_token_ids": IDS,
        "max_new_tokens": 1,
        "interventions": edits,
        "read_positions": [0, 99, -21],
        "top_p": 0.5,
    }
    meta = server.analyze(**fields, temprature=1)[0]
    ignored = [
        "read_positions[1]",
        "read_positions[2]",
        "interventions[0].position",
        "interventions[1].positions[0]",
        "top_p",
    ]
    assert meta["ignored"] == ["temprature", *ignored]
    assert meta["bundle_digest"] == server.get("/v1/lens/manifest").json()["lensport"]["serving"]["digest"]
    hashes = ["sha256:" + hashlib.sha256(vector.tobytes()).hexdigest() for vector in VECTORS]
    assert meta["interventions"] == [
        EDITS["add"][0] | {"vector": hashes[2]},
        EDITS["patch"][0] | {"vectors": hashes[:3]},
    ]
    with pytest.warns(UserWarning, match=r"no effect.*interventions\[0\].position"):
        lens.analyze(**fields).close()
    assert server.analyze(prompt="a", max_new_tokens=0)[0]["ignored"] == []


def test_a_vectors_hash_is_that_of_its_very_bytes(either):
    vector = np.array([-0.0, 0.0, 1.0, -2.0] * 8, np.float32)
    edits = [{"kind": "add", "sites": 0, "vector": vector}, EDITS["patch"][0] | {"positions": [0], "vectors": [vector]}]
    added, patched = either.analyze("a", max_new_tokens=0, interventions=edits).collect().meta.interventions
    assert [added["vector"]] == patched["vectors"] == ["sha256:" + hashlib.sha256(vector.tobytes()).hexdigest()]


def test_an_edits_negative_position_counts_from_the_prompts_end(either):
    def edited(positions):
        edits = [EDITS[kind][0] | {"positions": positions} for kind in ("steer", "patch")]
        return either.analyze(input_token_ids=IDS, max_new_tokens=2, interventions=edits).collect()

    negative, absolute = edited([-1, 4, -20]), edited([19, 4, 0])
    assert (negative.meta, negative.tokens) == (absolute.meta, absolute.tokens)
    for positions, cause in (([-21, 1, 2], "before the start"), ([-1, 19, 2], "one vector for each")):
        with pytest.raises(lensport.LensportError, match=cause):
            edited(positions)


def test_the_limit_on_interventions_is_for_each_site(server, lens):
    """So a vector for each layer fits, however deep the model is. Sixteen sixteenths of a vector are that vector."""

    def adding(strength):
        return [EDITS["add"][0] | {"sites": [site], "strength": strength} for site in lens.sites]

    many = server.analyze(prompt="ab", max_new_tokens=0, interventions=adding(1 / 16) * 16)
    once = server.analyze(prompt="ab", max_new_tokens=0, interventions=adding(1))
    logits = ([top["logit"] for top in messages[-2]["results"][-1]["top"]] for messages in (many, once))
    np.testing.assert_allclose(*logits, atol=1e-4)
    (error,) = server.analyze(prompt="ab", interventions=adding(1) * 16 + EDITS["steer"])
    assert "17 interventions edit block.000.post" in error["message"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"interventions": [EDITS["steer"][0] | {"token_id": 5}]}, "exactly one of token_id and vector"),
        ({"interventions": [{"kind": "ablate", "sites": FIRST}]}, "exactly one of token_id and vector"),
        ({"interventions": [EDITS["ablate"][0] | {"vector": [0] * 32}]}, "no direction"),
        ({"interventions": [EDITS["add"][0] | {"vector": [1, 2]}]}, "width is 32"),
        ({"interventions": [EDITS["add"][0] | {"vector": [1e300] * 32}]}, "over the limit"),
        ({"interventions": [EDITS["patch"][0] | {"sites": FIRST + SECOND}]}, "one site"),
        ({"interventions": [EDITS["patch"][0] | {"positions": [1, 1, 2]}]}, "one vector for each"),
        ({"interventions": [EDITS["patch"][0] | {"vectors": [[0]] * 257}]}, "max_vectors"),
        ({"probes": [[0] * 32] * 65}, "max_probes"),
        ({"read_positions": [0], "read_from": 0}, "not both"),
        ({"stop": ["a"] * 17}, "limit of 16"),
        ({"top_p": 1.5}, "top_p"),
    ],
)
def test_bad_vectors_are_refused_by_name(fields, cause, server):
    (error,) = server.analyze(prompt="a", **fields)
    assert error["code"] == "invalid_request" and cause in error["message"]


def test_a_released_bundle_takes_vectors_and_says_what_it_cannot_do():
    with lensport.open(Path(__file__).parents[1] / "fixtures/bundle-format-1") as lens:
        by_token, by_vector = (
            lens.analyze("Old", max_new_tokens=0, interventions=[{"kind": "ablate", "sites": 0, **given}]).collect()
            for given in ({"token_id": "a"}, {"vector": lens.direction("a", 0)})
        )
        np.testing.assert_allclose(by_token.top_logits, by_vector.top_logits, atol=1e-4)
        with pytest.raises(lensport.LensportError, match="export the model again"):
            lens.decode(lens.direction("a", 0), 0)
