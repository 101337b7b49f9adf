"""A whole run over a budget of tokens, with the time lost to checkpoints and failures."""

import math
from dataclasses import dataclass

from gpucast_data.io.periods import HOUR_MS, HOUR_S
from gpucast_data.schema.answers import ENDS, Answer, estimate_of, scaled
from gpucast_data.schema.errors import InputError
from gpucast_models.workloads.llm_training.answer import TrainingBudget
from gpucast_models.workloads.llm_training.memory import optimizer_bytes
from gpucast_models.workloads.llm_training.plan import TrainingPlan

_GPUS_FOR_EACH_GB_S = 8
# Beyond e to this power, a run would hardly ever reach its next checkpoint.
_HOPELESS = 10
_J_PER_KWH = 3.6e6


@dataclass(frozen=True, kw_only=True)
class Interruptions:
    """The three shares add up to 1, over the run's wall time."""

    checkpoint_bytes: int
    checkpoint_gb_s: float
    interval_s: float
    between_failures_s: float
    training_share: float
    checkpoint_share: float
    failure_share: float


def interruptions(plan: TrainingPlan, step_s: float) -> Interruptions:
    """Daly's expected time, for failures that come at random and checkpoints that pause training."""
    job = plan.job
    checkpoint_bytes = plan.trained_parameters * (plan.trained_bytes + optimizer_bytes(plan))
    rate_gb_s = job.checkpoint_gb_s or max(1, job.gpus / _GPUS_FOR_EACH_GB_S)
    write_s = checkpoint_bytes / (rate_gb_s * 1e9)
    failure_s = HOUR_S * job.gpu_mtbf_hours / job.gpus
    restart_s = 60 * job.restart_minutes
    # Young's interval balances writing against the work that a failure loses.
    wanted_s = 60 * job.checkpoint_minutes if job.checkpoint_minutes else math.sqrt(2 * write_s * failure_s)
    interval_s = max(wanted_s, step_s)
    if (interval_s + write_s + restart_s) / failure_s > _HOPELESS:
        raise InputError(
            "gpu_mtbf_hours",
            f"The job would fail every {failure_s / 60:.3g} minutes, long before it could restart, train and "
            "write a checkpoint. Raise gpu_mtbf_hours or checkpoint_gb_s, or lower checkpoint_minutes.",
        )
    wall_s = failure_s * math.exp(restart_s / failure_s) * math.expm1((interval_s + write_s) / failure_s)
    return Interruptions(
        checkpoint_bytes=checkpoint_bytes,
        checkpoint_gb_s=rate_gb_s,
        interval_s=interval_s,
        between_failures_s=failure_s,
        training_share=interval_s / wall_s,
        checkpoint_share=write_s / wall_s,
        failure_share=1 - (interval_s + write_s) / wall_s,
    )


def budget_of(
    plan: TrainingPlan, lost: Interruptions, step: Answer, usd_per_ms: float | None
) -> TrainingBudget:
    job = plan.job
    steps = job.steps
    wall_ms = scaled(step["runtime_ms"], steps / lost.training_share)
    days = scaled(wall_ms, 1 / (24 * HOUR_MS))
    # GPUs idle while they write and restart. Work that is done again draws its power again.
    restart_share = min(lost.failure_share, 60 * job.restart_minutes / lost.between_failures_s)
    idle_share = lost.checkpoint_share + restart_share
    step_j = estimate_of(
        (1 - idle_share) * step["energy_j"][end]
        + idle_share * plan.gpu.idle_w * step["runtime_ms"][end] / 1e3
        for end in ENDS
    )
    return {
        "steps": steps,
        "days": days,
        "gpu_hours": scaled(wall_ms, job.gpus / HOUR_MS),
        "energy_kwh": scaled(step_j, steps / lost.training_share * job.gpus / _J_PER_KWH),
        "usd": scaled(wall_ms, usd_per_ms) if usd_per_ms else None,
        "checkpoint_days": days["value"] * lost.checkpoint_share,
        "failure_days": days["value"] * lost.failure_share,
        "failures": wall_ms["value"] / 1e3 / lost.between_failures_s,
        "checkpoint_minutes": lost.interval_s / 60,
    }
