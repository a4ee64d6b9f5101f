"""Measure a bundle's lenses by pass@k: how often a concept that the model needs shows at some site.

Each item is read at its last token. An intermediate *passes* at k if one of its spellings ranks k or better at any
site. An item's score is the share of its intermediates that pass, and pass@k is the mean over the items. The interval
comes from resampling the items (the bootstrap). Two lenses are compared item by item, which cancels the items' own
difficulty and gives a narrower interval than comparing their means would.

An item costs one pass of the model for each lens, with a readout of one position.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from lensport.client.batches import in_order
from lensport.client.lens import Lens, connection_of
from lensport.datasets.items import EvaluationSet, Question, Unscored, key_of, question_of
from lensport.errors import InvalidRequest
from lensport.text.vocabulary import is_word
from lensport_schemas.manifest import site_id
from lensport_schemas.messages import Result

KS = (1, 10, 100)
# This leaves 50 resamples beyond each end of a 95% interval, which is enough to place it.
_RESAMPLES = 2000
# One item's ranks are `[sites, lenses, intermediates]`, and infinite where they are not known.
ItemRanks = NDArray[np.float64]


class PassRate(msgspec.Struct, frozen=True):
    """A pass@k, or the difference between two, with its 95% interval."""

    mean: float
    low: float
    high: float


# These go by lens, and then by k.
ByLens = dict[str, dict[int, PassRate]]


class Best(msgspec.Struct, frozen=True):
    """Where an intermediate ranks best. Under the word filter, both fields are null if it ranks past 100."""

    site: str | None
    rank: int | None


class ItemScores(msgspec.Struct, frozen=True):
    """One item's results. `item` is its place in the set, from 0, and `best` goes by lens, then intermediate."""

    item: int
    best: dict[str, dict[str, Best]]


class Scores(msgspec.Struct, frozen=True, kw_only=True):
    """The results for one evaluation set, as `lensport eval --json` prints them.

    Attributes:
        name: The set's name.
        words_only: Whether only word tokens were ranked.
        items: How many items the set has.
        scored: How many of them were scored.
        unscored: How many were not, for each reason.
        intermediates_left_out: How many of the scored items' intermediates are not single tokens.
        passes: The pass rates, by lens and then by k. Under `difference` is the first lens's less the logit lens's.
        against_first: Each further lens's pass rates less the first's, by lens and then by k.
        by_site: The pass rates of each site alone, by site, lens and k.
        by_item: Each scored item's best ranks.
    """

    name: str
    words_only: bool
    items: int
    scored: int
    unscored: dict[str, int]
    intermediates_left_out: int
    passes: ByLens
    against_first: ByLens
    by_site: dict[str, dict[str, dict[int, float]]]
    by_item: list[ItemScores]


