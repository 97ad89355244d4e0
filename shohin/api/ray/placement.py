"""What each replica asks Ray to reserve for it."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec

from shohin.runtime.settings import EngineSettings


def reservation(
    engine: EngineSettings, replicas: int, nodes: Sequence[Mapping[str, float]]
) -> dict[str, int]:
    """A replica's actor options, given each node's resources. By default the replicas share all the CPUs."""
    could_use_gpus = engine.backend == "auto" and find_spec("cupy") is not None
    gpus = int(engine.backend == "cuda" or (could_use_gpus and room(nodes, 1, 1) >= replicas))
    widest = max(int(node.get("CPU", 0)) for node in nodes)
    fitting = (cpus for cpus in range(widest, 1, -1) if room(nodes, cpus, gpus) >= replicas)
    return {"num_cpus": engine.threads or next(fitting, 1), "num_gpus": gpus}


def kv_share(free_bytes: int, replicas: int, node_cpus: float, own_cpus: float) -> int | None:
    """A replica's part of the half of main memory that one engine would take, or None if it is alone."""
    sharers = min(replicas, int(node_cpus // own_cpus)) if own_cpus else replicas
    return free_bytes // (2 * sharers) if sharers > 1 else None


def room(nodes: Sequence[Mapping[str, float]], num_cpus: int, num_gpus: int) -> int:
    """How many such replicas the nodes hold."""
    wanted = {"CPU": num_cpus, "GPU": num_gpus}
    return sum(
        min(int(node.get(kind, 0)) // count for kind, count in wanted.items() if count) for node in nodes
    )
