"""A residual split into the terms that add up to it: by the attribution graph, or else by blocks."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lensport.backend.attribution import ResidualTerms
from lensport.backend.buffers import Floats
from lensport.service.linear_logit import Doubles
from lensport_schemas.attribution import AttributionGraph, Head, PartKind


@dataclass(frozen=True, slots=True)
class Term:
    """What one piece of the model has added to the residual at a site.

    `vectors` has a row for each of `heads`, or one row if there are none. For heads of attention, `sources` splits
    each row's product with the graph's direction by position.
    """

    kind: PartKind
    block: int | None
    vectors: Doubles  # [rows, width]
    heads: list[Head]
    attention: Floats | None = None  # [heads, length]
    sources: Doubles | None = None  # [heads, length]


def heads_of(graph: AttributionGraph) -> list[list[Head]]:
    """Each term's heads. In a block with several layers that have heads, the numbers run on from one to the next."""
    numbers = [itertools.count() for _ in graph.carries]
    blocks = [term.block or 0 for term in graph.terms]
    return [
        [Head(block, next(numbers[block])) for _ in range(term.heads)]
        for block, term in zip(blocks, graph.terms, strict=True)
    ]


def split_by_layers(graph: AttributionGraph, found: ResidualTerms, last_block: int) -> Iterator[Term]:
    """The terms of the output of `last_block`, from a run of the attribution graph."""
    for number, (term, heads) in enumerate(zip(graph.terms, heads_of(graph), strict=True)):
        block = term.block or 0
        if block > last_block:
            return
        carry = math.prod(graph.carries[block + 1 : last_block + 1])
        vectors = carry * found.vectors[number].astype(np.float64)
        sources = carry * found.sources[number].astype(np.float64) if number in found.sources else None
        yield Term(term.kind, term.block, vectors, heads, found.attention.get(number), sources)


def split_by_blocks(blocks: list[int], residuals: Floats) -> Iterator[Term]:
    """The terms of the last of `residuals` `[blocks, width]`: the first of them, and each one's change."""
    changes = np.diff(residuals.astype(np.float64), axis=0, prepend=0)
    for block, change in zip(blocks, changes, strict=True):
        yield Term("block", block, change[None], [])
