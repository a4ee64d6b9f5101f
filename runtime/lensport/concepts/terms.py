"""The four kinds of term, and each one's direction `u`. A term is also its own key in the cache of directions."""

from dataclasses import dataclass, field

import numpy as np

from lensport.backend.buffers import Floats
from lensport.bundle import layout
from lensport.bundle.tensors import widened
from lensport.concepts.background import Background, Doubles
from lensport.concepts.passes import Passes
from lensport.concepts.phrases import CARRIERS, MISSPELLINGS, in_carriers, misspellings, neighbours_of, phrase_ids

BySite = dict[int, Doubles]
# The share of a phrase's template that its misspellings have, and its neighbours' weight against the background's.
MISSPELT_SHARE, NEIGHBOURS_WEIGHT = 2 / 3, 10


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
    """The phrase's template less the background's mean, whitened against ordinary text and against its neighbours."""

    text: str

    def directions(self, passes: Passes, background: Background) -> BySite:
        prompter = passes.bundle.prompter

        def read(phrases: list[list[int]]) -> Floats:
            # The phrase itself is checked to fit the context, but a misspelling may have a few tokens more.
            texts = [text[-passes.context :] for text in in_carriers(prompter, phrases)]
            return np.stack(list(passes.last_residuals(texts))) - background.mean

        token_ids = phrase_ids(prompter, self.text)
        template = read([token_ids] * len(CARRIERS)).mean(0)
        if misspelt := [phrase_ids(prompter, text) for text in misspellings(self.text, MISSPELLINGS)]:
            template += MISSPELT_SHARE * (read(misspelt).mean(0) - template)
        neighbours = read(neighbours_of(passes, token_ids))
        neighbours *= np.sqrt(NEIGHBOURS_WEIGHT / len(neighbours))
        return {site: background.whitened(site, own, neighbours[:, site]) for site, own in enumerate(template)}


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
