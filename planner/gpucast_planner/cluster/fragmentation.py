"""GPUs that stood free on partly used nodes, while a job waited that they would have held if side by side."""

import numpy as np
import pandas as pd

from gpucast_data.io.periods import HOUR_S
from gpucast_data.readers.cluster.gpu_types import short_host
from gpucast_data.readers.cluster.history import JobHistory
from gpucast_data.readers.cluster.inventory import Inventory
from gpucast_models.stats.arrays import Floats
from gpucast_planner.cluster.placement import placements
from gpucast_planner.cluster.spending import Period

_MOST_INSTANTS, _MOST_CELLS = 20_000, 4_000_000


def stranded_gpus(history: JobHistory, inventory: Inventory, period: Period) -> dict[str, float] | None:
    """The mean over the period, by type, from evenly spaced instants. None if no job is on a known node."""
    hosts = list(dict.fromkeys(short_host(node.name) for node in inventory.nodes))
    placed, jobs = placements(history, hosts), history.jobs
    if placed.empty:
        return None
    count = min(_MOST_INSTANTS, max(_MOST_CELLS // len(inventory.nodes), 100))
    step_s = period.hours * HOUR_S / count

    def summed(groups: Floats, size: int, from_s: Floats, until_s: Floats, amounts: Floats) -> Floats:
        """For each group at each instant, the amounts whose spans hold it."""
        starts, stops = (
            groups.astype(int) * (count + 1)
            + np.ceil((it - period.start_s) / step_s - 0.5).clip(0, count).astype(int)
            for it in (from_s, until_s)
        )
        cells = size * (count + 1)
        steps = np.bincount(starts, amounts, cells) - np.bincount(stops, amounts, cells)
        return steps.reshape(size, -1).cumsum(axis=1)[:, :-1].round(6)

    waits = jobs[["gpu", "queue", "gpus", "nodes", "eligible_s"]].assign(
        until_s=jobs.start_s.fillna(jobs.end_s).fillna(history.now_s)
    )[jobs.gpus > 1]
    waits = waits[waits.until_s > waits.eligible_s]
    stranded, host_places = {}, {host: at for at, host in enumerate(hosts)}
    for gpu in dict.fromkeys(node.gpu for node in inventory.nodes):
        nodes = [node for node in inventory.nodes if node.gpu == gpu]
        places = np.full(len(hosts), -1)
        places[[host_places[short_host(node.name)] for node in nodes]] = np.arange(len(nodes))
        own = placed.assign(node=places[placed.host])[(jobs.gpu == gpu).to_numpy()[placed.row]].query(
            "node >= 0"
        )
        held = summed(own.node.to_numpy(), len(nodes), *own[["start_s", "until_s", "gpus"]].to_numpy().T)
        free = (np.array([[node.gpus] for node in nodes]) - held).clip(0)
        for at in (at for at, node in enumerate(nodes) if node.down_gpus):
            # Nothing says since when it is down, but it has not been so for longer than since its last job.
            since = np.flatnonzero(held[at]).max(initial=-1) + 1
            free[at, since:] = (free[at, since:] - nodes[at].down_gpus).clip(0)
        blocked = np.zeros(count)
        for queues, waiting in waits[waits.gpu == gpu].groupby("queue", observed=True):
            allowed = [not node.queues or bool({*node.queues} & {*str(queues).split(",")}) for node in nodes]
            shapes, distinct = pd.MultiIndex.from_frame(waiting[["gpus", "nodes"]]).factorize()
            demand = summed(
                shapes.astype(float), len(distinct), *waiting[["eligible_s", "until_s", "gpus"]].to_numpy().T
            )
            blocked += _blocked(free[allowed], list(distinct), demand)
        stranded[gpu] = float(np.minimum(blocked, (free * (held > 0)).sum(axis=0)).mean())
    return stranded


def _blocked(free: Floats, shapes: list[tuple[int, int]], demand: Floats) -> Floats:
    """The GPUs of the waiting jobs for which enough are free in all, but not on few enough nodes."""
    total, blocked = free.sum(axis=0), np.zeros(free.shape[1])
    roomy = {each: (free >= each).sum(axis=0) for each in {gpus // nodes for gpus, nodes in shapes}}
    for (gpus, nodes), wanted in zip(shapes, demand, strict=True):
        blocked += np.minimum(wanted, total // gpus * gpus) * (roomy[gpus // nodes] < nodes)
    return blocked
