"""Predict an ``llm_training`` query: one step's time and memory, and what a whole run costs."""

from collections.abc import Mapping

from gpucast_data.io.formatting import gib
from gpucast_data.io.periods import HOUR_MS
from gpucast_data.queries.parsing import Asked
from gpucast_data.schema.answers import Estimate, divided_by, scaled
from gpucast_data.schema.notices import Notice
from gpucast_data.workloads.llm_training import LlmTraining
from gpucast_models.kernels.device import common_answer, spread
from gpucast_models.kernels.predictor import KernelPredictor
from gpucast_models.workloads.llm_training.advice import overflowing_part, smallest_change
from gpucast_models.workloads.llm_training.answer import LlmTrainingAnswer, TrainingOverflow
from gpucast_models.workloads.llm_training.budget import budget_of, interruptions
from gpucast_models.workloads.llm_training.learned import LearnedTraining
from gpucast_models.workloads.llm_training.memory import host_bytes
from gpucast_models.workloads.llm_training.plan import TrainingPlan, plan_for
from gpucast_models.workloads.llm_training.step import TrainingStep, exact_bytes, memory_of, step_of
from gpucast_models.workloads.llm_training.uncertainty import assumptions, trust_in


def predict(predictor: KernelPredictor, asked: Asked[LlmTraining]) -> LlmTrainingAnswer:
    learned = LearnedTraining(predictor)
    job, gpu = asked.workload, asked.gpu
    plan = plan_for(job, gpu, local=predictor.local)
    step, parts = step_of(plan, predictor, learned), memory_of(plan, learned)
    trust = trust_in(plan, learned, step.counted)
    runtime_ms = spread(step.runtime_ms, trust.runtime, least=step.speed_of_light_ms)
    memory_bytes = spread(sum(parts.values()), trust.memory, least=exact_bytes(parts))
    overflow = _overflow(plan, parts, learned)
    price = predictor.prices.of(gpu, job.usd_per_gpu_hour)
    usd_per_ms = price.usd_per_gpu_hour * job.gpus / HOUR_MS if price else None
    lost = interruptions(plan, step.runtime_ms / 1e3) if job.steps else None
    common = common_answer(
        step.device,
        op=asked.op,
        dtype=plan.dtype,
        backend=None,
        runtime_ms=runtime_ms,
        power_w=step.power_w,
        memory_bytes=memory_bytes,
        flops=step.counted.model_flops,
        speed_of_light_ms=step.speed_of_light_ms,
        bound=_bound(step),
        fits=overflow is None,
        basis=trust.basis,
        warnings=[
            *asked.warnings,
            *plan.model.warnings,
            *_memory_warnings(plan, memory_bytes, overflow),
            *trust.warnings,
            *predictor.prices.notices(gpu, job.usd_per_gpu_hour),
        ],
    )
    tokens = job.sequences * job.seq_len
    return {
        **common,
        "model": plan.model.name,
        "framework": plan.framework,
        "gpus": job.gpus,
        "dp": job.dp,
        "global_batch": job.sequences,
        "parameters": plan.model.parameters,
        "active_parameters": plan.model.active_parameters,
        "trained_parameters": plan.trained_parameters,
        "tokens_per_s": divided_by(1e3 * tokens, runtime_ms),
        "mfu": divided_by(step.speed_of_light_ms, runtime_ms),
        "time_breakdown": step.parts_ms,
        "memory_breakdown": parts,
        "host_memory_bytes": host_bytes(plan),
        "overflow": overflow,
        "price": price.to_json() if price else None,
        "usd_per_million_tokens": scaled(runtime_ms, usd_per_ms * 1e6 / tokens) if usd_per_ms else None,
        "budget": budget_of(plan, lost, common, usd_per_ms) if lost else None,
        "assumptions": list(assumptions(plan, lost)),
    }


def _bound(step: TrainingStep) -> str:
    parts = step.parts_ms
    limits = {
        "compute": parts["matmul"] + parts["attention"],
        "memory": parts["other_kernels"] + parts["optimizer"],
        "network": parts["communication"],
        "launch": parts["host"],
    }
    return max(limits, key=limits.__getitem__)


def _overflow(
    plan: TrainingPlan, parts: Mapping[str, int], learned: LearnedTraining
) -> TrainingOverflow | None:
    excess_bytes = sum(parts.values()) - plan.gpu.memory_bytes
    if excess_bytes <= 0:
        return None
    return {
        "part": overflowing_part(parts, plan.gpu.memory_bytes),
        "excess_bytes": excess_bytes,
        "change": smallest_change(plan, lambda changed: sum(memory_of(changed, learned).values())),
    }


def _memory_warnings(
    plan: TrainingPlan, memory_bytes: Estimate, overflow: TrainingOverflow | None
) -> list[Notice]:
    capacity = plan.gpu.memory_bytes
    needs = f"it needs about {gib(memory_bytes['value'])} of {plan.gpu.name}'s {gib(capacity)}"
    if overflow is None:
        text = f"It may not fit: {needs}, and {gib(memory_bytes['high'])} at the top of its interval."
        return [Notice("may_not_fit", text)] if memory_bytes["high"] > capacity else []
    change = ", ".join(f"{name} {str(value).lower()}" for name, value in (overflow["change"] or {}).items())
    cure = f"It would fit with {change}." if change else "No simple change makes it fit."
    close = " A frugal framework may just manage." if memory_bytes["low"] <= capacity else ""
    text = f"It does not fit: {needs}, and runs out at the {overflow['part']}. {cure}{close}"
    return [Notice("does_not_fit", text)]
