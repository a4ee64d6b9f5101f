"""Download from and upload to the Hugging Face Hub, always at a definite commit.

This module is imported only when it is needed, so serving a folder never touches the Hub.
"""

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
    """Turn the Hub client's failures into one-line errors. In `action`, `{}` stands for the repository."""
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
    """Return the commit that a branch, tag or commit names now. Offline, it is the one that the cache last saw."""
    with hub_errors(f"{repo}@{revision}" if revision else repo):
        return str(huggingface_hub.resolve_revision(repo, repo_type=repo_type, revision=revision).resolved)


def download_bundle(repo: str, revision: str, read_names: Callable[[Path], list[str]] | None) -> Path:
    """Download a bundle unless it is here already, and return its folder.

    The manifest comes first, and then the files that `read_names` finds listed in it. With None, only the manifest
    comes.
    """
    commit = resolve_commit(repo, revision)
    folder = Path(constants.HF_HOME) / "lensport" / repo.replace("/", "--") / commit
    complete = folder / ".complete"
    if not complete.exists():
        fetch = partial(huggingface_hub.snapshot_download, repo, revision=commit, local_dir=folder)
        with hub_errors(repo):
            if not huggingface_hub.file_exists(repo, layout.MANIFEST, revision=commit):
                # This raises the better error if the repository or the commit is missing altogether.
                huggingface_hub.repo_info(repo, revision=commit)
                raise LensportError(f"{repo} is not a bundle; if it is a model, run: lensport export {repo} --out DIR")
            fetch(allow_patterns=[layout.MANIFEST, layout.DIGEST])
            if read_names is None:
                return folder
            fetch(allow_patterns=read_names(folder))
        complete.touch()
    return folder


def upload_bundle(folder: Path, names: list[str], repo: str, branch: str | None, *, private: bool) -> str:
    """Upload a bundle in one commit, and return that commit.

    A repository that holds anything other than a bundle, such as the model itself, is refused.
    """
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
    """List a repository's files at a commit. If the Hub does not answer, list those that are in the cache."""
    with hub_errors(repo):
        try:
            return huggingface_hub.list_repo_files(repo, revision=commit, repo_type=repo_type)
        except (OSError, httpx2.HTTPError):
            cached = Path(constants.HF_HUB_CACHE, f"{repo_type}s--{repo.replace('/', '--')}", "snapshots", commit)
            if not cached.is_dir():
                raise
            return [path.relative_to(cached).as_posix() for path in cached.rglob("*") if path.is_file()]
