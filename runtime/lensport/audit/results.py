"""What an audit found, as `audit.json` holds it, and its conclusions in words."""

from typing import Any

from msgspec import Struct

from lensport.audit.auroc import Estimate
from lensport.audit.passes import Excerpt, Reading
from lensport.audit.thresholds import Threshold


class Counts(Struct, frozen=True):
    positive: int
    negative: int


class Word(Struct, frozen=True):
    """`site` is where its rates differ most. The last two are its p in the logit lens and in the text itself."""

    word: str
    positive_rate: float
    negative_rate: float
    site: str
    p_corrected: float
    p_corrected_logit: float | None
    p_corrected_text: float


class Comparison(Struct, frozen=True, kw_only=True):
    """AUROCs on the held-out records. `lens` and `logit` classify by the words that each lens shows."""

    lens: Estimate
    probe: Estimate
    logit: Estimate | None
    text: Estimate
    length: Estimate
    shuffled: Estimate
    lens_less_text: Estimate
    probe_less_text: Estimate
    lens_less_logit: Estimate | None
    probe_site: str
    by_site: dict[str, Estimate]


class Transcript(Struct, frozen=True):
    record: int
    positive: bool
    score: float
    excerpt: Excerpt


class Alarm(Struct, frozen=True):
    """A concept of the concept file. `terms` is None for the probe. `strongest` are held-out records."""

    name: str
    terms: list[str] | None
    sites: list[str]
    threshold: Threshold
    strongest: list[Transcript]


class Results(Struct, frozen=True, kw_only=True):
    """`words` are the first rows of the table, and `words_found` counts all with a corrected p of 0.05 or less.

    `kept` has the kept columns of the strongest transcripts, by record.
    """

    format_version: int = 1
    model: str
    bundle: str | None
    reading: Reading
    data: str
    label: str
    group: str | None
    positive: str
    negative: str
    seed: int
    records: Counts
    training: Counts
    held_out: Counts
    left_out: dict[str, int]
    words_tried: int
    words_found: int
    words: list[Word]
    auroc: Comparison
    false_alarms: float
    concepts: list[Alarm]
    kept: dict[int, dict[str, Any]]

    @property
    def lens_adds(self) -> bool:
        """Beating a baseline that happened to fall below chance is not enough."""
        return self.auroc.lens_less_text.low > 0 and self.auroc.lens.low > 0.5

    def verdict(self) -> str:
        if self.lens_adds:
            return "The lens adds to the text's own words."
        return "The lens adds nothing to the text's own words, as far as these records can show."

    def cautions(self) -> list[str]:
        found = []
        if self.auroc.length.low > 0.5:
            found.append(
                f"A record's length alone tells the labels apart, with an AUROC of {self.auroc.length}. "
                "A longer record shows more words and reaches higher scores, so that may be all that was found."
            )
        promised = max((each.threshold.false_alarms for each in self.concepts), default=0)
        if promised > self.false_alarms + 1e-9:
            found.append(
                f"Too few {'groups' if self.group else 'records'} of {self.negative!r} were held out to promise "
                f"{percent(self.false_alarms)} of false alarms. The thresholds promise {percent(promised)}."
            )
        return found

    def aurocs(self) -> dict[str, Estimate]:
        """By the names that a reader sees."""
        found = self.auroc
        named = {
            "The lens's words": found.lens,
            f"A probe at {found.probe_site}": found.probe,
            "The logit lens's words": found.logit,
            "The text's own words": found.text,
            "The text's length": found.length,
            "A probe on shuffled labels": found.shuffled,
        }
        return {name: estimate for name, estimate in named.items() if estimate is not None}


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"
