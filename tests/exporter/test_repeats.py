"""Blocks count as repeats only if they compute the same thing. Each family's test checks the copies' numbers."""

import torch
from torch import nn

from lensport_exporter.graphs.repeats import find_repeats


class Block(nn.Module):
    def __init__(self, scale=1.0, keep=4, width=4, table="first", lends=False, borrows=False):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(width))
        self.scale, self.keep, self.table, self.lends, self.borrows = scale, keep, table, lends, borrows

    def forward(self, x, shared):
        inner = x[..., : self.keep] * self.gain * self.scale + shared[self.table]
        if self.lends:
            shared["lent"] = inner
        return x + inner + (shared["lent"] if self.borrows else 0)


def repeats_of(*blocks):
    def run(_place):
        x, shared = torch.ones(2, 4), {"first": torch.ones(4), "second": torch.ones(4)}
        for block in blocks:
            x = block(x, shared)

    return find_repeats(list(blocks), run).first_of


def test_other_weights_make_no_difference():
    assert repeats_of(Block(), Block(), Block()) == {1: 0, 2: 0}


def test_another_constant_slice_shape_or_shared_tensor_makes_another_kind():
    kinds = [{}, {"scale": 0.5}, {"keep": 9}, {"width": 1}, {"table": "second"}]
    assert repeats_of(*(Block(**kind) for kind in kinds * 2)) == {5: 0, 6: 1, 7: 2, 8: 3, 9: 4}


def test_a_block_that_lends_a_tensor_is_traced_itself():
    assert repeats_of(Block(), Block(lends=True), Block(), Block(borrows=True), Block(borrows=True)) == {2: 0, 4: 3}
