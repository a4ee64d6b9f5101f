"""The independent answers: plain PyTorch with hooks, sharing no code with lensport."""

import copy
from contextlib import ExitStack
from unittest import mock

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from tests.support.bundles import manifest_of


class Oracle:
    def __init__(self, model, bundle=None, dtype=torch.float32):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        wrapped = hasattr(transformers.AutoConfig.from_pretrained(model), "vision_config")
        auto = transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM
        self.model = auto.from_pretrained(
            model, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
        )
        self.model.eval().requires_grad_(False)
        depth = self.model.config.get_text_config().num_hidden_layers
        stacks = (m for m in self.model.modules() if isinstance(m, torch.nn.ModuleList) and len(m) == depth)
        self.blocks, self.real = next(stacks), len(self.tokenizer)
        if bundle is not None:
            sites = manifest_of(bundle)["sites"]
            self.sites = {site["id"]: (index, site["order"]) for index, site in enumerate(sites)}
            self.lens = {name: t.to(dtype) for name, t in load_file(bundle / "transports.safetensors").items()}

    def with_lens(self, matrices):
        """The same model, read through other matrices, by block."""
        other = copy.copy(self)
        other.lens = self.lens | {f"transport.{block:04d}": matrix.float() for block, matrix in matrices.items()}
        return other

    def residuals(self, ids, edit=lambda block, h: h):
        """Each block's output `[length, width]`, after `edit`."""
        found = []

        def hook(_module, _args, output):
            found.append(edit(len(found), output[0]))
            return found[-1][None]

        with ExitStack() as stack:
            for block in self.blocks:
                stack.enter_context(block.register_forward_hook(hook))
            self.model(torch.tensor([ids]), use_cache=False)
        return found

    def decode(self, rows):
        """The model's own logits, had its last block given `rows`."""
        with ExitStack() as stack:
            for block in self.blocks:
                stack.enter_context(mock.patch.object(block, "forward", lambda *_, **__: rows[None]))
            return self.model(torch.zeros(1, len(rows), dtype=torch.int64), use_cache=False).logits[0, :, : self.real]

    def project(self, site, residuals):
        index, block = self.sites[site]
        centered = residuals[block] - self.lens.get(f"mean.source.{index:04d}", 0)
        return self.lens.get("mean.target", 0) + torch.einsum(
            "oi,ti->to", self.lens[f"transport.{index:04d}"], centered
        )

    def logits(self, site, mode, residuals):
        rows = self.project(site, residuals) if mode == "jacobian" else residuals[self.sites[site][1]]
        return self.decode(rows).double().numpy()

    def greedy(self, ids, count, edit_for=lambda ids: lambda block, h: h):
        ids = list(ids)
        for _ in range(count):
            ids.append(int(self.decode(self.residuals(ids, edit_for(ids))[-1][-1:]).argmax()))
            if ids[-1] == self.tokenizer.eos_token_id:
                break
        return ids

    def jacobian(self, ids, block, skip, estimator="future_integrated"):
        """Brute force: the whole `[t, out, s, in]` Jacobian of the last block's output, then the average."""
        start = self.residuals(ids)[block]

        def last(h):
            return self.residuals(ids, lambda index, found: h if index == block else found)[-1]

        whole = torch.autograd.functional.jacobian(last, start, vectorize=True)[skip:-1, :, skip:-1]
        return torch.einsum("tosi->oi" if estimator == "future_integrated" else "toti->oi", whole).numpy() / len(whole)


def round_blocks(weight, bits, size):
    """One block at a time: its largest weight becomes the most negative integer."""
    half = 2 ** (bits - 1)
    for row in weight.flatten(0, -2) if weight.is_contiguous() else (row for matrix in weight for row in matrix):
        for block in row.split(size):
            scale = max(block.min(), block.max(), key=abs) / -half
            block.copy_((block / scale).round().clamp(-half, half - 1) * scale)


