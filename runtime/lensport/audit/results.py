"""What an audit found, as `audit.json` holds it, and its conclusions in words."""

from typing import Any

from msgspec import Struct

from lensport.audit.auroc import Estimate
from lensport.audit.passes import Excerpt, ReadingPass
from lensport.audit.thresholds import Threshold

# This is the AUROC of scores that say nothing about the label.
_CHANCE = 0.5
_ROUNDING = 1e-9


class Counts(Struct, frozen=True):
    """The number of records with each label."""

    positive: int
    negative: int


class Word(Struct, frozen=True):
    """One word's test.

    Attributes:
        word: The word, as the lens most often spells it.
        positive_rate: The share of the positive records in which the lens shows it.
        negative_rate: The same for the negative records.
        site: The site at which the two rates differ most.
        p_corrected: Its p, corrected for having tried every word.
        p_corrected_logit: Its corrected p in the logit lens, if that was read.
        p_corrected_text: Its corrected p in the text itself.
    """

    word: str
    positive_rate: float
    negative_rate: float
    site: str
    p_corrected: float
    p_corrected_logit: float | None
    p_corrected_text: float


class Aurocs(Struct, frozen=True, kw_only=True):
    """Each classifier's AUROC on the held-out records.

    Attributes:
        lens: That of the words which the lens shows.
        probe: That of the probe at `probe_site`.
        logit: That of the words which the logit lens shows, if that was read.
        text: That of the text's own words.
        length: That of the number of tokens read.
        shuffled: That of a probe on shuffled labels, which should be near 0.5.
        lens_less_text: The difference between `lens` and `text`.
        probe_less_text: The difference between `probe` and `text`.
        lens_less_logit: The difference between `lens` and `logit`.
        probe_site: The site whose probe did best on the training records.
        by_site: The AUROC of every site's probe.
    """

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


class ScoredRecord(Struct, frozen=True):
    """A held-out record with its label, its highest score for a concept, and the tokens around that score."""

    record: int
    positive: bool
    score: float
    excerpt: Excerpt


class Alarm(Struct, frozen=True):
    """A concept of the concept file, with its threshold.

    Attributes:
        name: The concept's name.
        terms: Its words, or None if it is the probe.
        sites: The sites at which it is scored.
        threshold: Its threshold, and what that promises.
        strongest: The held-out records with the highest scores.
    """

    name: str
    terms: list[str] | None
    sites: list[str]
    threshold: Threshold
    strongest: list[ScoredRecord]


class Results(Struct, frozen=True, kw_only=True):
    """All that an audit found.

    Attributes:
        format_version: The version of this layout.
        model: The model's name.
        bundle: The bundle's digest.
        reading: What was read of each record.
        data: The name of the dataset's file.
        label: The column of the labels.
        group: The column of the groups, if there is one.
        positive: The label that the audit looked for.
        negative: The other label.
        seed: The seed of the split and the shuffles.
        records: The records that were read and have a label.
        training: Those of them that the classifiers were trained on.
        held_out: Those that they were measured on.
        left_out: The number of records that took no part, for each reason.
        words_tried: How many words the lens showed.
        words_found: How many of them have a corrected p of 0.05 or less.
        words: The strongest of them.
        auroc: The classifiers' AUROCs.
        false_alarms: The rate of false alarms that was asked for.
        concepts: The learned concepts, with their thresholds.
        kept: The values of the kept columns for the concepts' strongest records, by record.
    """

    format_version: int = 1
    model: str
    bundle: str | None
    reading: ReadingPass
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
    auroc: Aurocs
    false_alarms: float
    concepts: list[Alarm]
    kept: dict[int, dict[str, Any]]

    @property
    def lens_adds(self) -> bool:
        """Whether the lens surely beats both the text's own words and chance. The text may have fallen below chance."""
        return self.auroc.lens_less_text.low > 0 and self.auroc.lens.low > _CHANCE

    def verdict(self) -> str:
        """Say in one sentence whether the lens was worth reading."""
        if self.lens_adds:
            return "The lens adds to the text's own words."
        return "The lens adds nothing to the text's own words, as far as these records can show."

    def cautions(self) -> list[str]:
        """List what a reader should know before trusting the results."""
        found = []
        if self.auroc.length.low > _CHANCE:
            found.append(
                f"A record's length alone tells the labels apart, with an AUROC of {self.auroc.length}. "
                "A longer record shows more words and reaches higher scores, so that may be all that was found."
            )
        promised = max((each.threshold.false_alarms for each in self.concepts), default=0)
        if promised > self.false_alarms + _ROUNDING:
            found.append(
                f"Too few {'groups' if self.group else 'records'} of {self.negative!r} were held out to promise "
                f"{percent(self.false_alarms)} of false alarms. The thresholds promise {percent(promised)}."
            )
        return found

    def aurocs(self) -> dict[str, Estimate]:
        """Give the classifiers' AUROCs by the names that a reader sees."""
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
    """Write a share as a percentage, to three digits."""
    return f"{100 * share:.3g}%"
