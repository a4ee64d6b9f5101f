"""The mean-field fit: each sublayer's mean Jacobian against brute force, their product, and what is kept and said."""

import itertools
import json
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import lensport as api
from lensport_exporter.fit import accumulate
from lensport_exporter.fit.meanfield import cores
from lensport_exporter.fit.meanfield.saved import SavedBlocks
from tests.support import relevance, tiny
from tests.support.bundles import manifest_of
from tests.support.commands import QUICK_FIT, lensport, refusal
from tests.support.fits import assert_same, fit, prompts_of, write_corpus
from tests.support.oracle import Oracle

SKIP = 3
# Of unlike lengths, so that batches are padded. One is too short to be used.
PROMPTS = (
    "A first prompt.",
    "The second one is the longest of all.",
    "No.",
    "And here is a third.",
    "Fourth: 12",
    "5, 6, 7.",
)
MEAN_FIELD = ("--method", "mean-field")
SECOND_NORM = ["post_attention_layernorm"]


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    corpus = write_corpus(tmp_path_factory.mktemp("corpus") / "corpus.txt", *PROMPTS)
    return (*MEAN_FIELD, "--corpus", corpus, "--skip-first", SKIP)


def used_prompts(folder):
    return [ids for ids in prompts_of(folder) if len(ids) > SKIP + 1]


def brute_force(oracle, prompts, between):
    """By block, `[sublayers, out, in]`. `between` names the modules whose input is the residual between two of them."""
    found = {block: [] for block in range(1, len(oracle.blocks))}
    for ids in prompts:
        inputs = {}
        with ExitStack() as stack:
            for block, name in itertools.product(found, between):
                module = oracle.blocks[block].get_submodule(name)
                hook = module.register_forward_pre_hook(lambda _, args, at=(block, name): inputs.update({at: args[0]}))  # noqa: B023
                stack.enter_context(hook)
            residuals = oracle.residuals(ids, lambda block, h: h if block else h.clone().requires_grad_())
        for block, jacobians in found.items():
            path = [residuals[block - 1], *(inputs[block, name] for name in between), residuals[block]]
            jacobians.append([mean_jacobian(start, end) for start, end in itertools.pairwise(path)])
    return {block: np.mean(jacobians, 0) for block, jacobians in found.items()}


def mean_jacobian(start, end):
    total = end.reshape(-1, tiny.WIDTH)[SKIP:-1].sum(0)
    (rows,) = torch.autograd.grad(total, start, torch.eye(tiny.WIDTH), retain_graph=True, is_grads_batched=True)
    return rows.reshape(tiny.WIDTH, -1, tiny.WIDTH)[:, SKIP:-1].mean(1).numpy()


def multiplied(sublayers, target):
    """J of each block up to the target, as a lens file names them."""
    product, transports = np.eye(tiny.WIDTH), {}
    for block in range(target, -1, -1):
        transports[f"transport.{block:04d}"] = product
        for jacobian in sublayers.get(block, [])[::-1]:
            product = product @ jacobian
    return transports


def assert_is_brute_force(folder, oracle, between):
    prompts = used_prompts(folder)
    expected = brute_force(oracle, prompts, between)
    for block, jacobians in expected.items():
        ours = load_file(folder / f"checkpoint-block-{block:03d}.safetensors")["sums"].sum(0) / len(prompts)
        for found, wanted in zip(ours, jacobians, strict=True):
            # The identity is most of a sublayer's Jacobian, and would hide an error in the rest.
            assert np.linalg.norm(found - wanted) <= 1e-4 * np.linalg.norm(wanted - np.eye(tiny.WIDTH)), block
    assert_same(load_file(folder / "transports.safetensors"), multiplied(expected, len(oracle.blocks) - 1), 1e-4)


