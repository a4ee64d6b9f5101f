"""Compute the audit's statistics from what the first pass saved. Nothing here runs the model."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from lensport.audit.auroc import auroc, difference
from lensport.audit.classifiers import Probes, train_probes, word_scores
from lensport.audit.features import Features
from lensport.audit.labels import Labels
from lensport.audit.passes import TEXT
from lensport.audit.results import Aurocs, Word
from lensport.audit.samples import Doubles, Sample
from lensport.audit.words import compare_words, word_rates
from lensport_schemas.requests import Concept

# A concept's score is its best term's, so each further term also raises the threshold. Hence there are only a few.
_TERMS = 3
_LONGEST_NAME = 40
# A z is rounded before words are sorted by it, so that rounding errors do not decide a tie.
_Z_DECIMALS = 9


@dataclass(frozen=True, slots=True)
class Trained:
    """The trained probes, and by each classifier's name its scores of the held-out records."""

    probes: Probes
    scores: dict[str, Doubles]


def ranked_words(features: Features, random: np.random.Generator) -> list[Word]:
    """Test every word that the lens shows, over all the records, and list the strongest first.

    The same words are tested in the logit lens and in the text itself, to show which of them only the lens finds.
    """
    reading, sample = features.reading, features.sample
    tests = {
        source: compare_words(partial(features.presence, source), sample, features.word_count, random)
        for source in reading.sources
    }
    lens = tests[reading.modes[0]]
    logit = tests[reading.modes[1]] if len(reading.modes) > 1 else None
    spellings = features.spellings()
    # A word's best site is where its rates differ most, in the direction in which they differ overall.
    signs = np.where(lens.z < 0, -1, 1).astype(np.float32)
    best_sites = (features.differences_by_site(sample) * signs[:, None]).argmax(1)
    z = lens.z.round(_Z_DECIMALS).tolist()
    shown = np.flatnonzero(lens.positive_rates + lens.negative_rates).tolist()
    return [
        Word(
            word=spellings[word],
            positive_rate=float(lens.positive_rates[word]),
            negative_rate=float(lens.negative_rates[word]),
            site=reading.sites[best_sites[word]],
            p_corrected=float(lens.p_corrected[word]),
            p_corrected_logit=None if logit is None else float(logit.p_corrected[word]),
            p_corrected_text=float(tests[TEXT].p_corrected[word]),
        )
        for word in sorted(shown, key=lambda word: (-abs(z[word]), z[word] < 0, spellings[word]))
    ]


def words_table(words: list[Word], labels: Labels) -> dict[str, list[Any]]:
    """Lay the words out as a table's columns, with each rate named for its label. An empty column is left out."""
    names = {"positive_rate": f"rate_{labels.positive}", "negative_rate": f"rate_{labels.negative}"}
    columns = {names.get(name, name): [getattr(word, name) for word in words] for name in Word.__struct_fields__}
    return {name: values for name, values in columns.items() if None not in values}


def train(features: Features, training: Sample, held_out: Sample, random: np.random.Generator) -> Trained:
    """Train every classifier on the training records, and score the held-out ones with it."""
    reading = features.reading
    probes = train_probes(features.residuals, len(reading.sites), training, held_out, random)
    names = {source: source for source in reading.sources} | {reading.modes[0]: "lens"}
    scores = {name: word_scores(partial(features.presence, each), training, held_out) for each, name in names.items()}
    # The classifier by length learns only whether the positive records are the longer ones.
    lengths = features.tokens(training)
    sign = 1.0 if np.median(lengths[training.positive]) >= np.median(lengths[~training.positive]) else -1.0
    return Trained(probes, scores | {"probe": probes.scores[probes.best], "length": sign * features.tokens(held_out)})


def compare(trained: Trained, sites: list[str], held_out: Sample) -> Aurocs:
    """Measure each classifier's AUROC on the held-out records, and the differences between the main ones."""
    scores, probes = trained.scores, trained.probes
    return Aurocs(
        lens=auroc(scores["lens"], held_out),
        probe=auroc(scores["probe"], held_out),
        logit=auroc(scores["logit"], held_out) if "logit" in scores else None,
        text=auroc(scores[TEXT], held_out),
        length=auroc(scores["length"], held_out),
        shuffled=probes.shuffled,
        lens_less_text=difference(scores["lens"], scores[TEXT], held_out),
        probe_less_text=difference(scores["probe"], scores[TEXT], held_out),
        lens_less_logit=difference(scores["lens"], scores["logit"], held_out) if "logit" in scores else None,
        probe_site=sites[probes.best],
        by_site={site: auroc(own, held_out) for site, own in zip(sites, probes.scores, strict=True)},
    )


def learned_concepts(features: Features, probes: Probes, training: Sample, label: str) -> list[Concept]:
    """Make the two concepts of the concept file: the words that most mark the positive label, and the best probe.

    Both come from the training records alone, so that the held-out ones can set their thresholds.
    """
    reading = features.reading
    spellings = features.spellings()
    name = re.sub(r"\W+", "-", label).strip("-")[:_LONGEST_NAME] or "positive"
    *_, z = word_rates(partial(features.presence, reading.modes[0]), training, features.word_count)
    z = z.round(_Z_DECIMALS)
    best = sorted(np.flatnonzero(z > 0).tolist(), key=lambda word: (-z[word], spellings[word]))[:_TERMS]
    concepts = []
    if best:
        sites = sorted({reading.sites[site] for site in features.differences_by_site(training)[best].argmax(1)})
        concepts.append(Concept(f"{name}-words", terms=[spellings[word] for word in best], sites=sites))
    site, direction = reading.sites[probes.best], probes.directions[probes.best]
    if length := float(np.linalg.norm(direction)):
        vector = (direction / length).astype(np.float32).tolist()
        concepts.append(Concept(f"{name}-probe", vectors={site: vector}, sites=[site]))
    return concepts
