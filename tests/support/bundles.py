"""A look inside a bundle, on disk or opened."""

from benchmarks.serving import manifest_of as manifest_of


def engine_of(lens):
    return lens._connection.service.engine


def backend_of(lens):
    return engine_of(lens).runner.backend


def jobs_of(app):
    return list(app.service.engine._jobs.values())
