"""The Hugging Face Hub, always at a commit. Imported lazily: serving a folder never touches it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx2
import huggingface_hub
from huggingface_hub import constants, errors

from lensport.bundle import layout
from lensport.errors import LensportError, first_line


@contextmanager
def hub_errors(repo: str, action: str = "get {} from") -> Iterator[None]:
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
    except (OSError, httpx2.HTTPError, errors.EntryNotFoundError, errors.RevisionResolutionError) as error:
        raise LensportError(f"could not {action.format(repo)} the Hub: {first_line(error)}") from error


def resolve_commit(repo: str, revision: str | None, repo_type: str = "model") -> str:
    """The commit that a branch, tag or commit names now; offline, the one that the cache last saw."""
    with hub_errors(f"{repo}@{revision}" if revision else repo):
        return str(huggingface_hub.resolve_revision(repo, repo_type=repo_type, revision=revision).resolved)


def download_bundle(repo: str, revision: str, read_names: Callable[[Path], list[str]] | None) -> Path:
    """A bundle's folder, fetched once. Its manifest comes first, and then any files that `read_names` finds in it."""
    commit = resolve_commit(repo, revision)
    folder = Path(constants.HF_HOME) / "lensport" / repo.replace("/", "--") / commit
    complete = folder / ".complete"
    if not complete.exists():
        fetch = partial(huggingface_hub.snapshot_download, repo, revision=commit, local_dir=folder)
        with hub_errors(repo):
            if not huggingface_hub.file_exists(repo, layout.MANIFEST, revision=commit):
                huggingface_hub.repo_info(repo, revision=commit)
                raise LensportError(f"{repo} is not a bundle; if it is a model, run: lensport export {repo} --out DIR")
            fetch(allow_patterns=[layout.MANIFEST, layout.DIGEST])
            if read_names is None:
                return folder
            fetch(allow_patterns=read_names(folder))
        complete.touch()
    return folder


def upload_bundle(folder: Path, names: list[str], repo: str, branch: str | None, *, private: bool) -> str:
    """Gives the commit. A repository that holds anything but a bundle, such as the model itself, is left alone."""
    with hub_errors(repo, "push {} to"):
        huggingface_hub.create_repo(repo, private=private, exist_ok=True)
        present = set(huggingface_hub.list_repo_files(repo, revision=branch)) - {".gitattributes", layout.MODEL_CARD}
        if present and layout.MANIFEST not in present:
            raise LensportError(f"{repo} holds {min(present)} and no bundle; choose another repository")
        files = [
            huggingface_hub.CommitOperationAdd(name, folder / name) for name in (*names, layout.MANIFEST, layout.DIGEST)
        ]
        return str(
            huggingface_hub.create_commit(repo, files, commit_message="Upload a lensport bundle", revision=branch).oid
        )


def list_files(repo: str, commit: str, repo_type: str = "model") -> list[str]:
    """Where the Hub does not answer, those that were fetched before."""
    with hub_errors(repo):
        try:
            return huggingface_hub.list_repo_files(repo, revision=commit, repo_type=repo_type)
        except (OSError, httpx2.HTTPError):
            cached = Path(constants.HF_HUB_CACHE, f"{repo_type}s--{repo.replace('/', '--')}", "snapshots", commit)
            if not cached.is_dir():
                raise
            return [path.relative_to(cached).as_posix() for path in cached.rglob("*") if path.is_file()]
