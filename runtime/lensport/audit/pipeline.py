"""An audit's stages in order: read every record, test the words, train, score the held-out records, and report."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec
import numpy as np

from lensport.audit import calibration, statistics
from lensport.audit.features import opened_features
from lensport.audit.folder import CONCEPTS, REPORT, RESULTS, SCORES, WORDS, AuditFolder, batches_in
from lensport.audit.labels import Labels
from lensport.audit.passes import ReadingPass
from lensport.audit.report import report
from lensport.audit.results import Alarm, Counts, Results
from lensport.audit.samples import Doubles, Sample, halves
from lensport.audit.words import SIGNIFICANT
from lensport.concepts.file import ConceptEntry, write_concepts
from lensport.datasets.engines import Engines
from lensport.datasets.kept import KeptColumn
from lensport.datasets.records import Dataset
from lensport.datasets.scan import scan
from lensport.datasets.scan_folder import reasons_in
from lensport.errors import InvalidRequest
from lensport.outputs.arrow import arrow
from lensport_schemas.messages import Meta
from lensport_schemas.requests import Concept

_WORDS_REPORTED = 25
_REASONS_REPORTED = 5
# A kept column may not take one of these names.
SCORE_COLUMNS = ("record", "label", "score_lens", "score_logit", "score_text", "score_probe", "score_length")


@dataclass(frozen=True, slots=True, kw_only=True)
class Audit:
    """One audit, with all its settings.

    Attributes:
        dataset: The file, and the shard of it that this process reads.
        total: The number of records in that shard.
        labels: The labels and groups of all the shards.
        reading: The first pass's settings.
        meta: The `meta` message of a trial request with those settings, which names the model and the bundle.
        keep: The dataset's columns to copy into the results.
        false_alarms: The share of new negative records that may reach a threshold.
        seed: The seed of the split and the shuffles.
        folder: Where the results go.
    """

    dataset: Dataset
    total: int
    labels: Labels
    reading: ReadingPass
    meta: Meta
    keep: list[KeptColumn]
    false_alarms: float
    seed: int
    folder: AuditFolder

    def run(self, engines: Engines) -> Results | None:
        """Read this shard. If that completes the dataset, write the results and return them, and else return None."""
        digest = self.meta.bundle_digest
        readings = self.folder.readings
        read = partial(engines.read, self.reading, digest, self.total)
        scan(self.dataset, self.total, self.reading, digest, read, readings)
        with self.folder.locked():
            if sum(map(len, batches_in(readings, ["record"]))) < self.labels.total:
                return None
            results = self._analyze(engines)
            self.folder.write(RESULTS, msgspec.json.format(msgspec.json.encode(results)) + b"\n")
            self.folder.write(REPORT, report(results).encode())
        return results

    def _analyze(self, engines: Engines) -> Results:
        """Do everything that follows the first pass, and write the tables and the concept file."""
        labels, reading, folder = self.labels, self.reading, self.folder
        # Each stage has its own random numbers, so that one stage's settings don't change another's draws.
        splitting, shuffling, probing = np.random.default_rng(self.seed).spawn(3)
        with opened_features(folder, reading, labels.sample) as features:
            sample = self._require_enough(features.sample)
            if features.all_alike(sample):
                raise InvalidRequest(
                    "every record reads the same, as a shared system message does; choose other --roles"
                )
            training, held_out = halves(sample, splitting)
            words = statistics.ranked_words(features, shuffling)
            trained = statistics.train(features, training, held_out, probing)
            concepts = statistics.learned_concepts(features, trained.probes, training, labels.positive)
        alarms, scores = self._calibrate(engines, concepts, held_out)
        kept = self._kept(held_out)
        folder.write_table(WORDS, statistics.words_table(words, labels))
        folder.write_table(SCORES, self._scores_table(held_out, trained.scores | scores, kept))
        entries = [
            ConceptEntry(concept, roles=reading.roles, threshold=alarm.threshold.score)
            for concept, alarm in zip(concepts, alarms, strict=True)
        ]
        write_concepts(folder.path / CONCEPTS, entries)
        return Results(
            model=self.meta.model_repo,
            bundle=self.meta.bundle_digest,
            reading=reading,
            data=self.dataset.path.name.encode(errors="backslashreplace").decode(),
            label=labels.column,
            group=labels.group,
            positive=labels.positive,
            negative=labels.negative,
            seed=self.seed,
            records=_counts(sample),
            training=_counts(training),
            held_out=_counts(held_out),
            left_out=self._left_out(),
            words_tried=len(words),
            words_found=sum(word.p_corrected <= SIGNIFICANT for word in words),
            words=words[:_WORDS_REPORTED],
            auroc=statistics.compare(trained, reading.sites, held_out),
            false_alarms=self.false_alarms,
            concepts=alarms,
            kept={each.record: kept[each.record] for alarm in alarms for each in alarm.strongest if kept},
        )

    def _require_enough(self, sample: Sample) -> Sample:
        """Check the numbers of records again, since the model may have refused some of them."""
        try:
            self.labels.require_enough(sample)
        except InvalidRequest as error:
            reasons = "; ".join(f"{count} because {reason}" for reason, count in self._left_out().items())
            raise InvalidRequest(f"{error}. Some were left out: {reasons}") from None
        return sample

    def _calibrate(
        self, engines: Engines, concepts: list[Concept], held_out: Sample
    ) -> tuple[list[Alarm], dict[str, Doubles]]:
        """Run the second pass. Give each concept's threshold, and by its name its scores of the held-out records."""
        digest = self.meta.bundle_digest
        scoring = calibration.score_held_out(
            engines, self.dataset, self.reading, digest, concepts, held_out, self.folder
        )
        scores = {concept.name: calibration.concept_scores(scoring, concept, held_out) for concept in concepts}
        alarms = [
            calibration.alarm_of(scoring, each, scores[each.name], held_out, self.false_alarms) for each in concepts
        ]
        return alarms, scores

    def _kept(self, held_out: Sample) -> dict[int, dict[str, Any]]:
        """Read the held-out records' values in the columns to keep, by record and then by column."""
        wanted = set(held_out.records.tolist())
        whole = replace(self.dataset, shard=0, shards=1)
        return {
            record.number: {column.name: column.value_in(record) for column in self.keep}
            for record in (whole.records() if self.keep else [])
            if record.number in wanted
        }

    def _scores_table(
        self, held_out: Sample, scores: dict[str, Doubles], kept: dict[int, dict[str, Any]]
    ) -> dict[str, Any]:
        names = np.where(held_out.positive, self.labels.positive, self.labels.negative).tolist()
        columns = {"record": held_out.records, "label": names} | {f"score_{name}": own for name, own in scores.items()}
        for column in self.keep:
            columns[column.name] = arrow().array([own[column.name] for own in kept.values()], column.kind)
        return columns

    def _left_out(self) -> dict[str, int]:
        """Count the records that took no part, for each of the commonest reasons."""
        reasons = reasons_in(batches_in(self.folder.readings, ["skipped"]))
        unlabelled = {"it has no label": self.labels.unlabelled} if self.labels.unlabelled else {}
        return unlabelled | dict(reasons.most_common(_REASONS_REPORTED))


def _counts(sample: Sample) -> Counts:
    return Counts(int(sample.positive.sum()), int((~sample.positive).sum()))
