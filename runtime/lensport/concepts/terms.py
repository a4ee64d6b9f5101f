"""The four kinds of term, and how each gets its direction `[width]` at each site.

A term is also its own key in the cache of directions, so a large one is compared by its fingerprint.
"""

from dataclasses import dataclass, field

import numpy as np

from lensport.backend.buffers import Floats
from lensport.bundle import layout
from lensport.bundle.tensors import widened
from lensport.concepts.background import Background, Doubles
from lensport.concepts.passes import Passes
from lensport.concepts.phrases import CARRIERS, MISSPELLINGS, in_carriers, misspellings, neighbours_of, phrase_ids

BySite = dict[int, Doubles]
# A phrase's misspellings make up this share of its template.
MISSPELT_SHARE = 2 / 3
# In whitening, a phrase's neighbours count this many times as much as the background.
NEIGHBOURS_WEIGHT = 10


@dataclass(frozen=True, slots=True)
class TokenTerm:
    """A word of one token. Its direction raises the token's logit under the bundle's lens number `lens`.

    That direction is `J^T (g * (w - mean of w))`, for the token's unembedding row w and the final norm's gain g.
    """

    token_id: int
    lens: int

    def directions(self, passes: Passes, background: Background) -> BySite:
        bundle = passes.bundle
        lens = bundle.lenses[self.lens]
        norm = bundle.final_norm
        row = norm.gain * (widened(bundle.unembedding[self.token_id]) - bundle.embeddings[layout.UNEMBEDDING_MEAN_KEY])
        row = row - row.mean() if norm.centered else row
        return {site: np.einsum("i,ij->j", row, lens.matrix(site)).astype(np.float64) for site in lens.sites}


@dataclass(frozen=True, slots=True)
class PhraseTerm:
    """A word or phrase of several tokens.

    Its direction is its template less the background's mean, whitened against ordinary text and against its neighbours.
    """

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
    """A set of example passages.

    Its direction is the mean residual at their last tokens less the background's mean, whitened against ordinary text.
    """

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
