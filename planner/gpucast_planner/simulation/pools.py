"""A pool of replicas with its share of a workload's traffic, and the fewest replicas that hold the SLO."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from gpucast_data.readers.traces.requests import Requests
from gpucast_data.workloads.prefill_pool import Phase
from gpucast_models.stats.arrays import Floats
from gpucast_planner.simulation.replay import Served, serve
from gpucast_planner.simulation.replica_options import Option
from gpucast_planner.simulation.served_model import Workload
from gpucast_planner.spec.traffic import Traffic

# A pool too large to replay whole is replayed as this many replicas or more, with their share of the load.
_LEAST_REPLAYED = 4


class PrefillReplicas(NamedTuple):
    option: Option
    replicas: int


@dataclass(frozen=True, kw_only=True)
class Pool:
    """Each request draws a number from 0 to 1, and comes here if that is within its bucket's range."""

    workload: Workload
    option: Option
    replicas: int
    ranges: tuple[tuple[float, float], ...]
    level: float = 1
    """A multiple of the workload's traffic."""
    prefill: PrefillReplicas | None = None
    """With them, the pool's own replicas only decode."""
    phase: Phase = "both"
    """Of one of a split pool's ``parts``."""

    @property
    def parts(self) -> list["Pool"]:
        """Each kind of replica in it, as a pool of its own. Any that prefill come first."""
        if not self.prefill:
            return [self]
        decode = replace(self, prefill=None, phase="decode")
        return [replace(decode, **self.prefill._asdict(), phase="prefill"), decode]

    @property
    def gpus(self) -> int:
        return sum(part.replicas * part.option.gpus for part in self.parts)

    @property
    def deployed(self) -> int:
        """Its replicas and their spares."""
        return self.replicas and self.replicas + self.workload.spares

    def at_level(self, level: float) -> "Pool":
        """With replicas in proportion to the traffic."""
        *reading, replicas = (math.ceil(part.replicas * (level / self.level) - 1e-9) for part in self.parts)
        prefill = self.prefill and self.prefill._replace(replicas=reading[0])
        return replace(self, level=level, replicas=replicas, prefill=prefill)

    @property
    def bucket_shares(self) -> Floats:
        return np.diff(self.ranges)[:, 0]

    @property
    def share(self) -> float:
        return float(self.bucket_shares @ self.workload.buckets.shares)

    def load(self, rates_rps: Floats) -> float:
        """The replicas that it takes, if each serves the buckets at these rates."""
        return float(self.level * bucket_loads(self.workload, rates_rps) @ self.bucket_shares)

    def own(self, requests: Requests) -> Requests:
        low, high = np.array(self.ranges)[self.workload.buckets.index(requests)].T
        draws = np.random.default_rng(1).random(len(requests))
        return requests.take((low <= draws) & (draws < high))


def parts_of(pools: Iterable[Pool]) -> list[Pool]:
    return [part for pool in pools for part in pool.parts]


def bucket_loads(workload: Workload, rates_rps: Floats) -> Floats:
    """The replicas that each bucket takes. One with a rate of 0 is refused, so it misses and takes none."""
    offered_rps = workload.traffic.rate_rps * workload.buckets.shares
    return np.divide(offered_rps, rates_rps, out=0 * offered_rps, where=rates_rps > 0)


def routed(
    workload: Workload, options: Sequence[Option], routing: Floats, replicas: Sequence[int]
) -> list[Pool]:
    """A pool for each row of ``routing`` that has traffic. Its columns are the workload's input classes."""
    shares = (routing / routing.sum(axis=0))[:, workload.input_classes]
    edges = np.cumsum(np.vstack([0 * shares[0], shares]), axis=0).round(9)
    return [
        Pool(
            workload=workload,
            option=option,
            replicas=max(int(count), 1),
            ranges=tuple(zip(low, high, strict=True)),
        )
        for option, count, low, high in zip(options, replicas, edges[:-1], edges[1:], strict=True)
        if (high > low).any()
    ]


def whole_pool(workload: Workload, option: Option, replicas: int = 1) -> Pool:
    return routed(workload, [option], np.ones((1, len(workload.buckets.shares))), [replicas])[0]


class Replayed:
    """How ``replicas`` of a pool, by default all, served its part of the requests that were ``offered``."""

    def __init__(self, pool: Pool, offered: Requests, served: Served, replicas: int | None = None) -> None:
        self.pool, self.served, self.replicas = pool, served, replicas or pool.replicas
        self.request_share, self.duration_s = 1 / len(offered), float(offered.arrival_s[-1])
        self.prefill: Replayed | None = None
        """The same run, as the replicas that prefilled saw it."""

    @property
    def parts(self) -> list["Replayed"]:
        return [self.prefill, self] if self.prefill else [self]

    @property
    def misses(self) -> float:
        """The share of the workload's traffic that missed its SLO here."""
        return float((~self.served.meets(self.pool.workload.slo)).sum() * self.request_share)

    def over(self, edges_s: Floats) -> tuple[Floats, Floats]:
        """Between each two times: the busy share of the replicas, and the watts of all their GPUs."""
        side = self.pool.phase if self.served.prefill_histories else "both"
        busy, above_idle_w = (
            np.diff(total) / np.diff(edges_s) / self.replicas
            for total in self.served.totals_at(edges_s, side)
        )
        return busy, self.pool.replicas * above_idle_w + self.pool.gpus * self.pool.option.gpu.idle_w


