"""What reads a scan's records: one engine or server, or the workers of a Ray cluster."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from lensport.client import opening
from lensport.client.lens import Lens
from lensport.datasets import cluster
from lensport.datasets.reading import Findings, Task, read_records
from lensport.datasets.records import Record
from lensport.errors import InvalidRequest

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class SingleEngine:
    """A bundle in this process, or one server, behind the same two methods as a `Cluster` has."""

    lens: Lens

    def run(self, call: Callable[[Lens], T]) -> T:
        """Give the result of `call(lens)`."""
        return call(self.lens)

    def read(self, task: Task, digest: str | None, total: int, records: Iterator[Record]) -> Iterator[Findings]:
        """Yield each record's findings. Only a cluster needs `total`, to size its batches."""
        return read_records(self.lens, task, digest, records)


Engines = SingleEngine | cluster.Cluster


@contextmanager
def opened_engines(source: str, options: dict[str, Any], ray: str | None, workers: int | None) -> Iterator[Engines]:
    """Open a bundle or a server for a scan, in this process or on a Ray cluster.

    Args:
        source: A bundle or a server, as for `lensport.open`.
        options: More arguments of `lensport.open`.
        ray: The cluster's address, or None to read in this process.
        workers: How many of Ray's workers to start. By default, one for each GPU, or else for each node.
    """
    # A scan saves exact log-probabilities, which the screen does not give. It reads each record from its start, so it
    # has no use for cached prefixes.
    options = {"screening": False, "prefix_cache": False} | options
    if ray is None:
        if workers is not None:
            raise InvalidRequest("--workers goes with --ray")
        with opening.open(source, **options) as lens:
            yield SingleEngine(lens)
    else:
        # A worker's current folder may not be this process's.
        place = str(Path(source).resolve()) if Path(source).is_dir() else source
        with cluster.connected(ray, place, options | {"token": os.environ.get("LENSPORT_TOKEN")}, workers) as engines:
            yield engines
