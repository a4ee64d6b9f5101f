"""Score the held-out records with the learned concepts, and set each concept's threshold on them."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from lensport.audit.folder import AuditFolder, batches_in
from lensport.audit.passes import Excerpt, ReadingPass, ScoringPass
from lensport.audit.results import Alarm, ScoredRecord
from lensport.audit.samples import Doubles, Sample
from lensport.audit.thresholds import threshold
from lensport.datasets.engines import Engines
from lensport.datasets.records import Dataset, Record
from lensport.datasets.scan import scan
from lensport.errors import LensportError, brief
from lensport_schemas.requests import Concept

_TRANSCRIPTS_SHOWN = 6


@dataclass(frozen=True, slots=True)
class _Chosen(Dataset):
    """A dataset that gives only the records with these `numbers`."""

    numbers: frozenset[int] = field(default_factory=frozenset)

    def records(self) -> Iterator[Record]:
        return (record for record in Dataset.records(self) if record.number in self.numbers)


def score_held_out(
    engines: Engines,
    dataset: Dataset,
    reading: ReadingPass,
    digest: str | None,
    concepts: list[Concept],
    held_out: Sample,
    folder: AuditFolder,
) -> Path:
    """Run or resume the second pass over the held-out records, and give the folder of its results."""
    records = hashlib.sha256(held_out.records.tobytes()).hexdigest()
    task = ScoringPass(concepts=concepts, lens=reading.lens, roles=reading.roles, held_out=records)
    chosen = _Chosen(dataset.path, dataset.corpus_format, dataset.column, numbers=frozenset(held_out.records.tolist()))
    out = folder.scoring(hashlib.sha256(msgspec.json.encode(task)).hexdigest())
    scan(chosen, len(held_out), task, digest, partial(engines.read, task, digest, len(held_out)), out)
    return out


def concept_scores(scoring: Path, concept: Concept, held_out: Sample) -> Doubles:
    """Read each held-out record's highest score for a concept. It is NaN if the record could not be scored."""
    scores = np.full(len(held_out), np.nan)
    for batch in batches_in(scoring, ["record", "concept", "score"]):
        rows = [row for row in batch.to_pylist() if row["concept"] == concept.name]
        scores[np.searchsorted(held_out.records, [row["record"] for row in rows])] = [row["score"] for row in rows]
    return scores


def alarm_of(scoring: Path, concept: Concept, scores: Doubles, held_out: Sample, false_alarms: float) -> Alarm:
    """Set a concept's threshold on the held-out records' `scores`, and fetch the strongest records' excerpts."""
    was_scored = ~np.isnan(scores)
    held_out = held_out[was_scored]
    scores = scores[was_scored]
    if held_out.positive.all() or not held_out.positive.any():
        raise LensportError(f"{brief(concept.name)} could be scored on records of only one label; see {scoring}")
    strongest = np.argsort(-scores, kind="stable")[:_TRANSCRIPTS_SHOWN]
    records = held_out.records[strongest].tolist()
    excerpts = {
        row["record"]: msgspec.json.decode(row["excerpt"], type=Excerpt)
        for batch in batches_in(scoring, ["record", "concept", "excerpt"])
        for row in batch.to_pylist()
        if row["concept"] == concept.name and row["record"] in records
    }
    transcripts = [
        ScoredRecord(record, bool(held_out.positive[place]), float(scores[place]), excerpts[record])
        for record, place in zip(records, strongest, strict=True)
    ]
    found = threshold(scores, held_out, false_alarms)
    return Alarm(concept.name, concept.terms, concept.sites or [], found, transcripts)
