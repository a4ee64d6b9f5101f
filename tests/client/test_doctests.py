"""The examples in the public names' docstrings give the results that they show."""

import asyncio
import doctest

import numpy as np
import pytest

import lensport

EXAMPLES = [
    found
    for name in lensport.__all__
    for found in doctest.DocTestFinder().find(getattr(lensport, name), name)
    if found.examples
]


@pytest.fixture(scope="module")
def demo(real_bundle_of):
    with lensport.open(real_bundle_of("HuggingFaceTB/SmolLM2-135M-Instruct")) as opened:
        yield opened


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_an_example_gives_what_it_shows(example, demo, bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my-bundle").symlink_to(bundle)
    example.globs = {"asyncio": asyncio, "np": np, "lensport": lensport, "lens": demo}
    assert doctest.DocTestRunner().run(example) == (0, len(example.examples))


def test_the_examples_of_methods_are_found():
    assert {"open", "Lens.analyze", "Grid.to_xarray"} <= {example.name for example in EXAMPLES}
