"""One step of a plan: its time, power and memory, with the learned factors and corrections applied."""

from collections.abc import Mapping
from dataclasses import dataclass

from gpucast_data.schema.answers import Estimate, estimate_of
from gpucast_models.kernels.device import Device
from gpucast_models.kernels.predictor import KernelPredictor
from gpucast_models.workloads.llm_training.learned import LearnedTraining
from gpucast_models.workloads.llm_training.memory import fullest_parts_bytes
from gpucast_models.workloads.llm_training.plan import TrainingPlan
from gpucast_models.workloads.llm_training.terms import Counted, count
from gpucast_models.workloads.llm_training.timing import step_parts_ms

_BUSY = ("matmul", "attention", "other_kernels")
# A GPU that waits on a collective or on its host keeps its clocks up. A judgement, as a share of its range.
_WAITING_POWER = 0.15
_COUNTED_EXACTLY = ("weights", "gradients", "optimizer")


@dataclass(frozen=True, kw_only=True)
class TrainingStep:
    device: Device
    counted: Counted
    parts_ms: dict[str, float]
    power_w: Estimate
    speed_of_light_ms: float

    @property
    def runtime_ms(self) -> float:
        return sum(self.parts_ms.values())


def step_of(plan: TrainingPlan, predictor: KernelPredictor, learned: LearnedTraining) -> TrainingStep:
    job, gpu = plan.job, plan.gpu
    device = Device(
        predictor=predictor, gpu=gpu, power_limit_w=job.power_limit_w, sm_clock_mhz=job.sm_clock_mhz
    )
    counted = count(plan, device)
    parts = step_parts_ms(counted.terms, learned.time_factors(plan))
    total_ms = sum(parts.values())
    least_ms = counted.model_flops / job.gpus / counted.peak_flops_per_ms
    own = learned.corrections(plan)
    scale = max(own.factor("runtime_ms"), least_ms / total_ms)
    busy = sum(parts[name] for name in _BUSY) / total_ms
    waiting_w = gpu.idle_w + _WAITING_POWER * (gpu.limit_w - gpu.idle_w)
    # The ends allow for waiting at idle, and at the power of the kernels.
    waits_w = (min(waiting_w, counted.busy_power_w[0]), gpu.idle_w, counted.busy_power_w[0])
    factor, limit_w = own.factor("power_w"), gpu.limit_under(job.power_limit_w)
    return TrainingStep(
        device=device,
        counted=counted,
        parts_ms={name: float(part * scale) for name, part in parts.items()},
        power_w=estimate_of(
            float(min(max(factor * (busy * working + (1 - busy) * waiting), gpu.idle_w), limit_w))
            for working, waiting in zip(counted.busy_power_w, waits_w, strict=True)
        ),
        speed_of_light_ms=least_ms,
    )


def memory_of(plan: TrainingPlan, learned: LearnedTraining) -> dict[str, int]:
    """The fullest GPU's bytes by part. A correction falls on the parts that are not counted exactly."""
    parts = fullest_parts_bytes(plan, learned.memory_factors(plan))
    total, exact = sum(parts.values()), exact_bytes(parts)
    scale = max(0, (learned.corrections(plan).factor("memory_bytes") * total - exact) / (total - exact))
    return {name: int(part * (1 if name in _COUNTED_EXACTLY else scale)) for name, part in parts.items()}


def exact_bytes(parts: Mapping[str, float]) -> float:
    return sum(parts[name] for name in _COUNTED_EXACTLY)
