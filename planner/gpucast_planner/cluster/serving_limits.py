"""The most traffic that a deployment holds within an SLO, by replay."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpucast_models.workloads.llm_serving.deployment import Deployment
from gpucast_models.workloads.llm_serving.simulator.replaying import Replay, Servers
from gpucast_models.workloads.llm_serving.simulator.step_table import StepTable
from gpucast_planner.simulation.replay import Served
from gpucast_planner.spec.slo import Slo
from gpucast_planner.spec.traffic import SteadyTraffic

# More replicas than this share their load little better.
_MOST_REPLAYED = 4
_PRECISION = 1.03
_LEAST_RPS, _MOST_RPS = 1e-3, 1e5


class Replayer:
    def __init__(
        self, deployment: Deployment, traffic: SteadyTraffic, slo: Slo, tell: Callable[[], None]
    ) -> None:
        self._steps, self._traffic, self._slo, self._tell = StepTable(deployment), traffic, slo, tell

    def served(self, replicas: int, rate_rps: float, slowdown: float = 1) -> Served:
        self._tell()
        replayed = min(replicas, _MOST_REPLAYED)
        traffic = replace(self._traffic, rate_rps=rate_rps * replayed / replicas)
        requests = traffic.requests()
        if (share := traffic.affordable_scale()) < 1:
            requests = requests.take(slice(max(round(share * len(requests)), 1000)))
        replay = Replay(Servers(self._steps, replayed, slowdown), requests)
        replay.simulation.run()
        return replay.outcome(Served)

    def holds(self, replicas: int, rate_rps: float, slowdown: float) -> bool:
        served = self.served(replicas, rate_rps, slowdown)
        return bool(1 - served.meets(self._slo).mean() <= self._slo.allowed_misses and not served.overloaded)

    def max_rate_rps(self, replicas: int, slowdown: float, guess_rps: float, stride: float = 1.1) -> float:
        """0 if even requests that come alone miss the SLO."""
        holding, failing, rate_rps = 0.0, math.inf, max(guess_rps, _LEAST_RPS)
        while failing > _PRECISION * holding and failing > _LEAST_RPS and holding < _MOST_RPS * replicas:
            if self.holds(replicas, rate_rps, slowdown):
                holding = rate_rps
            else:
                failing = rate_rps
            if holding and failing < math.inf:
                rate_rps = math.sqrt(holding * failing)
            else:
                rate_rps, stride = holding * stride if holding else failing / stride, min(stride**2, 4)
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
