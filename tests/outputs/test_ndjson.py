"""Lines made from whole arrays, against entries written out one at a time."""

import json

import msgspec
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lensport.backend.readouts.readout import Reading
from lensport.engine.request import EngineRequest, RequestOutput
from lensport.outputs.ndjson import LineEncoder
from lensport.outputs.typed import MessageBuilder
from lensport.service.requests import Cell, PreparedRequest
from lensport.text.vocabulary import Vocabulary
from tests.support.tiny import byte_level_tokenizer

VOCABULARY = Vocabulary(byte_level_tokenizer(20).to_str(), 278)
CELLS = [Cell("b", "logit", 1), Cell("a", "jacobian", 0), Cell("b", "jacobian", 1)]


@given(st.integers(0, 999), st.sampled_from([1, 3, 200]), st.sampled_from([(), (9, 4)]), st.booleans())
def test_lines_and_messages_hold_the_arrays_exact_values(seed, k, pins, logprobs):
    random, read = np.random.default_rng(seed), np.array([3, 4, 7, 8, 9, 10, 11, 12, 14])
    rows = 2 * len(read)
    values = (random.standard_normal((rows, k + len(pins))) * 10.0 ** random.integers(-30, 30, (rows, 1))).astype("f")
    logits = np.where(np.arange(k) < random.integers(0, 2 * k, (rows, 1)), values[:, :k], -np.inf)
    ids, ranks = random.integers(278, size=(rows, k)), random.integers(1, 278, (rows, len(pins)))
    normalizers = values.max(1) + np.float32(1) if logprobs else None
    chunk = RequestOutput(3, list(range(60, 72)), read, Reading(ids, logits, values[:, k:], ranks, normalizers))
    request = EngineRequest(token_ids=[0] * 10, columns=(0, 1), top_k=k, pinned_ids=pins)
    prepared = PreparedRequest(
        request=request, sites=[], modes=[], cells=CELLS, messages=None, interventions=[], ignored=[]
    )

    lines = [json.loads(line) for line in b"".join(LineEncoder(VOCABULARY).stream(prepared, [chunk])).splitlines()]
    assert lines == msgspec.to_builtins(list(MessageBuilder(VOCABULARY).stream(prepared, [chunk])))
    assert [(x["position"], x["id"], x["generated"]) for x in lines] == [(p, p + 57, p >= 10) for p in range(3, 15)]
    assert [line["position"] for line in lines if line["results"]] == read.tolist()
    for index, line in enumerate(line for line in lines if line["results"]):
        for cell, result in zip(CELLS, line["results"], strict=True):
            row, entries = 2 * index + cell.column, result["top"] + result.get("pinned", [])
            top = [each for each in zip(ids[row], logits[row], range(1, k + 1), strict=True) if each[1] > -np.inf]
            expected = top + list(zip(pins, values[row, k:], ranks[row], strict=True))
            assert (result["site"], result["mode"]) == (cell.site, cell.mode)
            assert [(entry["id"], np.float32(entry["logit"]), entry["rank"]) for entry in entries] == expected
            assert [entry["text"] for entry in result["top"]] == [VOCABULARY.text_of(int(each[0])) for each in top]
            wanted = [float(each[1]) - float(normalizers[row]) for each in expected] if logprobs else []
            np.testing.assert_allclose([entry["logprob"] for entry in entries if "logprob" in entry], wanted, rtol=1e-6)
