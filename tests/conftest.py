import os
import shutil

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}

import functools

import pytest
from hypothesis import settings

import lensport
from tests.support import commands, tiny
from tests.support.oracle import Oracle

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# How each family's checkpoint is saved, beyond the plain way.
SAVING = {
    "gpt2": {"template": None},
    "mistral": {"shard": "40KB"},
    "gemma2": {"dtype": "bfloat16"},
    "qwen3": {"pairs": 2800},
    "phi": {"pairs": 2800},
}


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    return functools.cache(
        lambda name: tiny.save_model(tmp_path_factory.mktemp("m") / name, name, **SAVING.get(name, {}))
    )


@pytest.fixture(scope="session")
def bundle_of(model_of, tmp_path_factory):
    """A family's bundle, exported once with the given options."""

    @functools.cache
    def export(family, *options):
        out = tmp_path_factory.mktemp("b") / family
        commands.lensport("export", model_of(family), "--out", out, *commands.QUICK_FIT, *options)
        return out

    return export


@pytest.fixture(scope="session")
def model(model_of):
    """The model that most tests use. Its vocabulary is large enough for the screen."""
    return model_of("qwen3")


@pytest.fixture(scope="session")
def bundle(bundle_of):
    return bundle_of("qwen3")


@pytest.fixture
def scratch_bundle(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "bundle")


@pytest.fixture(scope="session")
def oracle(model, bundle):
    return Oracle(model, bundle)


@pytest.fixture(scope="session")
def lens(bundle):
    with lensport.open(bundle) as opened:
        yield opened


@pytest.fixture(scope="session")
def server(bundle):
    with commands.serving(bundle) as running:
        yield running
