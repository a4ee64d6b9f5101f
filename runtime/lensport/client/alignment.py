"""Pair the positions of two prompts, so that a residual can be taken from one and put into the other."""

import numpy as np

from lensport.backend.buffers import Ints
from lensport.errors import InvalidRequest
from lensport.outputs.figure import visible
from lensport_schemas.messages import PromptToken

NO_PARTNER = -1
_MOST_TOKENS_SHOWN = 24


def common_start(first: list[PromptToken], second: list[PromptToken]) -> int:
    """The number of tokens with which both prompts begin."""
    differing = (position for position, (a, b) in enumerate(zip(first, second, strict=False)) if a.id != b.id)
    return next(differing, min(len(first), len(second)))


def partners_of(receiver: list[PromptToken], donor: list[PromptToken]) -> Ints:
    """For each of the receiver's positions, the donor's position that stands for it, or `NO_PARTNER`.

    Prompts of one length are paired position by position. Others are paired along their common start and their common
    end. Between those, only the last tokens are paired, since a model gathers what a name means at its last token:

        receiver   near  the  E   iffel  Tower  speak
        donor      near  the      Lou    vre    speak
        partner    0     1    -1  -1     3      4
    """
    if len(receiver) == len(donor):
        return np.arange(len(receiver))
    shorter = min(len(receiver), len(donor))
    # The last token always counts towards the end, because the answer is read there.
    start = min(common_start(receiver, donor), shorter - 1)
    end = min(common_start(receiver[::-1], donor[::-1]), shorter - start)
    if not end:
        raise InvalidRequest(
            f"the prompts have {len(donor)} and {len(receiver)} tokens and end differently, so their positions can't "
            f"be paired: {_ending(donor)} and {_ending(receiver)}; give them the same length or the same last token"
        )
    paired_from_end = min(end + 1, shorter - start)
    partners = np.full(len(receiver), NO_PARTNER)
    partners[:start] = np.arange(start)
    partners[-paired_from_end:] = np.arange(len(donor) - paired_from_end, len(donor))
    return partners


def _ending(tokens: list[PromptToken]) -> str:
    cut = ["..."] if len(tokens) > _MOST_TOKENS_SHOWN else []
    return "[" + " ".join([*cut, *map(visible, tokens[-_MOST_TOKENS_SHOWN:])]) + "]"
