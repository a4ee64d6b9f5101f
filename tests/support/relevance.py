"""The R-lens's rules, written out by hand over transformers' own modules, and a brute-force J under them."""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch
from torch.nn.functional import linear


def factor(activation, z):
    """phi, for an activation z * phi(z)."""
    name = type(activation).__name__.lower()
    if "silu" in name:
        return torch.sigmoid(z)
    assert "tanh" in name or "new" in name, name
    return (1 + torch.tanh((2 / torch.pi) ** 0.5 * (z + 0.044715 * z**3))) / 2


def gated(activation, gate, up):
    product = gate * factor(activation, gate).detach() * up
    return product / 2 + product.detach() / 2


def norm(module, x):
    if isinstance(module, torch.nn.LayerNorm):
        x = x - x.mean(-1, keepdim=True)
        return module.weight * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + module.eps).detach() + module.bias
    gain, eps = (1 + module.weight, module.eps) if hasattr(module, "eps") else (module.weight, module.variance_epsilon)
    return gain * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps).detach()


def feed_forward(module, x):
    if hasattr(module, "c_fc"):
        z = module.c_fc(x)
        return module.c_proj(z * factor(module.act, z).detach())
    return module.down_proj(gated(module.act_fn, module.gate_proj(x), module.up_proj(x)))


def mixture(module, x):
    experts, rows = module.experts, x[0]
    _, weights, chosen = module.gate(rows)
    total = torch.zeros_like(rows)
    for expert, (gate_up, down) in enumerate(zip(experts.gate_up_proj, experts.down_proj, strict=True)):
        output = linear(gated(experts.act_fn, *linear(rows, gate_up).chunk(2, -1)), down)
        total = total + (weights * (chosen == expert)).sum(1, keepdim=True).detach() * output
    if hasattr(module, "shared_expert"):
        shared = torch.sigmoid(module.shared_expert_gate(rows)).detach() * feed_forward(module.shared_expert, rows)
        total = total + 4 * shared - 3 * shared.detach()
    return total[None]


@contextmanager
def rules(oracle):
    with ExitStack() as stack:
        for layer in oracle.blocks:
            for name, child in layer.named_children():
                rule = (mixture if hasattr(child, "experts") else feed_forward) if name == "mlp" else None
                if rule := norm if "Norm" in type(child).__name__ else rule:
                    stack.enter_context(mock.patch.object(child, "forward", partial(rule, child)))
        yield


def by_source(oracle, ids, block, skip, target=-1):
    """`[valid source positions, out, in]`, summed over the valid target positions."""
    with rules(oracle):
        start, last = oracle.residuals(ids)[block], oracle.residuals(ids)[-1]

        def summed(h):
            return oracle.residuals(ids, lambda index, found: h if index == block else found)[target][skip:-1].sum(0)

        whole = torch.autograd.functional.jacobian(summed, start)
    assert (last - oracle.residuals(ids)[-1]).norm() <= 1e-4 * last.norm(), "the rules changed the forward pass"
    return whole[:, skip:-1].transpose(0, 1).numpy()