def rounded_oracle(model, bundle, bits):
    """The model with its blocks' weights quantized."""
    oracle = Oracle(model, bundle)
    for name, weight in oracle.blocks.named_parameters():
        if "experts" in name and weight.ndim == 3:
            weight = weight.mT if oracle.model.config.model_type == "gpt_oss" else weight
            config = oracle.model.config.get_text_config()
            hidden = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
            round_blocks(weight, bits, 16 if hidden % 32 else 32)
        elif weight.ndim == 2 and "proj" in name and "bias" not in name and "router" not in name:
            round_blocks(weight, bits, 16 if weight.shape[1] % 32 else 32)
    return oracle


def tokens_of(messages):
    return [message for message in messages if message["kind"] == "token"]


def assert_matches(oracle, messages, tolerance=2e-3, *, edit=lambda block, h: h, allowed=None):
    """Every logit, top token and pinned rank of a stream, to `tolerance` of its row's standard deviation.

    A token or rank may differ only by near ties. Gives the largest error.
    """
    tokens = tokens_of(messages)
    assert tokens and tokens[0]["results"]
    residuals, worst = oracle.residuals([token["id"] for token in tokens], edit), 0
    for index, first in enumerate(tokens[0]["results"]):
        for token, row in zip(tokens, oracle.logits(first["site"], first["mode"], residuals), strict=True):
            result, slack = token["results"][index], tolerance * row.std()
            entries = result["top"] + result.get("pinned", [])
            error = max(abs(entry["logit"] - row[entry["id"]]) for entry in entries)
            assert error <= slack, (token["position"], first["site"], first["mode"], error / row.std())
            best = -np.sort(-(row if allowed is None else row[allowed]))[: len(result["top"])]
            assert np.abs(row[[entry["id"] for entry in result["top"]]] - best).max() <= 2 * slack
            assert [entry["rank"] for entry in result["top"]] == list(range(1, len(best) + 1))
            for pin in result.get("pinned", []):
                assert (
                    (row > row[pin["id"]] + 2 * slack).sum() < pin["rank"] <= (row >= row[pin["id"]] - 2 * slack).sum()
                )
            for entry in (entry for entry in entries if "logprob" in entry):
                assert abs(entry["logprob"] - (row[entry["id"]] - np.logaddexp.reduce(row))) <= 2 * slack
            worst = max(worst, error / row.std())
    return worst


def hook_for(oracle, interventions, ids):
    """The interventions as the protocol defines them, for `Oracle.residuals`."""
    head, clean = oracle.model.get_output_embeddings().weight[: oracle.real], oracle.residuals(ids)

    def direction(block, token_id):
        v = oracle.lens[f"transport.{block:04d}"].T @ (head[token_id] - head.mean(0))
        return v / v.norm()

    def edit(block, h):
        for each in (each for each in interventions if f"block.{block:03d}.post" in each["sites"]):
            given = torch.tensor(each.get("vector", [1.0]))
            v = direction(block, each["token_id"]) if "token_id" in each else given / given.norm()
            if each["kind"] == "steer":
                edited = h + each["strength"] * h.norm(dim=1, keepdim=True) * v
            elif each["kind"] == "ablate":
                edited = h - torch.outer(h @ v, v)
            elif each["kind"] == "add":
                edited = h + each.get("strength", 1) * given
            elif each["kind"] == "patch":
                vectors = dict(zip(each["positions"], torch.tensor(each["vectors"]), strict=True))
                edited = torch.stack([vectors.get(position, own) for position, own in enumerate(h)])
            else:
                pair = torch.stack([v, direction(block, each["with_token_id"])], 1)
                read = torch.linalg.pinv(pair).T
                edited = h + each.get("strength", 1) * ((clean[block] @ read).flip(1) - h @ read) @ pair.T
            where = torch.tensor([p in each.get("positions", range(1, len(h))) for p in range(len(h))])
            h = torch.where(where[:, None], edited, h)
        return h

    return edit
