"""A bundle that is ready to answer: the one path that the server, the command line and Python all take."""

from dataclasses import dataclass

from lensport.backend import heap
from lensport.backend.device import Provider
from lensport.backend.loading import load_graphs
from lensport.bundle.folder import Bundle
from lensport.engine.engine import Engine
from lensport.outputs.ndjson import Lines
from lensport.service.limits import Limits
from lensport.service.replay import require_replay
from lensport.service.requests import RequestChecker


@dataclass(frozen=True, slots=True)
class Service:
    bundle: Bundle
    engine: Engine
    planner: RequestChecker
    lines: Lines
    replay_error: float


def start_service(
    bundle: Bundle,
    limits: Limits,
    *,
    provider: Provider,
    threads: int | None,
    screening: bool,
    max_running: int,
    stall_timeout: float | None = None,
) -> Service:
    """Refuses to start if the bundle's golden values don't replay here."""
    graphs = load_graphs(bundle, provider, threads=threads, screening=screening)
    engine = Engine(bundle, graphs, max_running=max_running, stall_timeout=stall_timeout)
    try:
        service = Service(bundle, engine, RequestChecker(bundle, limits), Lines(bundle), require_replay(engine))
    except BaseException:
        engine.close()
        raise
    # Loading frees tens of megabytes that would otherwise stay resident.
    heap.return_freed_memory()
    return service