class Evaluator:
    """Scores all of a bundle's lenses and the logit lens, on the same items and the sites that all of them have.

    Attributes:
        names: The lenses' names, with `logit` last.
        sites: The sites that are read.
        tuned_elsewhere: The J++ lenses that came from another tool, so that it is unknown which items they were tuned
            on.
    """

    def __init__(self, lens: Lens, *, words_only: bool) -> None:
        self._lens = lens
        self._words_only = words_only
        listed = lens.manifest.get("lensport", {}).get("lenses", [])
        self._tuned_on = {key for each in listed for key in each["tuned_on"]}
        self.tuned_elsewhere = [each["name"] for each in listed if each["method"] == "jpp" and each["origin"]["stated"]]
        self._special = set(lens.manifest["tokenizer"]["special_tokens"])
        self._id_of = cache(self._find_token)
        self.names = [*lens.lenses, "logit"]
        self.sites = [site for site in lens.sites if all(site in map(site_id, each["blocks"]) for each in listed)]

    def evaluate(self, evaluation: EvaluationSet) -> Scores:
        """Score every item of a set, except those that a lens was tuned on."""
        outcomes = list(in_order(self._score, evaluation.items, connection_of(self._lens).concurrency))
        scored = {number: outcome for number, outcome in enumerate(outcomes) if not isinstance(outcome, str)}
        ranks = [own for _, own in scored.values()]
        passes, against_first = self._over_all_sites(ranks) if ranks else ({}, {})
        return Scores(
            name=evaluation.name,
            words_only=self._words_only,
            items=len(outcomes),
            scored=len(scored),
            unscored=dict(Counter(outcome for outcome in outcomes if isinstance(outcome, str))),
            intermediates_left_out=sum(question.left_out for question, _ in scored.values()),
            passes=passes,
            against_first=against_first,
            by_site=self._by_site(ranks) if ranks else {},
            by_item=[ItemScores(number, self._best(*outcome)) for number, outcome in scored.items()],
        )

    def _over_all_sites(self, ranks: list[ItemRanks]) -> tuple[ByLens, ByLens]:
        """Give `passes` and `against_first`, from each intermediate's best rank at any site."""
        shares = np.stack([_shares(own.min(0)) for own in ranks], 1)  # [lenses, items, ks]
        first, *further, logit = shares
        passes = {name: _pass_rates(own) for name, own in zip(self.names, shares, strict=True)}
        passes["difference"] = _pass_rates(first - logit)
        against_first = {name: _pass_rates(own - first) for name, own in zip(self.names[1:-1], further, strict=True)}
        return passes, against_first

    def _by_site(self, ranks: list[ItemRanks]) -> dict[str, dict[str, dict[int, float]]]:
        means = np.mean([_shares(own) for own in ranks], 0).tolist()  # [sites, lenses, ks]
        return {
            site: {name: dict(zip(KS, row, strict=True)) for name, row in zip(self.names, rows, strict=True)}
            for site, rows in zip(self.sites, means, strict=True)
        }

    def _score(self, entry: Any) -> tuple[Question, ItemRanks] | str:
        """Rank one item's intermediates, or give the reason why it can't be scored."""
        if key_of(entry) in self._tuned_on:
            return "a lens was tuned on it"
        try:
            question = question_of(entry, self._ids_of, self._id_of, context=None)
        except Unscored as reason:
            return str(reason)
        first, *others = (self._read(question, name) for name in self.names[:-1])
        # The first request's results alternate between the first lens and the logit lens.
        by_lens = [first[0::2], *others, first[1::2]]
        ranks = np.array([[self._ranks(result, question) for result in results] for results in by_lens])
        return question, ranks.swapaxes(0, 1)

    def _read(self, question: Question, name: str) -> list[Result]:
        """Read an item's last position through one lens. The first lens's request reads the logit lens too.

        A pin's rank is among all tokens. So for ranks among words, this asks for the filtered top list in place of
        pins.
        """
        pins = sorted({i for ids in question.spellings.values() for i in ids})
        asked: dict[str, Any] = {"top_k": KS[-1]} if self._words_only else {"top_k": 1, "pinned_token_ids": pins}
        analysis = self._lens.analyze(
            input_token_ids=question.token_ids,
            max_new_tokens=0,
            sites=self.sites,
            read_positions=[-1],
            lens=name,
            modes="both" if name == self.names[0] else "jacobian",
            filter_non_word_tokens=self._words_only,
            **asked,
        )
        return analysis.collect().tokens[-1].results

    def _ranks(self, result: Result, question: Question) -> list[float]:
        """Give each intermediate's rank in one readout, which is that of its best spelling."""
        ranks = {entry.id: entry.rank for entry in result.pinned or result.top}
        return [min(ranks.get(i, np.inf) for i in ids) for ids in question.spellings.values()]

    def _best(self, question: Question, ranks: ItemRanks) -> dict[str, dict[str, Best]]:
        def best(column: Sequence[float]) -> Best:
            return Best(self.sites[np.argmin(column)], int(min(column))) if min(column) < np.inf else Best(None, None)

        by_lens = zip(self.names, ranks.transpose(1, 2, 0), strict=True)
        return {name: dict(zip(question.spellings, map(best, columns), strict=True)) for name, columns in by_lens}

    def _ids_of(self, prompt: Any) -> list[int]:
        given: dict[str, Any] = {"prompt" if isinstance(prompt, str) else "chat": prompt}
        return [token.id for token in self._lens.tokenize(**given)]

    def _find_token(self, text: str) -> int | None:
        """Find the token with this text, unless it is one that the readouts can't show."""
        if text in self._special or (self._words_only and not is_word(text)):
            return None
        try:
            return self._lens.token_id(text)
        except InvalidRequest:
            return None


def _shares(ranks: ItemRanks) -> NDArray[np.float64]:
    """Turn ranks `[..., intermediates]` into the share of them that passes at each k, `[..., ks]`."""
    shares: NDArray[np.float64] = (ranks[..., None] <= np.array(KS)).mean(-2)
    return shares


def _pass_rates(values: NDArray[np.float64]) -> dict[int, PassRate]:
    """Average the items' scores `[items, ks]`, and find each mean's interval by the bootstrap."""
    # The seed is fixed, so that an evaluation repeats exactly.
    drawn = np.random.default_rng(0).integers(len(values), size=(_RESAMPLES, len(values)))
    bounds = np.quantile(values[drawn].mean(1), [0.025, 0.975], axis=0).tolist()
    return dict(zip(KS, map(PassRate, values.mean(0).tolist(), *bounds), strict=True))