@pytest.mark.parametrize(
    ("family", "between", "plain_attention"),
    [
        ("gpt2", ["ln_2"], True),
        ("gpt_neox", [], True),
        ("cohere", [], True),
        ("opt", ["final_layer_norm"], True),
        ("llama", SECOND_NORM, True),
        ("phi3", SECOND_NORM, True),
        ("granite", SECOND_NORM, True),
        ("qwen3", SECOND_NORM, True),
        ("olmo2", ["mlp"], True),
        ("gemma2", ["pre_feedforward_layernorm"], True),
        ("gemma3", ["pre_feedforward_layernorm"], True),
        ("gemma4_text", ["pre_feedforward_layernorm", "per_layer_input_gate"], True),
        ("gemma4", ["pre_feedforward_layernorm"], True),
        ("lfm2", ["ffn_norm"], True),
        ("gpt_oss", SECOND_NORM, True),
        ("glm4_moe", SECOND_NORM, True),
        ("qwen3_5_moe", SECOND_NORM, False),
        ("deepseek_v3", SECOND_NORM, False),
        ("olmo", SECOND_NORM, False),
    ],
)
def test_each_sublayer_is_brute_force(family, between, plain_attention, model_of, options, tmp_path, monkeypatch):
    """The slower ways would give the same numbers, so it also matters which way was taken."""
    slower, by_head = [], cores.by_head
    monkeypatch.setattr(cores, "by_head", lambda *args: slower.append(args) or by_head(*args))
    assert "no shortcut" not in lensport("fit", model_of(family), "--out", tmp_path, *options).err
    assert bool(slower) != plain_attention
    assert_is_brute_force(tmp_path, Oracle(model_of(family)), between)


def test_a_sublayer_that_the_shortcuts_get_wrong_is_noticed_and_done_row_by_row(model, options, tmp_path, monkeypatch):
    monkeypatch.setattr("lensport_exporter.fit.meanfield.branch.Intake.to_residual", lambda _, core: core.product)
    assert "no shortcut" in lensport("fit", model, "--out", tmp_path, *options).err
    assert_is_brute_force(tmp_path, Oracle(model), SECOND_NORM)


@pytest.mark.parametrize(
    ("family", "between"),
    [("gpt2", ["ln_2"]), ("gemma2", ["pre_feedforward_layernorm"]), ("qwen3_5_moe", SECOND_NORM)],
)
def test_with_relevance_each_sublayer_is_brute_force_under_the_rules(family, between, model_of, options, tmp_path):
    outcome = lensport("fit", model_of(family), "--out", tmp_path, *options, "--method", "mean-field-relevance")
    assert "no shortcut" not in outcome.err
    oracle = Oracle(model_of(family))
    with relevance.rules(oracle):
        assert_is_brute_force(tmp_path, oracle, between)


def test_a_target_block_the_means_and_the_halves(model, options, tmp_path):
    lens, oracle = fit(model, tmp_path, *options, "--target-block", 1, "--centering", "affine"), Oracle(model)
    prompts = used_prompts(tmp_path)
    means = [np.concatenate([oracle.residuals(ids)[block][SKIP:-1] for ids in prompts]).mean(0) for block in (0, 1)]
    expected = multiplied(brute_force(oracle, prompts, SECOND_NORM), 1) | {"transport.0002": np.eye(tiny.WIDTH)}
    expected |= {f"mean.source.{block:04d}": means[min(block, 1)] for block in range(3)} | {"mean.target": means[1]}
    assert_same(lens, expected, 1e-4)
    even, odd = (multiplied(brute_force(oracle, prompts[i::2], SECOND_NORM), 1)["transport.0000"] for i in (0, 1))
    (agreement,) = json.loads((tmp_path / "fit-report.json").read_text())["split_half_convergence"]
    assert agreement["cosine"] == pytest.approx(np.vdot(even, odd) / np.linalg.norm(even) / np.linalg.norm(odd), 1e-4)


