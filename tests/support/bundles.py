"""A look inside a bundle, on disk or opened."""

import json
from pathlib import Path


def manifest_of(bundle):
    return json.loads(Path(bundle, "lens-manifest.json").read_text())


def engine_of(lens):
    return lens._backend.service.engine
