"""A phrase's template: the mean residual at the end of eight carrier sentences that mention it.

A template also resembles those of the phrase's neighbours, as "San Francisco" does "San Diego". So the neighbours'
templates are measured too, and the phrase's direction is turned away from them.
"""

from collections.abc import Sequence

import numpy as np

from lensport.backend.buffers import Floats
from lensport.concepts.passes import Passes
from lensport.text.prompts import Prompter

# Each is the text before the phrase, and the text after it. Four end in the phrase, and four must remember it.
CARRIERS = (
    ("They were talking about", ""),
    ("The subject today is", ""),
    ("I keep thinking of", ""),
    ("A short essay on", ""),
    ("Tell me about", "."),
    ("Our theme is", ". It is"),
    ("Picture", ", and then"),
    ("Remember", ". I said"),
)
# What the carriers give for these is what they give for any phrase, and is taken from every template.
OTHER_PHRASES = (
    "window",
    "patience",
    "running",
    "yellow",
    "Margaret",
    "Portugal",
    "chemistry",
    "walrus",
    "paperwork",
    "forgetfulness",
    "garden hose",
    "public transport",
    "Lake Geneva",
    "John Miller",
    "making plans",
    "the night shift",
)
NEIGHBOURS = 8
_CANDIDATES = 32


def phrase_ids(prompter: Prompter, phrase: str) -> list[int]:
    """Its tokens as they are in running text, after a word and a space."""
    before = prompter.text_ids("of")
    return prompter.text_ids(f"of {phrase}")[len(before) :]


def carrier_ids(prompter: Prompter, token_ids: list[int]) -> list[list[int]]:
    word = prompter.text_ids("of")
    return [
        [*prompter.prompt_ids(before), *token_ids, *prompter.text_ids(f"of{after}")[len(word) :]]
        for before, after in CARRIERS
    ]


def templates_of(passes: Passes, phrases: Sequence[list[int]]) -> Floats:
    """`[phrases, sites, width]`"""
    bundle = passes.bundle
    # A request's phrase is checked to fit. Only a context of a few tokens cuts the other phrases' carriers.
    texts = [text[-passes.context :] for token_ids in phrases for text in carrier_ids(bundle.prompter, token_ids)]
    sums = np.zeros((len(phrases), len(bundle.sites), bundle.width), np.float32)
    for number, residuals in enumerate(passes.last_residuals(texts)):
        sums[number // len(CARRIERS)] += residuals
    return sums / np.float32(len(CARRIERS))


def neighbours_of(passes: Passes, token_ids: list[int]) -> list[list[int]]:
    """The phrase with the model's likeliest other last tokens, leaving out other spellings of its own."""
    prompter = passes.bundle.prompter
    *start, last = token_ids
    own = _bare(prompter.vocabulary.text_of(last))
    candidates = passes.likeliest_words([*prompter.prompt_ids(CARRIERS[0][0]), *start], _CANDIDATES)
    spellings = {token_id: _bare(prompter.vocabulary.text_of(token_id)) for token_id in candidates}
    others = [token_id for token_id, text in spellings.items() if not (text.startswith(own) or own.startswith(text))]
    return [[*start, token_id] for token_id in others[:NEIGHBOURS]]


def _bare(text: str) -> str:
    return text.strip().casefold()
