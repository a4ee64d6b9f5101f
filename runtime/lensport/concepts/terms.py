"""The four kinds of term, and each one's direction `u`. A term is also its own key in the cache of directions."""

from dataclasses import dataclass, field

import numpy as np

from lensport.backend.buffers import Floats
from lensport.bundle import layout
from lensport.bundle.tensors import widened
from lensport.concepts.background import Background, Doubles
from lensport.concepts.passes import Passes
from lensport.concepts.templates import neighbours_of, templates_of

BySite = dict[int, Doubles]


@dataclass(frozen=True, slots=True)
class TokenTerm:
    """`J^T (g * (w - mean of w))`, which raises the token's logit under the bundle's lens number `lens`."""

    token_id: int
    lens: int

    def directions(self, passes: Passes, background: Background) -> BySite:
        bundle = passes.bundle
        lens, norm = bundle.lenses[self.lens], bundle.final_norm
        row = norm.gain * (widened(bundle.unembedding[self.token_id]) - bundle.embeddings[layout.UNEMBEDDING_MEAN_KEY])
        row = row - row.mean() if norm.centered else row
        return {site: np.einsum("i,ij->j", row, lens.matrix(site)).astype(np.float64) for site in lens.sites}


@dataclass(frozen=True, slots=True)
class PhraseTerm:
    """The phrase's template less that of other phrases, whitened against ordinary text and against its neighbours."""

    token_ids: tuple[int, ...]

    def directions(self, passes: Passes, background: Background) -> BySite:
        phrase = list(self.token_ids)
        templates = templates_of(passes, [phrase, *neighbours_of(passes, phrase)]) - background.other_phrases
        by_site = templates.swapaxes(0, 1)
        return {site: background.whitened(site, own[0], own[1:]) for site, own in enumerate(by_site)}


@dataclass(frozen=True, slots=True)
class PassagesTerm:
    """The mean residual at the passages' last tokens less the background's, whitened against ordinary text."""

    fingerprint: str
    passages: list[list[int]] = field(compare=False)

    def directions(self, passes: Passes, background: Background) -> BySite:
        total = sum(passes.last_residuals(self.passages), np.zeros(background.mean.shape))
        template = (total / len(self.passages) - background.mean).astype(np.float32)
        nothing = np.zeros((0, passes.bundle.width), np.float32)
        return {site: background.whitened(site, own, nothing) for site, own in enumerate(template)}


@dataclass(frozen=True, slots=True)
class VectorsTerm:
    """The user's own directions, such as a probe's."""

    fingerprint: str
    sites: tuple[int, ...]
    vectors: Floats = field(compare=False)  # [sites, width]

    def directions(self, passes: Passes, background: Background) -> BySite:
        return dict(zip(self.sites, self.vectors.astype(np.float64), strict=True))


Term = TokenTerm | PhraseTerm | PassagesTerm | VectorsTerm
