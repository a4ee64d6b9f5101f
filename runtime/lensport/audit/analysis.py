"""The audit's statistics, from what the first pass saved. Nothing here runs the model."""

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
from lensport.audit.results import Comparison, Word
from lensport.audit.samples import Doubles, Sample
from lensport.audit.words import compare_words, word_rates
from lensport_schemas.requests import Concept

# A concept's score is its best term's, so each further term also raises the threshold.
_TERMS = 3


@dataclass(frozen=True, slots=True)
class Trained:
    """`scores` has each classifier's score of each held-out record."""

    probes: Probes
    scores: dict[str, Doubles]


def ranked_words(features: Features, random: np.random.Generator) -> list[Word]:
    """Every word that the lens shows, strongest first, tested over all the records."""
    reading, sample = features.reading, features.sample
    tests = {
        source: compare_words(partial(features.presence, source), sample, features.word_count, random)
        for source in reading.sources
    }
    lens, logit = tests[reading.modes[0]], tests[reading.modes[1]] if len(reading.modes) > 1 else None
    differences, spellings = features.differences_by_site(sample), features.spellings()
    best_sites = (differences * np.where(lens.z < 0, -1, 1)[:, None].astype(np.float32)).argmax(1)
    z = lens.z.round(9).tolist()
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
    names = {"positive_rate": f"rate_{labels.positive}", "negative_rate": f"rate_{labels.negative}"}
    columns = {names.get(name, name): [getattr(word, name) for word in words] for name in Word.__struct_fields__}
    return {name: values for name, values in columns.items() if None not in values}


def train(features: Features, training: Sample, held_out: Sample, random: np.random.Generator) -> Trained:
    reading = features.reading
    probes = train_probes(features.residuals, len(reading.sites), training, held_out, random)
    names = {source: source for source in reading.sources} | {reading.modes[0]: "lens"}
    scores = {name: word_scores(partial(features.presence, each), training, held_out) for each, name in names.items()}
    lengths = features.tokens(training)
    sign = 1.0 if np.median(lengths[training.positive]) >= np.median(lengths[~training.positive]) else -1.0
    return Trained(probes, scores | {"probe": probes.scores[probes.best], "length": sign * features.tokens(held_out)})


def compare(trained: Trained, sites: list[str], held_out: Sample) -> Comparison:
    scores, probes = trained.scores, trained.probes
    return Comparison(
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
    """The words that most mark the positive training records, and the best probe. Neither saw a held-out record."""
    reading, spellings = features.reading, features.spellings()
    name = re.sub(r"\W+", "-", label).strip("-")[:40] or "positive"
    z = word_rates(partial(features.presence, reading.modes[0]), training, features.word_count)[2].round(9)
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
