"""A stand-in for the Hub on loopback, which the real client talks to."""

import contextlib
import hashlib
import json
import re
from unittest import mock

import huggingface_hub
from huggingface_hub import constants, hf_api

from tests.support.hosting import hosting_wsgi

COMMIT = "c0ffee" + "0" * 34
_API = r"/api/(?:models/|(?=spaces/))((?:spaces/)?[^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?/?"
_FILE = r"/((?:spaces/)?[^/]+/[^/]+)/(resolve)/([^/]+)/(.+)"


def _answer(repos, path):
    repo, route, revision, *name = (re.fullmatch(_API, path) or re.fullmatch(_FILE, path)).groups()
    if repo not in repos:
        return "RepoNotFound", b""
    if revision not in (None, "main", COMMIT):
        return "RevisionNotFound", b""
    files = {p.relative_to(repos[repo]).as_posix(): p.read_bytes() for p in repos[repo].rglob("*") if p.is_file()}
    if route == "resolve":
        return (None, files[name[0]]) if name[0] in files else ("EntryNotFound", b"")
    tree = [{"type": "file", "path": n, "size": len(d), "oid": hashlib.sha1(d).hexdigest()} for n, d in files.items()]
    info = {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
    return None, json.dumps(tree if route == "tree" else info).encode()


@contextlib.contextmanager
def mock_hub(repos, home, *, offline=False):
    """`repos` maps ids to folders, each with the one revision COMMIT, which is also `main`. None answers 500.

    A Space's id starts with `spaces/`.
    """

    def application(environ, start_response):
        if repos is None:
            start_response("500 Internal Server Error", [])
            return []
        error, body = _answer(repos, environ["PATH_INFO"])
        headers = {"Content-Length": str(len(body)), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": COMMIT}
        start_response("404 Not Found" if error else "200 OK", [*headers.items(), ("X-Error-Code", error or "")])
        return [b"" if environ["REQUEST_METHOD"] == "HEAD" else body]

    with hosting_wsgi(application) as server:
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HOME": str(home / "hf"),
            "HF_HUB_CACHE": str(home / "hf/hub"),
            "HF_HUB_OFFLINE": offline,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        with mock.patch.multiple(constants, **settings), mock.patch.object(hf_api.api, "endpoint", server.url):
            yield
        huggingface_hub.close_session()
