"""Where a scan's records are read: by one engine or server here, or by the workers of a Ray cluster."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from lensport.client import opening
from lensport.client.lens import Lens
from lensport.datasets import cluster
from lensport.datasets.reading import Findings, Task, read_here
from lensport.datasets.records import Record
from lensport.errors import InvalidRequest

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Here:
    """One engine or server, with the methods of a `Cluster`."""

    lens: Lens

    def run(self, call: Callable[[Lens], T]) -> T:
        return call(self.lens)

    def read(self, task: Task, digest: str | None, total: int, records: Iterator[Record]) -> Iterator[Findings]:
        return read_here(self.lens, task, digest, records)


Engines = Here | cluster.Cluster


@contextmanager
def opened_engines(source: str, options: dict[str, Any], ray: str | None, workers: int | None) -> Iterator[Engines]:
    """`options` are those of `lensport.open`, and `ray` is a cluster's address."""
    # A scan's numbers are exact, and no record goes on from another.
    options = {"screening": False, "prefix_cache": False} | options
    if ray is None:
        if workers is not None:
            raise InvalidRequest("--workers goes with --ray")
        with opening.open(source, **options) as lens:
            yield Here(lens)
    else:
        place = str(Path(source).resolve()) if Path(source).is_dir() else source
        with cluster.connected(ray, place, options | {"token": os.environ.get("LENSPORT_TOKEN")}, workers) as engines:
            yield engines
