"""The most traffic that a deployment holds within an SLO, by replay."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpucast_models.workloads.llm_serving.deployment import Deployment
from gpucast_planner.simulation.replay import Served, serve
from gpucast_planner.simulation.replica_options import Option
from gpucast_planner.spec.slo import Slo
from gpucast_planner.spec.traffic import SteadyTraffic

# More replicas than this share their load little better.
_MOST_REPLAYED = 4
_FEWEST_REQUESTS = 1000
_LEAST_RPS, _MOST_RPS = 1e-3, 1e5


class Replayer:
    def __init__(
        self, deployment: Deployment, traffic: SteadyTraffic, slo: Slo, tell: Callable[[], None]
    ) -> None:
        self._option = Option.unpriced(deployment)
        self._traffic, self._slo, self._tell = traffic, slo, tell

    def served(
        self, replicas: int, rate_rps: float, slowdown: float = 1, *, may_give_up: bool = False
    ) -> Served:
        self._tell()
        replayed = min(replicas, _MOST_REPLAYED)
        traffic = replace(self._traffic, rate_rps=rate_rps * replayed / replicas)
        requests = traffic.requests()
        if (share := traffic.affordable_scale()) < 1:
            requests = requests.take(slice(max(round(share * len(requests)), _FEWEST_REQUESTS)))

        def is_lost(so_far: Served) -> bool:
            return so_far.known_misses(self._slo) > self._slo.allowed_misses * len(requests)

        return serve(
            self._option, replayed, requests, slowdown=slowdown, is_lost=is_lost if may_give_up else None
        )

    def holds(self, replicas: int, rate_rps: float, slowdown: float) -> bool:
        served = self.served(replicas, rate_rps, slowdown, may_give_up=True)
        return bool(1 - served.meets(self._slo).mean() <= self._slo.allowed_misses and not served.overloaded)

    def max_rate_rps(
        self, replicas: int, slowdown: float, guess_rps: float, stride: float, within: float
    ) -> float:
        """To ``within`` a factor, striding out from a guess. 0 if requests that come alone miss the SLO."""
        holding, failing, rate_rps = 0.0, math.inf, max(guess_rps, _LEAST_RPS)
        while failing > within * holding and failing > _LEAST_RPS and holding < _MOST_RPS * replicas:
            if self.holds(replicas, rate_rps, slowdown):
                holding = rate_rps
            else:
                failing = rate_rps
            if holding and failing < math.inf:
                rate_rps = math.sqrt(holding * failing)
            else:
                rate_rps = holding * stride if holding else failing / stride
                stride = min(stride**2, 2) if holding else stride**2
        return holding

    def fewest_replicas(self, rate_rps: float, slowdown: float, each_rps: float) -> int | None:
        """``each_rps`` is about what one holds. Fewer replicas share their load worse, so replay decides."""
        replicas = math.ceil(rate_rps / each_rps)
        for _ in range(8):
            if self.holds(replicas, rate_rps, slowdown):
                return replicas
            replicas = math.ceil(1.05 * replicas)
        return None

    def running(self, replicas: int, rate_rps: float) -> float:
        """The mean number of requests on a replica, by Little's law."""
        served = self.served(replicas, rate_rps)
        return rate_rps / replicas * finite_mean(served.finish_s - served.requests.arrival_s)


def finite_mean(values: np.typing.NDArray[np.float64]) -> float:
    return float(values[np.isfinite(values)].sum() / max(np.isfinite(values).sum(), 1))
