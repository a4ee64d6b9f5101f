"""A look inside a bundle, on disk or opened."""

import json
from pathlib import Path


def manifest_of(bundle):
    return json.loads(Path(bundle, "lens-manifest.json").read_text())


def engine_of(lens):
    return lens._backend.service.engine


def backend_of(lens):
    return engine_of(lens).runner.backend


def jobs_of(app):
    return list(app.service.engine._jobs.values())
