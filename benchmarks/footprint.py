"""The disk that packages take, with all that they depend on."""

from importlib import metadata

from packaging.requirements import Requirement


def install_megabytes(*names):
    found, pending = {}, list(names)
    while pending:
        distribution = metadata.distribution(pending.pop())
        if distribution.name not in found:
            found[distribution.name] = distribution
            requirements = map(Requirement, distribution.requires or [])
            pending += [r.name for r in requirements if r.marker is None or r.marker.evaluate({"extra": ""})]
    paths = (file.locate() for distribution in found.values() for file in distribution.files)
    return sum(path.stat().st_size for path in paths if path.exists()) / 1e6
