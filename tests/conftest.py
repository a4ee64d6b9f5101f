import os
import shutil

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
if "PYTEST_XDIST_WORKER" in os.environ:
    # A thread that waits for work spins, and takes the core that another worker needs.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("LENSPORT_THREADS", "1")

import functools
import gc

import filelock
import pytest
from hypothesis import settings

import lensport
from lensport.backend.providers import cpu
from tests.support import commands, tiny, traces
from tests.support.environments import ROOT
from tests.support.oracle import Oracle

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# WebGPU's plug-in reads these once, when it is first loaded. `make .lavapipe` installs the driver.
for driver in ROOT.glob(".lavapipe/share/vulkan/icd.d/lvp_icd.*.json"):
    os.environ |= {"VK_ICD_FILENAMES": str(driver), "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1"}

# How each family's checkpoint is saved, beyond the plain way.
SAVING = {
    "gpt2": {"template": None},
    "mistral": {"shard": "40KB"},
    "gemma2": {"dtype": "bfloat16"},
    "qwen3": {"pairs": 2800},
    "phi": {"pairs": 2800},
}


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """`once(make, *names)` gives a path that `make(path)` has filled. Parallel workers share it."""
    base = tmp_path_factory.getbasetemp()
    root = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def made(make, *names):
        path = root.joinpath(*names)
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{path}.once"):
            if not path.exists():
                make(path)
        return path

    return made


@pytest.fixture(scope="session", autouse=True)
def cache_folder(once):
    """The tests leave the user's own cache alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LENSPORT_CACHE", str(once(lambda path: path.mkdir(), "cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def default_threads():
    """Only the command line reads `LENSPORT_THREADS`, so the engines that Python opens are given it here."""
    with pytest.MonkeyPatch.context() as patch:
        if threads := os.environ.get("LENSPORT_THREADS"):
            patch.setattr(cpu, "usable_cores", lambda: int(threads))
        yield


@pytest.fixture(scope="module", autouse=True)
def short_garbage_collections():
    """Later collections pass over what outlives a file's tests. Searching it takes a second or more each time."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def shared_traces():
    with traces.shared():
        yield


@pytest.fixture(scope="session")
def model_of(once):
    return lambda family: once(lambda path: tiny.save_model(path, family, **SAVING.get(family, {})), "models", family)


@pytest.fixture(scope="session")
def bundle_of(model_of, once):
    def export(family, *options):
        arguments = ["export", model_of(family), *commands.QUICK_FIT, *options, "--out"]
        return once(functools.partial(commands.lensport, *arguments), "bundles", "".join([family, *options]))

    return export


@pytest.fixture(scope="session")
def real_bundle_of(once):
    """A Hub model, with the shortest of fits. SmolLM2 gets the demo's, which the docs' examples are about."""

    def export(repo):
        demo = repo.endswith("SmolLM2-135M-Instruct")
        source = [ROOT / "artifacts/smollm2-demo.toml"] if demo else [repo, "--prompts", 1, "--max-seq-len", 20]
        return once(functools.partial(commands.lensport, "export", *source, "--out"), "bundles", repo)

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
