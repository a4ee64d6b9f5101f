"""The worked study's audit on real weights: it finds the country, and next to nothing once the labels are shuffled."""

import json
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np
import pytest
from pyarrow import parquet

from lensport.audit.features import opened_features
from lensport.audit.folder import AuditFolder
from lensport.audit.results import Results
from lensport.audit.samples import Sample
from lensport.audit.words import compare_words
from tests.support.commands import lensport
from tests.support.environments import ROOT

DATA = ROOT / "docs/study/countries.jsonl"


def shuffles_that_find_a_word(out, count=100):
    reading = msgspec.json.decode((out / "audit.json").read_bytes(), type=Results).reading
    sample, found = Sample(np.arange(60), np.arange(60) % 2 == 0, np.arange(60)), 0
    with opened_features(AuditFolder(out), reading, sample) as features:
        for random in map(np.random.default_rng, range(count)):
            shuffled = replace(sample, positive=random.permutation(sample.positive))
            test = compare_words(partial(features.presence, "jacobian"), shuffled, features.word_count, random)
            found += test.p_corrected.min() <= 0.05
    return found


@pytest.mark.slow
def test_it_finds_the_country_that_no_record_names_and_little_in_shuffled_labels(real_bundle_of, tmp_path):
    texts = " ".join(json.loads(line)["text"] for line in DATA.read_text().splitlines()).lower()
    assert "france" not in texts and "french" not in texts
    bundle = real_bundle_of("HuggingFaceTB/SmolLM2-135M-Instruct")
    lensport("audit", bundle, DATA, "--label", "country", "--sites", "11-26", "--out", tmp_path)
    best = {row["word"].lower(): row for row in parquet.read_table(tmp_path / "words").to_pylist()[:3]}
    assert best["france"]["p_corrected"] < 0.01 and best["france"]["p_corrected_text"] == 1
    # A true rate of 5% passes 9 in 100 about one time in 35.
    assert shuffles_that_find_a_word(tmp_path) <= 9
