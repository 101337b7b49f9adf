"""Measured serving runs side by side, as training and calibration fit an Engine's numbers to them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar

import numpy as np

from gpucast_data.queries.parsing import parse_as
from gpucast_data.schema.errors import InputError
from gpucast_data.stores.runs import Run
from gpucast_data.workloads.llm_inference import LlmInference
from gpucast_models.kernels.predictor import KernelPredictor
from gpucast_models.stats.arrays import Floats, Ints, Mask
from gpucast_models.stats.calibrator import Formula, Target
from gpucast_models.workloads.calibrator import Calibrator, CostedRun
from gpucast_models.workloads.llm_serving import step_time
from gpucast_models.workloads.llm_serving.deployment import Deployment
from gpucast_models.workloads.llm_serving.learned import Identity, LearnedServing, engine_of, shifted
from gpucast_models.workloads.llm_serving.loads import mean_power_w, scheduled
from gpucast_models.workloads.llm_serving.schedule import Load, shapes_of, timing
from gpucast_models.workloads.llm_serving.step_time import KERNEL_FACTORS, POWER_FACTORS, Steps

TIMINGS = ("ttft_ms", "tpot_ms", "output_tokens_per_s", "runtime_ms")
READINGS = (*TIMINGS, "power_w")

_Record = TypeVar("_Record", Load, Steps)


@dataclass(frozen=True)
class Prepared:
    """One run, with its kernels costed."""

    deployment: Deployment
    load: Load
    steps: Steps
    measured: list[float]


def prepare(predictor: KernelPredictor, learned: LearnedServing | None, run: Run) -> Prepared:
    asked = parse_as("llm_inference", LlmInference, run.query)
    deployment = Deployment(predictor, asked.gpu, asked.workload, learned, ran=True)
    readings, decoding = dict(run.readings), None
    if asked.workload.prefill:
        # The rest of its readings are the two pools' together, which only the simulator gives.
        readings = {name: value for name, value in readings.items() if name == "tpot_ms"}
        if readings and "ttft_ms" in run.readings and not asked.workload.rate_rps:
            decode_ms = readings["tpot_ms"] * (asked.workload.output_tokens - 1)
            decoding = max(asked.workload.concurrency * decode_ms / (decode_ms + run.readings["ttft_ms"]), 1)
    load, _, steps = scheduled(deployment, asked.workload, decoding)
    if asked.workload.power_limit_w or asked.workload.sm_clock_mhz:
        steps, _ = deployment.costed(steps)
        # What is learned is the draw with no cap.
        readings.pop("power_w", None)
    return Prepared(deployment, load, steps, [readings.get(name, np.nan) for name in READINGS])


@dataclass(frozen=True)
class Sample:
    identities: list[Identity]
    load: Load
    steps: Steps
    measured: Floats
    """Logarithms, with a row for each of READINGS and NaN where there is none."""

    @classmethod
    def of(cls, runs: Sequence[Prepared]) -> "Sample":
        return cls(
            [run.deployment.identity for run in runs],
            _each(Load, lambda name: np.array([getattr(run.load, name) for run in runs], dtype=float)),
            _each(Steps, lambda name: np.stack([getattr(run.steps, name) for run in runs], axis=1)),
            np.log([run.measured for run in runs]).T,
        )

    def __len__(self) -> int:
        return len(self.identities)

    def rows(self, chosen: Mask | Ints) -> "Sample":
        at = np.arange(len(self))[chosen]
        return Sample(
            [self.identities[row] for row in at],
            _each(Load, lambda name: getattr(self.load, name)[at]),
            _each(Steps, lambda name: getattr(self.steps, name)[:, at]),
            self.measured[:, at],
        )

    def logs_from(self, logs_of: Callable[[Identity], Floats]) -> Floats:
        """An Engine's logarithms, with a column for each run."""
        distinct = {identity: logs_of(identity) for identity in set(self.identities)}
        return np.array([distinct[identity] for identity in self.identities]).T

    def errors(self, logs: Floats) -> Floats:
        """log(measured / predicted), shaped as ``measured``."""
        return np.asarray(self.measured - np.log(self.predicted(logs)))

    def predicted(self, logs: Floats) -> Floats:
        """A row for each of READINGS, from an Engine's logarithms for each run."""
        numbers = engine_of(logs)
        time_ms = step_time.step_ms(self.steps, numbers)
        timed = timing(self.load, shapes_of(self.load), time_ms, numbers)
        power_w = mean_power_w(timed.steps, time_ms, step_time.power_w(self.steps, numbers, time_ms))
        return np.array([*(getattr(timed, name) for name in TIMINGS), power_w])


def _each(kind: type[_Record], value: Callable[[str], Any]) -> _Record:
    return kind(**{field.name: value(field.name) for field in fields(kind)})


def _cost(predictor: KernelPredictor, run: Run) -> CostedRun[Prepared]:
    prepared = prepare(predictor, None, run)
    deployment, load = prepared.deployment, prepared.load
    readings = {name: it for name, it in zip(READINGS, prepared.measured, strict=True) if not math.isnan(it)}
    if not readings:
        message = f"A run needs one of {', '.join(READINGS)} (power_w with no cap, tpot_ms with prefill)."
        raise InputError("tpot_ms", message, "missing_field")
    if not deployment.max_concurrency(load.input_tokens + load.output_tokens):
        message = (
            "The model does not fit as described, so it cannot have run so. Check tp, dtype and the GPU."
        )
        raise InputError("tp", message)
    least_ms = prepared.steps.least_ms[0] / deployment.tokens_per_step
    if readings.get("tpot_ms", math.inf) < least_ms:
        raise InputError(
            "tpot_ms",
            f"A TPOT of {readings['tpot_ms']:.3g} ms is under the speed of light, {least_ms:.3g} ms. "
            "Check tp, dtype, the GPU and speculative decoding.",
        )
    return CostedRun(
        subject=f"{deployment.model.name or deployment.model.model_type} on {deployment.gpu.name}",
        place=deployment.place(load.mean_context, load.running),
        readings=readings,
        costs=prepared,
    )


def _formula(runs: Sequence[Prepared]) -> Formula:
    sample, logs = Sample.of(runs), np.log([run.deployment.engine for run in runs]).T
    return lambda shifts: dict(zip(READINGS, sample.predicted(shifted(logs, shifts)), strict=True))


_HOST_AND_QUEUE = (
    "step_ms sequence_ms layer_ms routing_ms exchange_ms launch_ms request_ms contention_ms waited_steps "
    "collisions admission_ms"
)
_RUNTIME = Target(
    noise={"tpot_ms": 0.02, "runtime_ms": 0.04, "output_tokens_per_s": 0.06, "ttft_ms": 0.12},
    spreads=dict.fromkeys(("overall", "opening_queue", *KERNEL_FACTORS), 0.12)
    | dict.fromkeys(_HOST_AND_QUEUE.split(), 0.55)
    # A short benchmark's cold start can take seconds, and must not be taken for the steady state's.
    | {"cold_ms": 2.0},
)
_POWER = Target(noise={"power_w": 0.02}, spreads=dict.fromkeys(POWER_FACTORS, 0.3))
CALIBRATOR = Calibrator(cost=_cost, targets={"runtime": _RUNTIME, "power": _POWER}, formula=_formula)
