"""A traced model's replica: the host prepares requests, and the GPU takes those ready as a batch."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from gpucast_data.gpus import Gpu
from gpucast_models.stats.arrays import Floats
from gpucast_models.workloads.llm_serving.deployment import Deployment
from gpucast_models.workloads.torch.answer import ModuleAnswer
from gpucast_planner.answers.plans import BatchedServing, ReplicaSettings
from gpucast_planner.simulation.replica_options import Option
from gpucast_planner.spec.slo import Slo, headroom
from gpucast_planner.spec.traced import Batching

BATCHING_ASSUMPTION = (
    "A traced model's replicas take requests in turn, and all requests have the traced shapes. The host's "
    "cores prepare them while the GPU runs one batch at a time, of those that are ready."
)
# Of its throughput, what a replica takes in a first guess.
_COMFORTABLE_SHARE = 0.85

_End = Literal["value", "high"]


@dataclass(frozen=True)
class BatchCost:
    """One batch through all the stages."""

    requests: int
    stages: Sequence[ModuleAnswer]
    repeats: Sequence[int]

    def time_ms(self, end: _End = "value") -> float:
        return sum(self._stages_ms(end))

    @property
    def rate_rps(self) -> float:
        return 1000 * self.requests / self.time_ms()

    @property
    def energy_j(self) -> float:
        return float(np.dot(self._stages_ms("value"), [it["power_w"]["value"] for it in self.stages])) / 1000

    @property
    def longest(self) -> ModuleAnswer:
        return self.stages[int(np.argmax(self._stages_ms("value")))]

    @property
    def memory_bytes(self) -> float:
        """At the top of its interval. Every stage's weights stay on the GPU, and the rest is reused."""
        weights = [it["memory_breakdown"]["weights"] for it in self.stages]
        rest = (it["memory_bytes"]["high"] - own for it, own in zip(self.stages, weights, strict=True))
        return sum(weights) + max(rest)

    def _stages_ms(self, end: _End) -> list[float]:
        return [n * it["runtime_ms"][end] for it, n in zip(self.stages, self.repeats, strict=True)]


@dataclass(frozen=True, kw_only=True, eq=False)
class BatchedOption(Option):
    """One GPU with its host. It has no ``deployment``, which is an LLM engine's."""

    deployment: Deployment = field(init=False, repr=False)
    card: Gpu
    settings: Batching
    costs: Sequence[BatchCost]
    """By size. Between two, a batch's cost is interpolated, and below the first it is padded."""
    host_ms: float

    @property
    def gpu(self) -> Gpu:
        return self.card

    @property
    def gpus(self) -> int:
        return 1

    @property
    def limit_w(self) -> float:
        return self.gpu.limit_under(self.settings.power_limit_w)

    @property
    def max_batch(self) -> int:
        return self.settings.max_batch or self.costs[-1].requests

    @property
    def layout_words(self) -> str:
        return f"batches of up to {self.max_batch}"

    @cached_property
    def headroom(self) -> float:
        cost = self.costs[-1]
        return headroom(math.log(cost.time_ms("high") / cost.time_ms()), self.confidence)

    @cached_property
    def batch_ms(self) -> Floats:
        """For each size from 0 to ``max_batch``."""
        return self._by_size([cost.time_ms() for cost in self.costs])

    @property
    def gpu_rps(self) -> float:
        return float(1000 * self.max_batch / self.batch_ms[-1])

    @property
    def host_rps(self) -> float:
        return 1000 * self.settings.host_cores / (self.host_ms or 1e-9)

    def alone_ms(self, slowdown: float) -> float:
        waited_ms = self.settings.max_wait_ms * (self.max_batch > 1)
        return float(slowdown * (self.host_ms + self.batch_ms[1]) + waited_ms)

    def rates_rps(self, slo: Slo, slowdown: float) -> tuple[float, float]:
        """A guess within the SLO, where a request waits for one batch and joins the next, and the most."""
        most_rps = min(self.gpu_rps, self.host_rps) / slowdown
        within = slowdown * (self.host_ms + 2 * self.batch_ms) <= slo.limits_ms[0]
        best_rps = (within * 1000 * np.arange(self.max_batch + 1) / self.batch_ms).max() / slowdown
        return _COMFORTABLE_SHARE * min(best_rps, most_rps) or most_rps / 4, most_rps

    def run(self, arrival_s: Floats, slowdown: float) -> tuple[Floats, Floats]:
        """When each of one replica's requests ends, and its history, as an LLM replica's."""
        ready_s = _prepared(arrival_s, self.settings.host_cores, slowdown * self.host_ms / 1000).tolist()
        batch_s, wait_s = (slowdown * self.batch_ms / 1000).tolist(), self.settings.max_wait_ms / 1000
        most, count, first, free_s = self.max_batch, len(ready_s), 0, 0.0
        starts_s, sizes = [], []
        while first < count:
            full_s = ready_s[first + most - 1] if first + most <= count else math.inf
            start_s = max(free_s, min(ready_s[first] + wait_s, full_s))
            size = bisect_right(ready_s, start_s, first, min(first + most, count)) - first
            starts_s.append(start_s)
            sizes.append(size)
            first, free_s = first + size, start_s + batch_s[size]
        busy_s, energy_j = np.take(batch_s, sizes), slowdown * self._above_idle_j[sizes]
        ends = np.column_stack([starts_s + busy_s, busy_s.cumsum(), energy_j.cumsum()])
        starts = ends - np.column_stack([busy_s, busy_s, energy_j])
        return np.repeat(ends[:, 0], sizes), np.hstack([starts, ends]).reshape(-1, 3)

    def to_json(self) -> ReplicaSettings:
        return {
            "gpu": self.gpu.name,
            "gpus_per_replica": 1,
            "tp": 1,
            "pp": 1,
            "dp": 1,
            "ep": 1,
            "backend": "torch",
            "power_limit_w": self.settings.power_limit_w,
            "dtype": self.costs[-1].longest["dtype"],
            "kv_dtype": "none",
            "max_batched_tokens": 0,
            "speculative_tokens": 0,
            "balanced_experts": False,
        }

    def batching_json(self) -> BatchedServing:
        return {
            "max_batch": self.max_batch,
            "max_wait_ms": self.settings.max_wait_ms,
            "host_cores": self.settings.host_cores,
            "host_ms": self.host_ms,
            "single_ms": float(self.batch_ms[1]),
            "full_batch_ms": float(self.batch_ms[-1]),
            "max_rate_rps": min(self.gpu_rps, self.host_rps),
            "memory_bytes": self.costs[-1].memory_bytes,
        }

    @cached_property
    def _above_idle_j(self) -> Floats:
        return self._by_size([it.energy_j - self.gpu.idle_w * it.time_ms() / 1000 for it in self.costs])

    def _by_size(self, values: Sequence[float]) -> Floats:
        return np.interp(np.arange(self.max_batch + 1), [cost.requests for cost in self.costs], values)


def _prepared(arrival_s: Floats, cores: int, each_s: float) -> Floats:
    """As all take equally long, a request follows the one that came ``cores`` before it."""
    rounds = np.pad(arrival_s, (0, -len(arrival_s) % cores)).reshape(-1, cores)
    earlier_s = each_s * np.arange(len(rounds))[:, None]
    ready_s: Floats = np.maximum.accumulate(rounds - earlier_s, axis=0) + earlier_s + each_s
    return ready_s.ravel()[: len(arrival_s)]
