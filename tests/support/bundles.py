"""A look inside a bundle, on disk or opened."""

import hashlib
import json

from benchmarks.serving import manifest_of as manifest_of


def reseal(folder, change=lambda manifest: None):
    """As someone would who edits a bundle on purpose: all hashes are made to fit."""
    manifest = manifest_of(folder)
    for name, info in manifest["lensport"]["files"].items():
        data = (folder / name).read_bytes()
        info |= {"fingerprint": "sha256:" + hashlib.sha256(data).hexdigest(), "size": len(data)}
    change(manifest)
    (folder / "lens-manifest.json").write_text(text := json.dumps(manifest))
    (folder / "lens-manifest.sha256").write_text(f"{hashlib.sha256(text.encode()).hexdigest()}  lens-manifest.json\n")


def engine_of(lens):
    return lens._connection.service.engine


def backend_of(lens):
    return engine_of(lens).runner.backend


def jobs_of(app):
    return list(app.service.engine._jobs.values())
