"""A cluster's GPU nodes, whichever file they came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gpucast_data.gpus import Gpu, gpus_named
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.notices import Notice


@dataclass(frozen=True, kw_only=True)
class Node:
    """A node with GPUs of two types is two of these, with one name. A MIG slice counts as a GPU."""

    name: str
    gpu: str
    """The catalogue's name, else the site's own word, else empty."""
    gpus: int
    down_gpus: int = 0
    """Those that take no new work."""
    reason: str = ""
    allocated_gpus: int | None = None
    queues: tuple[str, ...] = ()
    shared_by: int = 1
    features: str = ""
    """Slurm's, which may tell a GPU's variant."""
    usd_per_gpu_hour: float | None = None


@dataclass(frozen=True)
class Inventory:
    nodes: tuple[Node, ...]
    notices: tuple[Notice, ...] = ()
    queue_limits_s: Mapping[str, float] = field(default_factory=dict)


def known_gpu(name: str) -> Gpu | None:
    """The catalogue's entry for a job's or a node's ``gpu``."""
    return next(iter(gpus_meant(name)), None)


def gpus_meant(name: str) -> tuple[Gpu, ...]:
    try:
        return gpus_named(name) if name else ()
    except InputError:
        return ()