def fewest_replayable(pool: Pool) -> int:
    """The smallest size at which a pool of a mix can be replayed: only so many requests can be drawn."""
    too_much = pool.level / pool.workload.traffic.largest_scale()
    return math.ceil(_LEAST_REPLAYED * too_much) if too_much > 1 and pool.share < 1 - 1e-9 else 1


def replay(
    pool: Pool, *, headroom: bool, traffic: Traffic | None = None, may_give_up: bool = False
) -> Replayed:
    """Replay a pool. With ``may_give_up``, stop once more requests have missed the SLO than it allows."""
    traffic, slo = traffic or pool.workload.traffic, pool.workload.slo
    *reading, (own, replicas) = zip(pool.parts, _replayed_replicas(pool, traffic), strict=True)
    requests = traffic.requests(
        pool.level if replicas == pool.replicas else pool.level * replicas / pool.replicas
    )
    allowed = slo.allowed_misses * len(requests)

    def slowdown(part: Pool) -> float:
        return (part.option.headroom if headroom else 1) * part.option.shared_by

    served = serve(
        pool.option,
        replicas,
        pool.own(requests),
        slowdown=slowdown(own),
        phase=pool.phase,
        prefill=next(((part.option, count, slowdown(part)) for part, count in reading), None),
        is_lost=(lambda so_far: so_far.known_misses(slo) > allowed) if may_give_up else None,
    )
    replayed = Replayed(own, requests, served, replicas)
    replayed.prefill = next((Replayed(part, requests, served, count) for part, count in reading), None)
    return replayed


def _replayed_replicas(pool: Pool, traffic: Traffic) -> list[int]:
    """Of each part. A split pool that is replayed in part keeps its ratio, as nearly as it can."""
    counts = [part.replicas for part in pool.parts]
    smallest, least = min(counts), _LEAST_REPLAYED * len(counts)
    kept = min(smallest, max(math.floor(smallest * traffic.affordable_scale() / pool.level + 1e-9), least))
    return [round(count * kept / smallest) for count in counts]


class ReplayedLoad(NamedTuple):
    """With headroom: the share of the traffic that misses the SLO, and the mean watts of each part's GPUs."""

    misses: float
    gpus_w: tuple[float, ...]


class Sizer:
    """Grows and shrinks pools by replay, and remembers what it has seen.

    A size that is ``proven`` holds on all that the workload asks to be proven on, not just on its screening.
    """

    def __init__(self, before_replay: Callable[[], None]) -> None:
        self._before_replay = before_replay
        self._outcome = cache(self._replayed)

    def screened(self, pool: Pool) -> ReplayedLoad:
        return self._outcome(pool, pool.workload.screening)

    def on_its_traffic(self, pool: Pool) -> ReplayedLoad:
        return self._outcome(pool, pool.workload.traffic)

    def misses(self, pool: Pool, *, proven: bool) -> float:
        worst = 0.0
        for traffic in pool.workload.proving if proven else [pool.workload.screening]:
            if (worst := max(worst, self._outcome(pool, traffic).misses)) > pool.workload.slo.allowed_misses:
                break
        return worst

    def sized(
        self, pool: Pool, misses: float, least: int, most: int, *, proven: bool, within: float = 0.01
    ) -> Pool | None:
        """With the fewest replicas from ``least`` to ``most`` that let no more than ``misses`` miss."""
        for stage in sorted({False, proven}):
            count = fewest(partial(self._holds, pool, misses, stage), pool.replicas, least, most, within)
            if count is None:
                return None
            pool, least = replace(pool, replicas=count), count
        return pool

    def _holds(self, pool: Pool, misses: float, proven: bool, replicas: int) -> bool:
        return self.misses(replace(pool, replicas=replicas), proven=proven) <= misses

    def _replayed(self, pool: Pool, traffic: Traffic) -> ReplayedLoad:
        self._before_replay()
        replayed = replay(pool, headroom=True, traffic=traffic, may_give_up=True)
        span_s = np.array([0, replayed.duration_s])
        return ReplayedLoad(replayed.misses, tuple(float(part.over(span_s)[1][0]) for part in replayed.parts))


def fewest(
    holds: Callable[[int], bool], guess: int, least: int, most: int, within: float = 0.01
) -> int | None:
    """The fewest replicas from ``least`` to ``most`` that hold, to ``within`` that share, from a guess."""
    if least > most:
        return None
    failing, holding = least - 1, None
    count, stride = min(max(guess, least), most), max(guess // 8, 1)
    while holding is None or holding - failing > max(holding * within, 1):
        if holds(count):
            holding = count
        elif count == most:
            return None
        else:
            failing = count
        count = (
            min(count + stride, most)
            if holding is None
            else max(holding - stride, (failing + holding) // 2, failing + 1)
        )
        stride *= 2
    return holding
