"""Replay a history's jobs on some nodes: where each may run and for how long, and then the scheduler."""

import math
from collections.abc import Callable
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from gpucast_data.readers.cluster.inventory import known_gpu
from gpucast_data.schema.answers import Estimate
from gpucast_planner.cluster.job_speeds import SAME, JobKind, JobSpeeds, Move, product
from gpucast_planner.cluster.replay_nodes import ReplayNodes
from gpucast_planner.cluster.scheduler import Placement, QueuedJob, bitmap, schedule

End = Literal["value", "low", "high"]


class Way(NamedTuple):
    """How a kind of job runs on one type of GPU."""

    gpu: str
    allowed: int
    nodes: int
    gpus_per_node: int
    slowdown: Estimate
    move: Move


class HistoryReplay:
    """``jobs`` is a history with ``arrival_s``, ``runtime_s``, ``timed_out`` and ``kind``.

    Without ``speeds`` it is the cluster that they ran on, so each takes the time that it took.
    """

    def __init__(self, jobs: pd.DataFrame, cluster: ReplayNodes, speeds: JobSpeeds | None = None) -> None:
        self._cluster, self._speeds = cluster, speeds
        # Pods that take turns on a GPU each count as having one.
        self._node_gpus = [node.gpus * node.shared_by for node in cluster.nodes]
        self._types = list(cluster.gpus_by_type())
        self._has_known_type = any(map(known_gpu, jobs.gpu.unique()))
        self._shape_on = cache(self._shape)
        ways = list(map(cache(self._ways_of), jobs.kind, jobs.queue, jobs.gpus, jobs.nodes))
        self._jobs, self._ways = jobs[np.array([bool(own) for own in ways], bool)], list(filter(None, ways))
        self.unplaced_jobs = len(jobs) - len(self._jobs)
        self.is_uncertain = any(
            way.slowdown["low"] != way.slowdown["high"] for own in self._ways for way in own
        )

    def __len__(self) -> int:
        return len(self._jobs)

    def run(self, by_priority: bool, end: End, report: Callable[[int], None]) -> pd.DataFrame:
        """The jobs that can run, each with its ``wait_s``, ``ran_s``, ``ran_on`` and ``way``."""
        jobs = self._jobs
        priorities = jobs.priority.fillna(0) if by_priority else [0.0] * len(jobs)
        limits_s = jobs.limit_s.where(jobs.limit_s > 0).fillna(math.inf)
        columns = (jobs.arrival_s, priorities, jobs.runtime_s, limits_s, jobs.timed_out, self._ways)
        queued = [
            QueuedJob(arrival_s, priority, tuple(_placement(way, end, *run) for way in ways))
            for arrival_s, priority, *run, ways in zip(*columns, strict=True)
        ]
        started = schedule(self._node_gpus, queued, report=report)
        taken = [ways[it.placement] for ways, it in zip(self._ways, started, strict=True)]
        return jobs.assign(
            wait_s=np.array([it.start_s for it in started]) - jobs.arrival_s,
            ran_s=[job.placements[it.placement].runtime_s for job, it in zip(queued, started, strict=True)],
            ran_on=[way.gpu for way in taken],
            way=pd.Series(taken, jobs.index, object),
        )

    def _ways_of(self, kind: JobKind, queue: str, gpus: int, nodes: int) -> list[Way]:
        """Its own type first, and then the fastest."""
        own = self._ways_on([kind.gpu], kind, queue, gpus, nodes, only_added=False)
        if not self._speeds:
            return own or self._ways_on(self._types, kind, queue, gpus, nodes, only_added=False)
        is_settled = bool(own) and kind.gpu not in self._cluster.reduced
        others = [gpu for gpu in self._types if gpu != kind.gpu]
        # Where the cluster has known types too, a job need not move to or from one of unknown speed.
        timed = [gpu for gpu in others if self._speeds.can_tell(kind.gpu, gpu)]
        if timed or (is_settled and self._has_known_type):
            others = timed
        moved = self._ways_on(others, kind, queue, gpus, nodes, only_added=is_settled)
        fitting = [way for way in moved if way.move.fits]
        if not own and not fitting:
            fitting = [way for way in moved if way.move.fits is None]
        return own + sorted(fitting, key=lambda way: way.slowdown["value"])

    def _ways_on(
        self, types: list[str], kind: JobKind, queue: str, gpus: int, nodes: int, *, only_added: bool
    ) -> list[Way]:
        ways = []
        for gpu in types:
            # A job of several nodes takes as few as it can of a new type.
            asked = gpus, nodes if gpu == kind.gpu or not self._speeds else 1, only_added
            if shape := self._shape_on(gpu, queue, *asked) or self._shape_on(gpu, None, *asked):
                move, capped = Move(SAME, "ratio", True), SAME
                if self._speeds:
                    move, capped = self._speeds.move(kind, gpu), self._speeds.capped(kind, gpu)
                ways.append(Way(gpu, *shape, product(move.slowdown, capped), move))
        return ways

    def _shape(
        self, gpu: str, queue: str | None, gpus: int, nodes: int, only_added: bool
    ) -> tuple[int, int, int] | None:
        """The nodes that are allowed, how many are needed, and the GPUs on each."""
        first_added = len(self._node_gpus) - self._cluster.added
        sizes = {
            at: self._node_gpus[at]
            for at, node in enumerate(self._cluster.nodes)
            if node.gpu == gpu
            and (at >= first_added or not only_added)
            and (queue is None or not node.queues or queue in node.queues)
        }
        for count in (nodes, *sorted({math.ceil(gpus / size) for size in sizes.values()})):
            each = math.ceil(gpus / count)
            allowed = [at for at, size in sizes.items() if size >= each]
            if len(allowed) >= count:
                return bitmap(allowed), count, each
        return None


def _placement(way: Way, end: End, runtime_s: float, limit_s: float, timed_out: bool) -> Placement:
    """A job that timed out had more to do, so it gains from a faster GPU only at the interval's low end."""
    slowdown = way.slowdown[end]
    if timed_out and end != "low":
        slowdown = max(slowdown, 1)
    return Placement(
        way.allowed, way.nodes, way.gpus_per_node, runtime_s * slowdown, limit_s * max(slowdown, 1)
    )
