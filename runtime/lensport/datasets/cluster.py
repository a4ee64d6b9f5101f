"""A scan on Ray Data. Workers each keep one engine, and only the driver reads the dataset and writes the results."""

import itertools
import logging
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np

from lensport.backend.buffers import ceil_div
from lensport.client import lens as client
from lensport.datasets.concepts import Findings, Search
from lensport.datasets.records import Record
from lensport.datasets.scan import read_here
from lensport.errors import LensportError, first_line

# A task is a few of the engine's batches. The driver holds one window of tasks, after which workers start afresh.
_RECORDS_A_TASK, _WINDOW_BYTES = 256, 2**30


class _Worker:
    def __init__(self, source: str, options: dict[str, Any], search: Search) -> None:
        self._lens, self._search = client.open(source, **options), search

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        tasks = (pickle.loads(task) for task in batch["task"])
        return {
            "findings": np.array(
                [pickle.dumps(list(read_here(self._lens, self._search, task))) for task in tasks], object
            )
        }


@dataclass(frozen=True, slots=True)
class Cluster:
    """Every worker opens `source` for itself, so it is a Hub bundle, a URL, or a folder that all nodes have."""

    ray: Any
    source: str
    options: dict[str, Any]
    workers: int
    resources: dict[str, float]

    def run(self, call: Any) -> Any:
        """`call(lens)` on a worker, since the driver may have no room for the model."""
        source, options = self.source, self.options

        def opened() -> Any:
            with client.open(source, **options) as lens:
                return call(lens)

        return self.ray.get(self.ray.remote(max_calls=1, **self.resources)(opened).remote())

    def read(self, search: Search, total: int, records: Iterator[Record]) -> Iterator[Findings]:
        data, size = self.ray.data, max(1, min(_RECORDS_A_TASK, total // (4 * self.workers)))
        tasks = map(pickle.dumps, iter(lambda: list(itertools.islice(records, size)), []))
        while window := _window(tasks):
            found = data.from_items(window, override_num_blocks=len(window)).map_batches(
                _Worker,
                fn_constructor_args=(self.source, self.options, search),
                compute=data.ActorPoolStrategy(size=min(self.workers, len(window))),
                batch_size=1,
                **self.resources,
            )
            for row in found.iter_rows():
                yield from pickle.loads(row["findings"])


@contextmanager
def connected(address: str, source: str, options: dict[str, Any], workers: int | None) -> Iterator[Cluster]:
    """One worker for each GPU, or with none, for each node. `local` starts a Ray of this machine alone."""
    if address == "local":
        # Despite its name, this keeps Ray on loopback on Linux too. Ray reads it as it is imported.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    try:
        import ray
        import ray.data
    except ModuleNotFoundError as error:
        raise LensportError("--ray needs Ray: pip install 'lensport[ray]'") from error
    try:
        # A new Ray's API server queries the clouds' metadata addresses, even with its dashboard and usage statistics
        # off. A scan has no use for that server, and Ray has no setting that leaves it out.
        with mock.patch("ray._private.node.Node.start_api_server"):
            ray.init(address, logging_level="ERROR", log_to_driver=False)
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars, context.execution_options.preserve_order = False, True
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        remote = source.startswith(("http://", "https://"))
        gpus = 0 if remote or options["provider"] == "cpu" else int(sum(node.get("GPU", 0) for node in nodes))
        if not nodes or (gpus and (workers or 0) > gpus):
            raise LensportError(
                f"the Ray cluster has {len(nodes)} nodes with CPUs and {gpus} GPUs, too few for this scan"
            )
        workers = workers or gpus or len(nodes)
        cores = min(node["CPU"] for node in nodes) / ceil_div(workers, len(nodes))
        options = options | {"threads": options["threads"] or max(1, int(cores))}
        resources: dict[str, float] = {"num_gpus": 1, "num_cpus": 0} if gpus else {"num_cpus": int(cores) or cores}
        yield Cluster(ray, source, options, workers, resources)
    except (ray.exceptions.RayError, ConnectionError) as error:
        cause = getattr(error, "cause", None)
        lines = str(cause if isinstance(cause, LensportError) else error).strip().splitlines()
        raise LensportError(f"on Ray: {lines[-1] if lines else first_line(error)}") from error
    finally:
        ray.shutdown()


def _window(tasks: Iterator[bytes]) -> list[dict[str, bytes]]:
    window, size = [], 0
    for task in tasks:
        window.append({"task": task})
        if (size := size + len(task)) >= _WINDOW_BYTES:
            break
    return window
