"""How much longer each job of a history takes on another type of GPU, or under a power cap."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gpucast_data.gpus import Gpu
from gpucast_data.io.formatting import MIB
from gpucast_data.kernels.base import Call
from gpucast_data.kernels.gemm import Gemm
from gpucast_data.readers.cluster.inventory import known_gpu
from gpucast_data.schema.answers import ENDS, Estimate, estimate_of, scaled
from gpucast_data.schema.errors import InputError, shown
from gpucast_data.workloads.job import WatchedRun, watched_job
from gpucast_models.kernels.device import Device
from gpucast_models.predictor import Predictor
from gpucast_planner.cluster.forecast_answers import SpeedBasis
from gpucast_planner.cluster.forecast_options import WhatifOptions, listed
from gpucast_planner.cluster.replay_nodes import types_meant
from gpucast_planner.ranking.candidates import Candidate, read_workload
from gpucast_planner.ranking.outcomes import Refused
from gpucast_planner.ranking.ranker import outcomes_of

SAME = estimate_of((1.0, 1.0, 1.0))
# GPUs that are sold as of one size differ by this much.
_SAME_MEMORY = 0.95
_HUNGRY_KERNEL = Gemm(m=8192, n=8192, k=8192)
_UNMEASURED = -1


class JobKind(NamedTuple):
    """All that a job's speed elsewhere depends on. Readings are rounded, so that there are few kinds."""

    gpu: str
    profile: str
    busy_percent: int
    power_w: int
    memory_gib: int


class Move(NamedTuple):
    slowdown: Estimate
    basis: SpeedBasis
    fits: bool | None
    """None if the GPU has less memory than the job's own, and the job's need is unknown."""


def job_kinds(jobs: pd.DataFrame, usage: pd.DataFrame, patterns: Collection[str]) -> list[JobKind]:
    """``usage`` has the jobs' readings."""
    profiles = {
        name: next((pattern for pattern in patterns if fnmatchcase(name, pattern.replace("[", "[[]"))), "")
        for name in jobs.name.unique()
    }
    if unused := set(patterns) - set(profiles.values()):
        raise InputError("profiles", f"No job that ran on a GPU is named {shown(min(unused))}.")
    readings = (
        (usage.utilisation.clip(0, 1) * 20).round() * 5,
        (usage.power_w / 25).round() * 25,
        np.ceil(usage.peak_memory_mib / 1024),
    )
    columns = (pd.Series(column).fillna(_UNMEASURED).astype(int) for column in readings)
    return list(map(JobKind, jobs.gpu, (profiles[name] for name in jobs.name), *columns))


