"""The GPU's readout, run on the CPU with a GPU's roundings, against the model's head in float64."""

import numpy as np
import pytest
import torch

from lensport.backend.backend import BackendOptions
from lensport.backend.readouts.readout import Query
from lensport.backend.sampling import SamplingParams
from lensport.bundle.folder import open_bundle
from lensport_exporter.validation.emulation import EmulatedCuda
from tests.support import tiny
from tests.support.oracle import Oracle

ROWS = np.arange(200)


@pytest.fixture(
    params=[("qwen3", "bfloat16"), ("qwen3", "float16"), ("gemma2", "bfloat16"), ("phi", "bfloat16")], ids=" ".join
)
def head(request, model_of, bundle_of):
    """A readout, random rows on its device, and their logits from the head's weights as they are stored."""
    family, dtype = request.param
    bundle, oracle = open_bundle(bundle_of(family, "--dtype", dtype)), Oracle(model_of(family), dtype=torch.float64)
    weight = oracle.model.get_output_embeddings().weight
    weight.copy_(weight.to(getattr(torch, dtype)))
    provider = EmulatedCuda(bundle, BackendOptions())
    rows = np.random.default_rng(1).standard_normal((200, tiny.WIDTH), np.float32)
    logits = oracle.decode(torch.from_numpy(rows).double()).numpy()
    return provider.half_path(64, 8).readout, provider.memory.upload(rows), logits


def test_top_tokens_pins_and_normalizers_are_those_of_float32(head):
    readout, vectors, logits = head
    pins = (5, 200, 17)
    plain, pinned = readout.read(vectors, [Query(ROWS, 10), Query(ROWS, 3, pinned_ids=pins, normalize=True)])
    for reading in (plain, pinned):
        best = -np.sort(-logits)[:, : reading.ids.shape[1]]
        np.testing.assert_allclose(reading.logits, best, atol=1e-5)
        np.testing.assert_allclose(np.take_along_axis(logits, reading.ids, 1), best, atol=1e-5)
    assert readout.counts.screened == 200 and readout.counts.redone < 20
    np.testing.assert_allclose(pinned.pinned_logits, logits[:, pins], atol=1e-5)
    np.testing.assert_allclose(pinned.log_normalizers, np.logaddexp.reduce(logits, 1), atol=2e-5)
    ranks = (logits[:, None] >= logits[:, pins, None]).sum(2)
    assert np.abs(pinned.pinned_ranks - ranks).max() <= 1 and (pinned.pinned_ranks == ranks).mean() > 0.97
    (scanned,) = readout.read(vectors, [Query(ROWS, 0, pinned_ids=pins, normalize=True, pin_groups=(0, 0, 0))])
    assert scanned.ids.shape == (200, 0) and scanned.pinned_ranks.min(1).tolist() == pinned.pinned_ranks.min(1).tolist()


def test_rows_with_too_thin_a_margin_are_read_again_precisely(head, monkeypatch):
    readout, vectors, logits = head
    monkeypatch.setattr(readout, "_sizes", lambda joint: (8, 9))
    (reading,) = readout.read(vectors, [Query(ROWS, 8)])
    assert readout.counts.redone > 0
    np.testing.assert_allclose(reading.logits, -np.sort(-logits)[:, :8], atol=1e-5)


def test_samples_follow_the_softmax_and_repeat_in_any_batch(head):
    readout, vectors, logits = head
    queries = [Query(ROWS[:1], 1, sampling=SamplingParams(0.4, seed % 40, seed // 40)) for seed in range(2000)]
    ids = np.array([reading.ids[0, 0] for reading in readout.read(vectors, queries)])
    expected = np.exp(logits[0] / 0.4 - np.logaddexp.reduce(logits[0] / 0.4))
    # In five classes of about equal probability, from the likeliest tokens to the least.
    order = np.argsort(-expected)
    classes = np.empty(len(order), int)
    classes[order] = 5 * (expected[order].cumsum() - expected[order]) * 0.999
    found = np.bincount(classes[ids], minlength=5) / len(ids)
    np.testing.assert_allclose(found, np.bincount(classes, expected, 5), atol=0.035)
    beside_pins = readout.read(vectors, [Query(ROWS, 8, normalize=True), *queries[:30]])[1:]
    assert [reading.ids[0, 0] for reading in beside_pins] == ids[:30].tolist()
