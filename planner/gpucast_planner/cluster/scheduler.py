"""Slurm's two schedulers, simulated: priority order at each event, and backfill behind reservations.

As in Slurm, a set of nodes is a bitmap. Each pass sees only the head of each queue, so a replay takes
n log n in its jobs, however long the queue grows.
"""

import heapq
import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import tee
from typing import NamedTuple

# Slurm's defaults for default_queue_depth and bf_interval.
QUEUE_DEPTH = 100
BACKFILL_INTERVAL_S = 30.0
_JOBS_PER_REPORT = 4096


class Placement(NamedTuple):
    """One way to run a job: on any ``nodes`` of those in the bitmap ``allowed``."""

    allowed: int
    nodes: int
    gpus_per_node: int
    runtime_s: float
    limit_s: float


class QueuedJob(NamedTuple):
    submit_s: float
    priority: float
    placements: tuple[Placement, ...]
    """The preferred one first. Each must fit on an empty cluster."""


class Started(NamedTuple):
    start_s: float
    placement: int


def schedule(
    node_gpus: Sequence[int],
    jobs: Sequence[QueuedJob],
    backfill_interval_s: float = BACKFILL_INTERVAL_S,
    report: Callable[[int], None] | None = None,
) -> list[Started]:
    """When and where each job starts. ``report`` is told how many have been submitted."""
    controller = _Controller(node_gpus, jobs)
    arrivals = sorted(((job.submit_s, index) for index, job in enumerate(jobs)), reverse=True)
    backfilled_s, backfill_due_s = -math.inf, math.inf
    while len(controller.started) < len(jobs):
        now_s = min(arrivals[-1][0] if arrivals else math.inf, controller.nodes.next_end_s(), backfill_due_s)
        controller.nodes.release_until(now_s)
        while arrivals and arrivals[-1][0] <= now_s:
            controller.submit(arrivals.pop()[1])
            if report and len(arrivals) % _JOBS_PER_REPORT == 0:
                report(len(jobs) - len(arrivals))
        controller.start_in_order(now_s)
        backfill_due_s = backfilled_s + backfill_interval_s
        if backfill_due_s <= now_s:
            backfilled_s, backfill_due_s = now_s, math.inf
            controller.backfill(now_s)
    return [controller.started[index] for index in range(len(jobs))]


class _Allocation(NamedTuple):
    limit_ends_s: float
    job: int
    nodes: list[int]
    gpus_per_node: int


class _Nodes:
    """Which GPUs are free now, and which will be if each running job uses all of its limit."""

    def __init__(self, node_gpus: Sequence[int]) -> None:
        self._free_gpus = list(node_gpus)
        self.with_free = [
            bitmap(node for node, gpus in enumerate(node_gpus) if gpus >= least)
            for least in range(max(node_gpus) + 1)
        ]
        self._by_real_end: list[tuple[float, _Allocation]] = []
        self._by_limit: list[_Allocation] = []

    def take(self, job: int, placement: Placement, among: int, now_s: float) -> None:
        nodes = self._fullest(among, placement)
        allocation = _Allocation(now_s + placement.limit_s, job, nodes, placement.gpus_per_node)
        self._change(nodes, -placement.gpus_per_node)
        heapq.heappush(self._by_real_end, (now_s + placement.runtime_s, allocation))
        insort(self._by_limit, allocation)

    def next_end_s(self) -> float:
        return self._by_real_end[0][0] if self._by_real_end else math.inf

    def release_until(self, now_s: float) -> None:
        while self.next_end_s() <= now_s:
            _, allocation = heapq.heappop(self._by_real_end)
            self._change(allocation.nodes, allocation.gpus_per_node)
            del self._by_limit[bisect_left(self._by_limit, allocation)]

    def outlook(self, gpus: int, now_s: float) -> Iterator[tuple[float, int]]:
        """Each time at which more nodes will have this many GPUs free, with all those nodes."""
        free_gpus, enough = self._free_gpus.copy(), self.with_free[gpus]
        yield now_s, enough
        for allocation in self._by_limit:
            before = enough
            for node in allocation.nodes:
                free_gpus[node] += allocation.gpus_per_node
                if free_gpus[node] >= gpus:
                    enough |= 1 << node
            if enough != before:
                yield max(allocation.limit_ends_s, now_s), enough

    def _fullest(self, among: int, placement: Placement) -> list[int]:
        """Slurm packs jobs onto the nodes that have the least to spare."""
        nodes: list[int] = []
        for with_more in [*self.with_free[placement.gpus_per_node + 1 :], 0]:
            nodes += _lowest(among & ~with_more, placement.nodes - len(nodes))
            among &= with_more
        return nodes

    def _change(self, nodes: Iterable[int], gpus: int) -> None:
        for node in nodes:
            fewer, more = sorted((self._free_gpus[node], self._free_gpus[node] + gpus))
            for least in range(fewer + 1, more + 1):
                self.with_free[least] ^= 1 << node
            self._free_gpus[node] += gpus