class JobSpeeds:
    def __init__(self, predictor: Predictor, options: WhatifOptions, types: Collection[str]) -> None:
        self._predictor, self._cap_w = predictor, options.power_limit_w
        self._profiles = {name: _workload(name, value) for name, value in (options.profiles or {}).items()}
        self._given = dict(_given_speeds(options.speed, types))
        self._outcomes: dict[tuple[object, ...], tuple[Estimate, bool] | InputError] = {}
        self._capped: dict[str, float] = {}

    def can_tell(self, from_gpu: str, to_gpu: str) -> bool:
        return to_gpu in self._given or bool(known_gpu(from_gpu) and known_gpu(to_gpu))

    def move(self, kind: JobKind, to_gpu: str) -> Move:
        """Without the cap."""
        own, other = known_gpu(kind.gpu), known_gpu(to_gpu)
        basis: SpeedBasis = "profile" if kind.profile else "metrics" if kind.busy_percent >= 0 else "ratio"
        if kind.gpu == to_gpu:
            return Move(SAME, basis, True)
        fits = _fits(kind, own, other)
        if to_gpu in self._given and not (kind.profile and own and other):
            return Move(estimate_of([1 / self._given[to_gpu]] * 3), "given", fits)
        if not own or not other:
            unknown = to_gpu if own else kind.gpu
            named = f"gpucast does not know the GPU {shown(unknown)}" if unknown else "The GPUs have no type"
            message = f"{named}, so it cannot tell the speed on {to_gpu or 'them'}. Give gpu, or speed."
            raise InputError("gpu", message, "unknown_gpu")
        there = self._predicted(kind, own, other)
        if not kind.profile and not isinstance(there, InputError):
            return Move(there[0], basis, fits)
        if isinstance(here := self._predicted(kind, own, own), InputError):
            raise here.about(f"The profile of {shown(kind.profile)}", "profiles")
        if isinstance(there, InputError):
            return Move(SAME, basis, False)
        return Move(_ratio(there[0], here[0]), basis, there[1])

    def capped(self, kind: JobKind, on_gpu: str) -> Estimate:
        """From none at all to a large GEMM's slowdown, while the job keeps the GPU busy."""
        if not self._cap_w or not (gpu := known_gpu(on_gpu)):
            return SAME
        if on_gpu not in self._capped:
            self._capped[on_gpu] = self._gemm_slowdown(gpu)
        busy = 1 if kind.busy_percent < 0 else kind.busy_percent / 100
        most = 1 + busy * (self._capped[on_gpu] - 1)
        share = 0.5
        if kind.power_w >= 0 and busy and most > 1 and (own := known_gpu(kind.gpu)):
            load = (kind.power_w - own.idle_w) / busy / (own.limit_w - own.idle_w)
            busy_w = gpu.idle_w + load * (gpu.limit_w - gpu.idle_w)
            share = min(max((busy_w - self._cap_w) / (gpu.limit_w - self._cap_w), 0), 1)
        return estimate_of((most**share, 1.0, most))

    def of_all(self, hours: Mapping[JobKind, float], base_gpu: str, gpu: str) -> Estimate:
        """How many hours of ``gpu`` this work takes for each that it takes of ``base_gpu``, with no cap."""
        if gpu == base_gpu:
            return SAME
        there, base = (
            _mean(hours, [self.move(kind, on).slowdown for kind in hours]) for on in (gpu, base_gpu)
        )
        return scaled(there, 1 / base["value"])

    def all_capped(self, hours: Mapping[JobKind, float], gpu: str) -> Estimate:
        return _mean(hours, [self.capped(kind, gpu) for kind in hours])

    def _gemm_slowdown(self, gpu: Gpu) -> float:
        if (self._cap_w or math.inf) >= gpu.limit_w:
            return 1
        call = Call(_HUNGRY_KERNEL, next(filter(gpu.peak_tflops.get, ("bf16", "fp16", "fp32"))))
        capped_ms, free_ms = (
            Device(predictor=self._predictor, gpu=gpu, power_limit_w=cap_w).costs([call]).total("runtime_ms")
            for cap_w in (self._cap_w, None)
        )
        return max(float(capped_ms / free_ms), 1)

    def _predicted(self, kind: JobKind, own: Gpu, gpu: Gpu) -> tuple[Estimate, bool] | InputError:
        """The runtime and whether it fits. A job with no profile is a watched run of 1 ms on its own GPU."""
        key = (kind.profile, gpu.name) if kind.profile else (own.name, kind.busy_percent, gpu.name)
        if key not in self._outcomes:
            busy = None if kind.busy_percent < 0 else kind.busy_percent / 100
            run = WatchedRun(gpu=own.name, runtime_ms=1, memory_bytes=0, utilization=busy)
            trial = (
                self._profiles[kind.profile] if kind.profile else watched_job(run),
                Candidate(gpu=gpu.name),
            )
            (outcome,) = outcomes_of([trial], self._predictor.prices, self._predictor.predict_many)
            self._outcomes[key] = (
                outcome.error if isinstance(outcome, Refused) else (outcome.runtime_ms, not outcome.obstacle)
            )
        return self._outcomes[key]


def _mean(hours: Mapping[JobKind, float], slowdowns: Sequence[Estimate]) -> Estimate:
    # Even a history with no hours has a mix of jobs.
    weights = np.array(list(hours.values())) + 1e-9
    ends = [(it["value"], it["low"], it["high"]) for it in slowdowns]
    return estimate_of(np.average(ends, axis=0, weights=weights).tolist())


def _fits(kind: JobKind, own: Gpu | None, other: Gpu | None) -> bool | None:
    if not own or not other or other.memory_bytes >= _SAME_MEMORY * own.memory_bytes:
        return True
    return None if kind.memory_gib < 0 else kind.memory_gib * 1024 * MIB <= other.memory_bytes


def _ratio(there: Estimate, here: Estimate) -> Estimate:
    """The two predictions are taken to err independently."""
    value = there["value"] / here["value"]
    down, up = (
        math.hypot(math.log(one / there["value"]), math.log(other / here["value"]))
        for one, other in ((there["low"], here["high"]), (there["high"], here["low"]))
    )
    return estimate_of((value, value * math.exp(-down), value * math.exp(up)))


def product(one: Estimate, other: Estimate) -> Estimate:
    return estimate_of(one[end] * other[end] for end in ENDS)


def _workload(name: str, value: object) -> Mapping[str, Any]:
    try:
        return read_workload(value)
    except InputError as error:
        raise error.about(f"The profile of {shown(name)}", "profiles") from error


def _given_speeds(text: str, types: Collection[str]) -> Iterator[tuple[str, float]]:
    for part in listed(text):
        name, _, number = part.rpartition("=")
        speed = float(pd.to_numeric(number.strip().removesuffix("x"), errors="coerce"))
        meant = types_meant(name.strip(), types) if name.strip() else []
        if not meant or not 0.01 <= speed <= 100:
            message = "speed takes a type of the changed cluster and a ratio from 0.01 to 100, like h100=1.8"
            raise InputError("speed", f"{message}, got {shown(part)}.")
        yield from ((gpu, speed) for gpu in meant)
