"""Models of real shapes on a card of 24 GB."""

import re

import pytest

from tests.cuda.shapes import SHAPES, write_bundle
from tests.cuda.simulation import MARKS

pytestmark = MARKS


@pytest.fixture(scope="module")
def shaped(once):
    return lambda name, *options: once(lambda path: write_bundle(path, name, *options), "shapes", name)


@pytest.mark.parametrize(("name", "options"), [("Qwen3-8B", []), ("gpt-oss-20b", ["--quantize", "int4"])])
def test_it_starts_with_four_slots_and_never_runs_out(name, options, card, shaped):
    found = card.drive(shaped(name, *options), "--then", "heavy", gigabytes=24)
    assert found["slots"] >= 4 and found["context"] >= 2048
    serving = found["serving"]
    assert not serving["faults"] and not {"out_of_memory", "capture", "cudaEventRecord"} & set(serving["counts"])
    assert set(found["steps"]["edited"]["counts"]) == {"replay", "to_device", "to_host", "wait"}
    assert [width % 128 for width in serving["product_widths"] if width >= SHAPES[name].tokens] == [0]
    # RadixTopK is the slow kernel, which gives each row one block of threads.
    top_k_kernels = " ".join(found["start_up"]["captured_top_k"])
    assert "smallk_topk" in top_k_kernels and "RadixTopK" not in top_k_kernels


def test_a_model_that_cannot_fit_is_refused_before_it_is_loaded(card, shaped):
    found = card.drive(shaped("Qwen3-8B"), gigabytes=16)
    needed = re.search(r"needs at least (\S+) GB on the GPU, which has 16.0 GB free", found["refusal"])
    assert 19 < float(needed[1]) < 23 and "--quantize int8" in found["refusal"]
    assert found["held"] < 10**8