def test_an_interrupted_fit_repeats_no_finished_block_and_gives_the_same_bytes(
    model_of, options, tmp_path, monkeypatch
):
    """In this family, the blocks after the interruption borrow keys and values from those before it."""
    model, out, save = model_of("gemma4_text"), tmp_path / "lens", SavedBlocks.save
    expected, saved, stops = fit(model, tmp_path / "whole", *options), [], [2]

    def interrupted(self, block, sums):
        if block in stops:
            raise KeyboardInterrupt(stops.pop())
        saved.append(block)
        save(self, block, sums)

    monkeypatch.setattr(SavedBlocks, "save", interrupted)
    with pytest.raises(AssertionError, match="run the same command"):
        fit(model, out, *options)
    assert "unfinished" in refusal("export", model, "--lens", out, "--out", tmp_path / "bundle")
    assert_same(fit(model, out, *options), expected, 0)
    assert saved == [1, 2, 3]
    damaged = out / "checkpoint-block-002.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"oops")
    assert_same(fit(model, out, *options), expected, 0)
    assert saved == [1, 2, 3, 2]


def test_more_prompts_give_the_lens_of_a_longer_fit_and_another_method_is_refused(model, tmp_path):
    fit(model, tmp_path / "lens", *QUICK_FIT, *MEAN_FIELD, "--prompts", 1)
    longer = (*QUICK_FIT, *MEAN_FIELD, "--prompts", 3)
    assert_same(fit(model, tmp_path / "lens", *longer), fit(model, tmp_path / "fresh", *longer), 0)
    assert "--method changed" in refusal("fit", model, "--out", tmp_path / "lens", *QUICK_FIT)
    assert "--estimator" in refusal("fit", model, "--out", tmp_path / "other", *longer, "--estimator", "same_position")


def test_chats_are_fitted_as_the_template_writes_them(model, tmp_path):
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": "Yes."}] for text in PROMPTS[:2]]
    corpus = write_corpus(tmp_path / "chats.jsonl", *(json.dumps({"messages": chat}) for chat in chats))
    fit(model, tmp_path / "lens", *MEAN_FIELD, "--corpus", corpus, "--skip-first", SKIP)
    oracle = Oracle(model)
    assert prompts_of(tmp_path / "lens") == oracle.tokenizer.apply_chat_template(chats, return_dict=False)
    assert_is_brute_force(tmp_path / "lens", oracle, SECOND_NORM)


def test_a_bundle_names_it_as_an_approximation(model, bundle, tmp_path):
    api.fit(model, tmp_path / "lens", method="mean-field", prompts=2, max_seq_len=14, skip_first=SKIP)
    lensport("add-lens", bundle, tmp_path / "lens", "--out", tmp_path / "both")
    exact, quick = manifest_of(tmp_path / "both")["lensport"]["lenses"]
    assert (exact["approximate"], quick["approximate"], quick["name"]) == (False, True, "mean-field")
    for text in ((tmp_path / "both/README.md").read_text(), lensport("inspect", tmp_path / "both").out):
        assert text.count("(an approximation)") == text.count("mean-field (an approximation)") == 1


def test_add_lens_fits_the_lens_that_fit_does(model, model_of, bundle, options, tmp_path):
    expected = fit(model, tmp_path / "lens", *options)
    adding = ["add-lens", bundle, *options, "--out", tmp_path / "out"]
    assert "give that with --model" in refusal(*adding)
    assert "does not have the weights" in refusal(*adding, "--model", model_of("llama"))
    assert "can't be named" in refusal(*adding, "--model", model, "--name", "a/b")
    assert "goes with --method" in refusal("add-lens", bundle, "--prompts", 2, "--out", tmp_path / "out")
    lensport(*adding, "--model", model)
    _, added = manifest_of(tmp_path / "out")["lensport"]["lenses"]
    assert (added["name"], added["approximate"]) == ("mean-field", True)
    assert_same(load_file(tmp_path / "out" / added["artifact"]), expected)
    assert not (tmp_path / "out.fit").exists()


def test_only_a_long_exact_fit_names_the_quick_method(model, tmp_path, monkeypatch):
    monkeypatch.setattr(accumulate, "_SECONDS_TO_ESTIMATE", 0)
    assert "mean-field" not in lensport("fit", model, "--out", tmp_path / "short", *QUICK_FIT).err
    monkeypatch.setattr(accumulate, "_LONG_FIT_SECONDS", 0)
    assert lensport("fit", model, "--out", tmp_path / "long", *QUICK_FIT).err.count("--method mean-field") == 1
