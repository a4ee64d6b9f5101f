"""Run a scan on Ray. Each worker keeps one engine, and only the driver reads the data and writes the results."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar
from unittest import mock

from lensport.backend.buffers import ceil_div
from lensport.client import opening
from lensport.client.lens import Lens
from lensport.datasets.in_flight import results_of
from lensport.datasets.reading import Findings, Task, read_records
from lensport.datasets.records import Record
from lensport.errors import LensportError, first_line

T = TypeVar("T")
# A batch is small enough to finish within seconds, so that little work is ever unsaved.
_BATCH_RECORDS = 128
_BATCH_CHARACTERS = 2**14
# A worker may start a second batch while its first waits to be saved after an earlier one.
_BATCHES_A_WORKER = 2
# Even a small dataset is cut into this many batches for each worker, so that they all finish at about the same time.
_FEWEST_BATCHES_A_WORKER = 4
# A batch is sent again this often after its worker has died.
_RETRIES = 2
# In a long scan, one worker may die during several different batches.
_RESTARTS = 10


class _Worker:
    """A Ray actor with one engine. Its first call opens the engine, so that a failure to open is that call's error."""

    def __init__(self, source: str, options: dict[str, Any]) -> None:
        self._source = source
        self._options = options
        self._lens: Lens | None = None

    def run(self, call: Callable[[Lens], T]) -> T:
        self._lens = self._lens or opening.open(self._source, **self._options)
        return call(self._lens)


@dataclass(frozen=True, slots=True)
class _SentBatch:
    """The number of the worker that has a batch, and the numbers of the batch's first and last records."""

    worker: int
    first: int
    last: int


@dataclass(slots=True)
class Cluster:
    """The workers of one scan.

    Every worker opens the source for itself, so that must be a Hub bundle, a URL, or a folder that all the nodes have.

    Attributes:
        workers: The handles of the actors.
        unfinished: The batches that are running or have failed, with the oldest first.
    """

    workers: list[Any]
    unfinished: dict[Future[list[Findings]], _SentBatch] = field(default_factory=dict)

    def run(self, call: Callable[[Lens], T]) -> T:
        """Give the result of `call(lens)` on a worker, since the driver may have no room for the model."""
        result: T = self.workers[0].run.remote(call).future().result()
        return result

    def read(self, task: Task, digest: str | None, total: int, records: Iterator[Record]) -> Iterator[Findings]:
        """Send batches of the `total` records to idle workers, and yield each record's findings."""

        def start(batch: list[Record]) -> Future[list[Findings]]:
            worker = self._idle_worker()
            sent = self.workers[worker].run.remote(lambda lens: list(read_records(lens, task, digest, batch)))
            future: Future[list[Findings]] = sent.future()
            self.unfinished[future] = _SentBatch(worker, batch[0].number, batch[-1].number)
            return future

        size = max(1, min(_BATCH_RECORDS, total // (_FEWEST_BATCHES_A_WORKER * len(self.workers))))
        for findings in results_of(start, _batches(records, size), most=_BATCHES_A_WORKER * len(self.workers)):
            yield from findings

    def failed_work(self) -> str:
        """Name the work during which a worker was given up for dead."""
        for future, batch in self.unfinished.items():
            if future.done() and future.exception():
                return f"the records {batch.first} to {batch.last}"
        return "opening the bundle"

    def _idle_worker(self) -> int:
        """Wait for a worker that has no batch, and give its number.

        Batches that are at one worker together share its deaths. A sound batch would use up its retries beside a deadly
        one, even after it was read, since the worker can die before its answer has left.
        """
        running = {future: batch.worker for future, batch in self.unfinished.items() if not future.done()}
        if len(running) == len(self.workers):
            wait(running, return_when=FIRST_COMPLETED)
        self.unfinished = {
            future: batch for future, batch in self.unfinished.items() if not future.done() or future.exception()
        }
        busy = {worker for future, worker in running.items() if not future.done()}
        return next(worker for worker in range(len(self.workers)) if worker not in busy)


def _batches(records: Iterator[Record], size: int) -> Iterator[list[Record]]:
    """Group records into batches of `size`, or of fewer where they are long."""
    batch = []
    characters = 0
    for record in records:
        batch.append(record)
        characters += len(str(record.given))
        if len(batch) == size or characters >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
    if batch:
        yield batch


@contextmanager
def connected(address: str, source: str, options: dict[str, Any], workers: int | None) -> Iterator[Cluster]:
    """Connect to Ray, start the workers, and turn Ray's failures into errors of one line.

    The address `local` starts a Ray of this machine alone.
    """
    if not address.strip():
        # Given no address, Ray would start a cluster here, and without the guard below.
        raise LensportError("--ray needs an address, or auto, or local")
    if address == "local":
        # Despite its name, this keeps Ray on loopback on Linux too. Ray reads it as it is imported.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    try:
        import ray
    except ModuleNotFoundError as error:
        raise LensportError("--ray needs Ray: pip install 'lensport[ray]'") from error
    cluster = Cluster([])
    try:
        # A new Ray's API server queries the clouds' metadata addresses, even with its dashboard and usage statistics
        # off. A scan has no use for that server, and Ray has no setting that leaves it out.
        with mock.patch("ray._private.node.Node.start_api_server") if address == "local" else nullcontext():
            try:
                ray.init(address, logging_level="ERROR", log_to_driver=False)
            except Exception as error:  # When its processes are slow to start, Ray raises a bare Exception.
                raise LensportError(f"on Ray: {first_line(error)}") from error
        cluster.workers += _start_workers(ray, source, options, workers)
        yield cluster
    except ray.exceptions.RayActorError as error:
        work = cluster.failed_work()
        raise LensportError(f"on Ray: a worker kept dying, as when it runs out of memory, during {work}") from error
    except (ray.exceptions.RayError, ConnectionError) as error:
        cause = getattr(error, "cause", None)
        lines = str(cause if isinstance(cause, LensportError) else error).strip().splitlines()
        raise LensportError(f"on Ray: {lines[-1] if lines else first_line(error)}") from error
    finally:
        ray.shutdown()


def _start_workers(ray: Any, source: str, options: dict[str, Any], count: int | None) -> list[Any]:
    """Start `count` workers, and share the cores among them. By default each GPU gets one, or else each node."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    remote = source.startswith(("http://", "https://"))
    gpus = 0 if remote or options["provider"] == "cpu" else int(sum(node.get("GPU", 0) for node in nodes))
    if not nodes or (gpus and (count or 0) > gpus):
        raise LensportError(f"the Ray cluster has {len(nodes)} nodes with CPUs and {gpus} GPUs, too few for this scan")
    count = count or gpus or len(nodes)
    cores = min(node["CPU"] for node in nodes) / ceil_div(count, len(nodes))
    options = options | {"threads": options["threads"] or max(1, int(cores))}
    # Ray takes a fraction of a core only if it is below one.
    resources: dict[str, float] = {"num_gpus": 1, "num_cpus": 0} if gpus else {"num_cpus": int(cores) or cores}
    worker = ray.remote(max_restarts=_RESTARTS, max_task_retries=_RETRIES, **resources)(_Worker)
    return [worker.remote(source, options) for _ in range(count)]
