"""The residuals and projections of one step, and the row of their shared buffer that holds each."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lensport.backend.buffers import FLOAT, Buffer, Ints
from lensport.backend.memory import Memory


@dataclass(frozen=True, slots=True)
class Column:
    """One vector to read at each position: a site's residual, or its projection through a lens.

    `site` and `lens` are indices into the bundle's sites and lenses. With no lens, the vector is the residual itself,
    which is what the logit lens decodes.
    """

    site: int
    lens: int | None = None


def activation_buffer(memory: Memory, sites: int, max_tokens: int, width: int) -> Buffer:
    """Allocate `[rows, width]` with room for one residual and one projection for each token at each site."""
    return memory.zeros((2 * sites * max_tokens, width), FLOAT)


class StepActivations:
    """The rows of the activation buffer that one step has filled. They are valid until the next step.

    The residuals come first, one site after another: in a step of 3 tokens, site 2's residual at token 1 is row 2 * 3 +
    1. Projections follow in the order in which they are placed. The step's sequence number i starts at token
    `offsets[i]`. `captured` is true if the step had one of the shapes that were captured at start-up.
    """

    def __init__(self, vectors: Buffer, sites: int, tokens: int, offsets: list[int], *, captured: bool = False) -> None:
        self.vectors = vectors  # [rows, width]
        self.sites = sites
        self.tokens = tokens
        self.offsets = offsets
        self.captured = captured
        self._width = vectors.shape[1]
        self._used_rows = sites * tokens
        self._residual_rows = np.arange(sites * tokens).reshape(sites, tokens)
        self._projection_rows = np.zeros((sites, tokens), np.int64)

    @property
    def residuals(self) -> Buffer:
        """The step's residuals, as `[sites, tokens, width]`."""
        return self.vectors.reshaped(self.sites, self.tokens, self._width)

    def place_projections(self, sites: Ints, tokens: Ints) -> Buffer:
        """Reserve rows for these sites' projections of these tokens, and return them as `[sites, tokens, width]`."""
        first = self._used_rows
        count = len(sites) * len(tokens)
        self._projection_rows[sites[:, None], tokens] = np.arange(first, first + count).reshape(len(sites), len(tokens))
        self._used_rows += count
        return self.vectors.rows(first, count).reshaped(len(sites), len(tokens), self._width)

    def discard_projections(self) -> None:
        """Free the projections' rows, so that others can be placed there."""
        self._used_rows = self.sites * self.tokens

    def rows(self, columns: Sequence[Column], tokens: Ints) -> Ints:
        """Return the row of `vectors` that holds each column of each token, as `[tokens, columns]`."""
        sites = np.array([column.site for column in columns], np.int64)
        projected = np.array([column.lens is not None for column in columns], np.bool_)
        cells = (sites, tokens[:, None])
        return np.where(projected, self._projection_rows[cells], self._residual_rows[cells])
