"""A bundle that is ready to answer: the one path that the server, the command line and Python all take."""

from dataclasses import dataclass

from lensport import heap
from lensport.bundle import Bundle
from lensport.engine.device import Provider
from lensport.engine.engine import Engine
from lensport.engine.graphs import load_graphs
from lensport.limits import Limits
from lensport.lines import Lines
from lensport.planning import Planner
from lensport.replay import require_replay


@dataclass(frozen=True, slots=True)
class Service:
    bundle: Bundle
    engine: Engine
    planner: Planner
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
        service = Service(bundle, engine, Planner(bundle, limits), Lines(bundle), require_replay(engine))
    except BaseException:
        engine.close()
        raise
    # Loading frees tens of megabytes that would otherwise stay resident.
    heap.return_freed_memory()
    return service