class _Reservations:
    """The nodes that are promised to waiting jobs, over time. Slurm promises whole nodes, never GPUs."""

    def __init__(self, now_s: float) -> None:
        self._from_s, self._nodes = [now_s, math.inf], [0, 0]

    def during(self, start_s: float, length_s: float) -> int:
        promised = 0
        first = bisect_right(self._from_s, start_s) - 1
        for nodes in self._nodes[first : bisect_left(self._from_s, start_s + length_s)]:
            promised |= nodes
        return promised

    def add(self, start_s: float, length_s: float, nodes: int) -> None:
        for step in range(self._step_at(start_s), self._step_at(start_s + length_s)):
            self._nodes[step] |= nodes

    def earliest(
        self, placement: Placement, outlook: Iterator[tuple[float, int]]
    ) -> tuple[float, int] | None:
        """The first time at which a job is sure to have its nodes for all of its limit, and those nodes."""
        time_s, free = next(outlook)
        coming = next(outlook, (math.inf, 0))
        while time_s < math.inf:
            while coming[0] <= time_s:
                free, coming = coming[1], next(outlook, (math.inf, 0))
            step = bisect_right(self._from_s, time_s)
            usable = free & placement.allowed & ~self._nodes[step - 1]
            if usable.bit_count() >= placement.nodes:
                usable &= ~self.during(time_s, placement.limit_s)
                if usable.bit_count() >= placement.nodes:
                    return time_s, bitmap(_lowest(usable, placement.nodes))
            time_s = min(coming[0], self._from_s[step])
        return None

    def _step_at(self, time_s: float) -> int:
        step = bisect_left(self._from_s, time_s)
        if self._from_s[step] != time_s:
            self._from_s.insert(step, time_s)
            self._nodes.insert(step, self._nodes[step - 1])
        return step


_Rank = tuple[float, float, int]
"""A job's place in line: its priority negated, its submit time and its index."""


@dataclass
class _Queue:
    """The jobs that wait for one set of nodes: the first few in order, and the rest in a heap."""

    head: list[_Rank] = field(default_factory=list)
    rest: list[_Rank] = field(default_factory=list)

    def add(self, rank: _Rank) -> None:
        insort(self.head, rank)
        if len(self.head) > QUEUE_DEPTH:
            heapq.heappush(self.rest, self.head.pop())

    def remove(self, rank: _Rank) -> None:
        del self.head[bisect_left(self.head, rank)]
        if self.rest:
            self.head.append(heapq.heappop(self.rest))


class _Controller:
    def __init__(self, node_gpus: Sequence[int], jobs: Sequence[QueuedJob]) -> None:
        self.nodes = _Nodes(node_gpus)
        self.started: dict[int, Started] = {}
        self._jobs = jobs
        self._queues: dict[int, _Queue] = {}

    def submit(self, index: int) -> None:
        job = self._jobs[index]
        self._queues.setdefault(_all_allowed(job), _Queue()).add((-job.priority, job.submit_s, index))

    def start_in_order(self, now_s: float) -> None:
        """The first job that cannot start holds back all others from the nodes that it could use."""
        held = 0
        while heads := [(queue.head[0], nodes) for nodes, queue in self._queues.items() if nodes & ~held]:
            rank, nodes = min(heads)
            if not self._start(rank, self._room(rank, held), now_s):
                held |= nodes

    def backfill(self, now_s: float) -> None:
        """Start each job that delays none of those before it, going by their limits."""
        waiting = list(heapq.merge(*(queue.head for queue in self._queues.values())))
        reserved = _Reservations(now_s)
        outlooks: dict[int, Iterator[tuple[float, int]]] = {}

        def room(rank: _Rank) -> tuple[int, int] | None:
            return self._room(rank, 0, lambda limit_s: reserved.during(now_s, limit_s))

        hopeful = [rank for rank in waiting if self._room(rank, 0)]
        for rank in waiting:
            while hopeful and (hopeful[-1] < rank or not room(hopeful[-1])):
                hopeful.pop()
            if not hopeful:
                return
            if self._start(rank, room(rank), now_s):
                outlooks.clear()
                continue
            options = []
            for way in self._jobs[rank[2]].placements:
                if way.gpus_per_node not in outlooks:
                    # Copies of a tee share what it has read, so an outlook is worked out only once.
                    outlooks[way.gpus_per_node] = tee(self.nodes.outlook(way.gpus_per_node, now_s), 1)[0]
                if found := reserved.earliest(way, copy(outlooks[way.gpus_per_node])):
                    options.append((found[0], way.limit_s, found[1]))
            if options:
                reserved.add(*min(options))

    def _room(
        self, rank: _Rank, held: int, promised: Callable[[float], int] | None = None
    ) -> tuple[int, int] | None:
        """The first placement that could start now, and the nodes that it could have."""
        for choice, way in enumerate(self._jobs[rank[2]].placements):
            usable = self.nodes.with_free[way.gpus_per_node] & way.allowed & ~held
            if promised and usable.bit_count() >= way.nodes:
                usable &= ~promised(way.limit_s)
            if usable.bit_count() >= way.nodes:
                return choice, usable
        return None

    def _start(self, rank: _Rank, room: tuple[int, int] | None, now_s: float) -> bool:
        if room is None:
            return False
        (choice, usable), job = room, self._jobs[rank[2]]
        self.nodes.take(rank[2], job.placements[choice], usable, now_s)
        self.started[rank[2]] = Started(now_s, choice)
        queue = self._queues[_all_allowed(job)]
        queue.remove(rank)
        if not queue.head:
            del self._queues[_all_allowed(job)]
        return True


def bitmap(nodes: Iterable[int]) -> int:
    return sum(1 << node for node in nodes)


def _all_allowed(job: QueuedJob) -> int:
    nodes = 0
    for placement in job.placements:
        nodes |= placement.allowed
    return nodes


def _lowest(among: int, count: int) -> list[int]:
    """Up to ``count`` nodes of a bitmap."""
    nodes = []
    for _ in range(min(count, among.bit_count())):
        lowest = among & -among
        nodes.append(lowest.bit_length() - 1)
        among ^= lowest
    return nodes
