"""The Hugging Face Hub, always at a commit. Imported lazily: serving a folder never touches it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx2
import huggingface_hub
from huggingface_hub import constants, errors

from lensport.errors import LensportError, first_line


@contextmanager
def hub_errors(repo: str) -> Iterator[None]:
    """Turn the Hub client's failures into one line each."""
    try:
        yield
    except errors.HFValidationError as error:
        raise LensportError(f"{repo!r} is neither a folder nor a Hub id like owner/name") from error
    except errors.GatedRepoError as error:
        raise LensportError(f"{repo} is gated: accept its terms on the Hub, then set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise LensportError(f"{repo} has no such revision on the Hub") from error
    except errors.RepositoryNotFoundError as error:
        raise LensportError(f"no folder or Hub repository {repo}; a private one needs HF_TOKEN") from error
    except (OSError, httpx2.HTTPError, errors.EntryNotFoundError) as error:
        raise LensportError(f"could not get {repo} from the Hub: {first_line(error)}") from error


def resolve_commit(repo: str, revision: str | None) -> str:
    """The commit that a branch, tag or commit names now; offline, the one that the cache last saw."""
    if revision and re.fullmatch("[0-9a-f]{40}", revision):
        return revision
    with hub_errors(f"{repo}@{revision}" if revision else repo):
        try:
            commit = huggingface_hub.model_info(repo, revision=revision).sha
        except (errors.OfflineModeIsEnabled, httpx2.TransportError):
            cached = huggingface_hub.try_to_load_from_cache(repo, "config.json", revision=revision)
            if not isinstance(cached, str):
                raise
            commit = Path(cached).parent.name
    if commit is None:
        raise LensportError(f"the Hub names no commit for {repo}")
    return commit


def download_bundle(repo: str, revision: str) -> Path:
    """A bundle's folder, fetched once. It holds real files: ONNX Runtime refuses the Hub cache's links."""
    commit = resolve_commit(repo, revision)
    folder = Path(constants.HF_HOME) / "lensport" / repo.replace("/", "--") / commit
    complete = folder / ".complete"
    if not complete.exists():
        with hub_errors(repo):
            huggingface_hub.snapshot_download(repo, revision=commit, local_dir=folder)
        complete.touch()
    return folder
