"""A logit's parts by hooks on transformers' model, with the sublayers known by their names."""

import sys
from contextlib import ExitStack

import numpy as np
import torch

MIXERS = {"self_attn": "attention", "attn": "attention", "attention": "attention"}
MIXERS |= {"linear_attn": "recurrent", "conv": "recurrent"}
PROJECTIONS = ("o_proj", "out_proj", "c_proj", "dense")
FINAL_NORMS = ("norm", "ln_f", "final_layer_norm", "final_layernorm", "embedding_norm")
MLPS = ("post_mlp_layernorm", "post_feedforward_layernorm", "mlp", "feed_forward", "block_sparse_moe", "fc2")


def first_of(module, names):
    return next((getattr(module, name) for name in names if getattr(module, name, None) is not None), None)


def norm_after_mixer(block):
    """`post_attention_layernorm` comes before the MLP, unless the MLP has a norm after it."""
    if hasattr(block, "post_self_attn_layernorm"):
        return block.post_self_attn_layernorm
    return block.post_attention_layernorm if hasattr(block, "post_feedforward_layernorm") else None


class HookedRun:
    """One forward pass, with the last token's input and output of every module, and each attention's operands."""

    def __init__(self, oracle, ids):
        self.oracle, self.inputs, self.outputs, self.attention = oracle, {}, {}, {}
        with ExitStack() as stack:
            for module in oracle.blocks.modules():
                stack.enter_context(module.register_forward_hook(self._record))
            source = sys.modules[type(oracle.blocks[0]).__module__]
            stack.callback(setattr, source, "eager_attention_forward", source.eager_attention_forward)
            source.eager_attention_forward = self._recording(source.eager_attention_forward)
            self.residuals = [residual[-1].double() for residual in oracle.residuals(ids)]

    def _record(self, module, args, output):
        for store, value in ((self.inputs, args), (self.outputs, output)):
            value = next(iter(value), None) if isinstance(value, tuple) else value
            if isinstance(value, torch.Tensor):
                store[module] = value.reshape(-1, value.shape[-1])[-1].double()

    def _recording(self, attend):
        def recorded(module, query, key, value, *args, **options):
            output, weights = attend(module, query, key, value, *args, **options)
            values = value[0].repeat_interleave(query.shape[1] // value.shape[1], 0)
            self.attention[module] = weights[0, :, -1].double(), values.double()
            return output, weights

        return recorded

    def split(self, last_block):
        """The residual's terms: `{(kind, block): [heads or 1, width]}`, and attention's `[heads, length, width]`."""
        terms, sources, weights = {("embedding", None): self.inputs[self.oracle.blocks[0]][None]}, {}, {}
        for index, block in enumerate(self.oracle.blocks[: last_block + 1]):
            multiplier = getattr(block, "residual_multiplier", 1.0)
            name = next(name for name in MIXERS if hasattr(block, name))
            mixer, kind = getattr(block, name), MIXERS[name]
            projection, norm = first_of(mixer, PROJECTIONS), norm_after_mixer(block)
            after = multiplier * (1 if norm is None else self.outputs[norm] / self.inputs[norm])
            matrix = projection.weight.double()
            matrix = (matrix.T if isinstance(projection, torch.nn.Linear) else matrix) * after
            if name == "conv":
                terms[kind, index] = after * self.outputs[projection][None]
            else:
                heads = len(self.attention[mixer][0]) if kind == "attention" else mixer.num_v_heads
                z, matrix = self.inputs[projection].view(heads, -1), matrix.reshape(heads, -1, matrix.shape[1])
                terms[kind, index] = torch.einsum("hd,hdw->hw", z, matrix)
                if projection.bias is not None:
                    terms["constant", index] = (after * projection.bias.double())[None]
            if kind == "attention":
                weights[index], values = self.attention[mixer]
                gate = z / torch.einsum("hs,hsd->hd", weights[index], values)
                sources[index] = torch.einsum("hs,hsd,hd,hdw->hsw", weights[index], values, gate, matrix)
            terms["mlp", index] = multiplier * self.outputs[first_of(block, MLPS)][None]
            if hasattr(block, "post_per_layer_input_norm"):
                terms["embedding", index] = self.outputs[block.post_per_layer_input_norm][None]
            scalar = float(getattr(block, "layer_scalar", 1))
            terms, sources = ({key: scalar * value for key, value in each.items()} for each in (terms, sources))
        return terms, sources, weights


class HeldReadout:
    """A lens's logits before any soft cap, with the final norm's scale held at its value for one residual."""

    def __init__(self, oracle, site, mode, residuals):
        index, block = oracle.sites[site]
        width, config = len(residuals[block]), oracle.model.config.get_text_config()
        self.matrix, offset = torch.eye(width).double(), torch.zeros(width).double()
        if mode == "jacobian":
            self.matrix = oracle.lens[f"transport.{index:04d}"].double()
            offset = oracle.project(site, {block: torch.zeros(1, width)})[0].double()
        decoder = next(module for module in oracle.model.modules() if oracle.blocks in module.children())
        point = self.matrix @ residuals[block] + offset
        probes = torch.stack([0 * point, 0 * point + 1, point])
        bias, of_ones, normed = first_of(decoder, FINAL_NORMS)(probes.float()).double()
        self.centres = torch.allclose(bias, of_ones, atol=1e-3)
        head = oracle.model.get_output_embeddings()
        scale = getattr(config, "logit_scale", 1) / getattr(config, "logits_scaling", 1)
        unembedding = scale * head.weight[: oracle.real].double()
        self.rows = unembedding * (normed - bias) / self._centred(point)
        self.constant = self.rows @ self._centred(offset) + unembedding @ bias
        if head.bias is not None:
            self.constant += scale * head.bias[: oracle.real]

    def __call__(self, vectors):
        """From `[..., width]` to `[..., vocabulary]`."""
        return (self._centred(vectors @ self.matrix.T) @ self.rows.T).numpy()

    def _centred(self, x):
        return x - x.mean(-1, keepdim=True) if self.centres else x


def assert_equals_hooks(found, oracle, tolerance=2e-3):
    """Every number of an attribution, to `tolerance` of the standard deviation of the lens's logits."""
    ids, token = [each.id for each in found.tokens], found.token.id
    run = HookedRun(oracle, ids)
    readout = HeldReadout(oracle, found.site, found.mode, run.residuals)
    terms, sources, weights = run.split(oracle.sites[found.site][1])
    logits = oracle.logits(found.site, found.mode, [each[None].float() for each in run.residuals])[0]

    def assert_close(ours, theirs, name):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * logits.std(), err_msg=str(name))

    assert_close(found.logit, logits[token], "logit")
    assert_close(sum(part.value for part in found.parts), found.uncapped_logit, "sum")
    parts = {(part.kind, part.block): part for part in found.parts}
    assert len(parts) == len(found.parts)
    constant = parts.pop(("constant", None), None)
    assert_close(constant.value if constant else 0, readout.constant[token], "constant")
    assert list(parts) == list(terms)
    for key, part in parts.items():
        values = readout(terms[key])[:, token]
        assert_close(part.value, values.sum(), key)
        assert_close(part.heads or [part.value], values, key)
        if part.kind == "attention":
            assert_close(part.sources, readout(sources[part.block].sum(0))[:, token], key)
    for reading in found.head_readings:
        kind = "attention" if reading.block in sources else "recurrent"
        row = readout(terms[kind, reading.block][reading.head])
        assert_close(reading.value, row[token], reading)
        assert_close([each.logit for each in reading.top], -np.sort(-row)[: len(reading.top)], reading)
        assert_close([each.logit for each in reading.top], row[[each.id for each in reading.top]], reading)
        if kind == "attention":
            assert_close(reading.sources, readout(sources[reading.block][reading.head])[:, token], reading)
            np.testing.assert_allclose(reading.attention, weights[reading.block][reading.head], atol=tolerance)
