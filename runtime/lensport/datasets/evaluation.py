"""pass@k of a bundle's lenses on an evaluation set: how often a concept that the model needs shows at some site."""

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
_RESAMPLES = 2000
# Ranks are `[sites, lenses, intermediates]`, and infinite where they are not known.
Ranks = NDArray[np.float64]


class Estimate(msgspec.Struct, frozen=True):
    """With a 95% interval from resampling the items."""

    mean: float
    low: float
    high: float


class Best(msgspec.Struct, frozen=True):
    """Under the word filter, both are null for a rank past 100."""

    site: str | None
    rank: int | None


class ItemScores(msgspec.Struct, frozen=True):
    """`item` is its place in the set, from 0. `best` is keyed by lens, then intermediate."""

    item: int
    best: dict[str, dict[str, Best]]


class Scores(msgspec.Struct, frozen=True, kw_only=True):
    """`passes` is keyed by lens (or `difference`, the first minus `logit`), then k; `by_site` by site, lens and k.

    `against_first` has each further lens minus the first, item for item.
    """

    name: str
    words_only: bool
    items: int
    scored: int
    unscored: dict[str, int]
    intermediates_left_out: int
    passes: dict[str, dict[int, Estimate]]
    against_first: dict[str, dict[int, Estimate]]
    by_site: dict[str, dict[str, dict[int, float]]]
    by_item: list[ItemScores]


class Evaluator:
    """All lenses get the same items, word filter and sites: those that every one of them has."""

    def __init__(self, lens: Lens, *, words_only: bool) -> None:
        self._lens, self._words_only = lens, words_only
        listed = lens.manifest.get("lensport", {}).get("lenses", [])
        self._tuned_on = {key for each in listed for key in each["tuned_on"]}
        self.tuned_elsewhere = [each["name"] for each in listed if each["method"] == "jpp" and each["origin"]["stated"]]
        self._special = set(lens.manifest["tokenizer"]["special_tokens"])
        self._id_of = cache(self._find_token)
        self.names = [*lens.lenses, "logit"]
        self.sites = [site for site in lens.sites if all(site in map(site_id, each["blocks"]) for each in listed)]

    def evaluate(self, evaluation: EvaluationSet) -> Scores:
        outcomes = list(in_order(self._score, evaluation.items, connection_of(self._lens).concurrency))
        scored = {number: outcome for number, outcome in enumerate(outcomes) if not isinstance(outcome, str)}
        passes: dict[str, dict[int, Estimate]] = {}
        against_first, by_site = {}, {}
        if scored:
            # [lenses, items, ks]
            overall = np.stack([_shares(ranks.min(0)) for _, ranks in scored.values()], 1)
            passes = dict(
                zip([*self.names, "difference"], map(_estimates, [*overall, overall[0] - overall[-1]]), strict=True)
            )
            against_first = {
                name: _estimates(own - overall[0]) for name, own in zip(self.names[1:-1], overall[1:-1], strict=True)
            }
            means = np.mean([_shares(ranks) for _, ranks in scored.values()], 0).tolist()
            for site, rows in zip(self.sites, means, strict=True):
                by_site[site] = {
                    name: dict(zip(KS, row, strict=True)) for name, row in zip(self.names, rows, strict=True)
                }
        return Scores(
            name=evaluation.name,
            words_only=self._words_only,
            items=len(outcomes),
            scored=len(scored),
            unscored=dict(Counter(outcome for outcome in outcomes if isinstance(outcome, str))),
            intermediates_left_out=sum(question.left_out for question, _ in scored.values()),
            passes=passes,
            against_first=against_first,
            by_site=by_site,
            by_item=[ItemScores(number, self._best(*outcome)) for number, outcome in scored.items()],
        )

    def _score(self, entry: Any) -> tuple[Question, Ranks] | str:
        """Or why it can't be scored."""
        if key_of(entry) in self._tuned_on:
            return "a lens was tuned on it"
        try:
            question = question_of(entry, self._ids_of, self._id_of, context=2**31)
        except Unscored as reason:
            return str(reason)
        first, *others = (self._read(question, name) for name in self.names[:-1])
        by_lens = [first[0::2], *others, first[1::2]]
        return question, np.array(
            [[self._ranks(result, question) for result in results] for results in by_lens]
        ).swapaxes(0, 1)

    def _read(self, question: Question, name: str) -> list[Result]:
        """The first lens's request reads the logit lens too. Ranks among words are places in the filtered top list."""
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
        ranks = {entry.id: entry.rank for entry in result.pinned or result.top}
        return [min(ranks.get(i, np.inf) for i in ids) for ids in question.spellings.values()]

    def _best(self, question: Question, ranks: Ranks) -> dict[str, dict[str, Best]]:
        def best(column: Sequence[float]) -> Best:
            return Best(self.sites[np.argmin(column)], int(min(column))) if min(column) < np.inf else Best(None, None)

        by_lens = zip(self.names, ranks.transpose(1, 2, 0), strict=True)
        return {name: dict(zip(question.spellings, map(best, columns), strict=True)) for name, columns in by_lens}

    def _ids_of(self, prompt: Any) -> list[int]:
        given: dict[str, Any] = {"prompt" if isinstance(prompt, str) else "chat": prompt}
        return [token.id for token in self._lens.tokenize(**given)]

    def _find_token(self, text: str) -> int | None:
        if text in self._special or (self._words_only and not is_word(text)):
            return None
        try:
            return self._lens.token_id(text)
        except InvalidRequest:
            return None


def _shares(ranks: Ranks) -> NDArray[np.float64]:
    """From `[..., intermediates]` to `[..., ks]`."""
    shares: NDArray[np.float64] = (ranks[..., None] <= np.array(KS)).mean(-2)
    return shares


def _estimates(values: NDArray[np.float64]) -> dict[int, Estimate]:
    """From `[items, ks]`."""
    samples = values[np.random.default_rng(0).integers(len(values), size=(_RESAMPLES, len(values)))].mean(1)
    bounds = np.quantile(samples, [0.025, 0.975], axis=0).tolist()
    return dict(zip(KS, map(Estimate, values.mean(0).tolist(), *bounds), strict=True))
