"""What a plan's answer rests on and assumes, and how wide that makes its intervals."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gpucast_data.io.formatting import figure
from gpucast_data.kernels.collective import DEFAULT_NETWORK_GBPS
from gpucast_data.schema.answers import EXTRAPOLATED, MEASURED, TRANSFERRED, Basis
from gpucast_data.schema.notices import Notice
from gpucast_data.workloads.llm_training import LlmTraining
from gpucast_models.stats.intervals import Interval
from gpucast_models.workloads.llm.offload import host_link_gb_s
from gpucast_models.workloads.llm_training.budget import Interruptions
from gpucast_models.workloads.llm_training.learned import LearnedTraining, unmeasured_features
from gpucast_models.workloads.llm_training.memory import optimizer_bytes
from gpucast_models.workloads.llm_training.plan import FP32_BYTES, TrainingPlan
from gpucast_models.workloads.llm_training.terms import HOST_UPDATES_PER_S, Counted

# How far an interval's ends move out, as logarithms that add in quadrature. These are judgements.
_COUNTED = math.log(1.7)
_COUNTED_MEMORY = math.log(1.2)
# The runs report their tensors' peak, and not what the allocator wasted.
_FRAGMENTS = math.log(1.1)
_OTHER_GPU = math.log(1.15)
# A step sums many kernels, whose errors partly cancel.
_SHARED_KERNEL_ERROR = 0.5
_MOST_MEASURED_GPUS = 1024


class TrainingTrust(NamedTuple):
    basis: Basis
    runtime: Interval
    memory: Interval
    warnings: list[Notice]


def transfer_doubt(counted: Counted) -> float:
    """Of the time of a framework that was not measured on this GPU."""
    low, high = counted.kernel_interval
    return max(_OTHER_GPU, _SHARED_KERNEL_ERROR * float(high - low) / 2)


def trust_in(plan: TrainingPlan, learned: LearnedTraining, counted: Counted) -> TrainingTrust:
    job, gpu, own = plan.job, plan.gpu, learned.corrections(plan)
    basis: Basis = {"runtime": MEASURED, "power": TRANSFERRED, "memory": TRANSFERRED}
    doubts, memory_doubts, warnings = [], [], []
    if not learned.is_measured("runtime_ms", plan):
        basis["runtime"] = TRANSFERRED
        doubts += [transfer_doubt(counted)]
        text = f"No run of {plan.framework} was measured on {gpu.name}. Its overheads are transferred."
        warnings.append(Notice("transferred", text))
    if is_throttled := bool(job.power_limit_w or job.sm_clock_mhz):
        basis["runtime"] = TRANSFERRED
    if learned.is_measured("memory_bytes", plan):
        basis["memory"] = MEASURED
    features = list(unmeasured_features(plan))
    if job.gpus > 2 * _MOST_MEASURED_GPUS:
        features.append(f"a job far above {_MOST_MEASURED_GPUS:,} GPUs")
    if features:
        basis["runtime"] = basis["power"] = EXTRAPOLATED
        doubts += [_COUNTED] * min(len(features), 2)
        text = "The time comes from formulas alone, so the intervals are wide."
        warnings.append(Notice("extrapolated", f"No measured run backs {'; '.join(features)}. {text}"))
    if plan.uses_deepspeed if plan.is_eager else _has_unmeasured_state(job):
        basis["memory"] = EXTRAPOLATED
        memory_doubts.append(_COUNTED_MEMORY)
    if plan.is_eager:
        memory_doubts.append(_FRAGMENTS)
    if own.calibrates("runtime"):
        warnings.clear()
    if (limit := plan.model.max_positions) and job.seq_len > limit:
        text = f"seq_len is beyond the {limit:,} positions in the model's config."
        warnings.append(Notice("beyond_context", text))
    runtime = own.interval("runtime_ms", learned.interval("runtime_ms", plan).widened(*doubts))
    return TrainingTrust(
        own.basis(basis),
        runtime.widened(_OTHER_GPU * is_throttled),
        own.interval("memory_bytes", learned.interval("memory_bytes", plan).widened(*memory_doubts)),
        [*warnings, *own.notices()],
    )


def _has_unmeasured_state(job: LlmTraining) -> bool:
    return bool(job.lora_rank or job.offload_optimizer or job.zero == 2 or job.optimizer != "adamw")


def assumptions(plan: TrainingPlan, lost: Interruptions | None) -> Iterator[str]:
    job, model = plan.job, plan.model
    yield (
        f"The overheads of {plan.framework}, with flash attention, products in {plan.product_dtype}, "
        f"and {job.optimizer} with {optimizer_bytes(plan)} bytes of state for each parameter."
    )
    if plan.is_eager:
        yield _precision(plan)
    yield (
        f"{job.dp} data-parallel replicas, each with {job.micro_batches:g} micro batches of "
        f"{job.micro_batch} in a step. Sequences are full, and loading data never stalls."
    )
    if job.gpus > plan.gpus_per_node:
        gbps = job.network_gbps or DEFAULT_NETWORK_GBPS
        yield f"{plan.gpus_per_node} GPUs in a node, and {gbps:g} Gbit/s for each GPU between nodes."
    elif job.gpus > 1:
        yield f"The GPUs are in one node, joined by {plan.gpu.link} at {plan.gpu.link_gb_s:g} GB/s."
    if job.pp > 1:
        yield "A 1F1B pipeline, with layers dealt to balance the head. Memory is the fullest stage's."
    if model.experts:
        yield "Tokens are routed evenly among the experts."
    if model.experts and plan.unpacks:
        yield "Each expert is a quantised module that runs alone. Fused experts would stay in 16 bits."
    if model.tower_parameters:
        yield "Only text is trained. The vision or audio encoder takes memory, frozen."
    if job.lora_rank:
        names = {name for group in model.groups for one in plan.adapted(group.layer) for name in one.names}
        yield f"LoRA adapts {', '.join(sorted(names))}, and no router or routed expert."
    if job.offload_optimizer:
        yield (
            f"{host_link_gb_s(plan.gpu, job.host_gb_s):.3g} GB/s to the host, which updates "
            f"{HOST_UPDATES_PER_S:.0e} parameters a second for each GPU while the GPU waits."
        )
    yield "Power and energy are the GPUs' alone, from kernels' readings. No training run reported them."
    if lost:
        yield (
            f"A checkpoint of {figure(lost.checkpoint_bytes / 1e9)} GB is written at "
            f"{lost.checkpoint_gb_s:g} GB/s every {lost.interval_s / 60:.0f} minutes, while training waits."
        )
        yield (
            f"A failure comes every {job.gpu_mtbf_hours:,.0f} GPU-hours, and costs {job.restart_minutes:g} "
            "minutes and the work since the last checkpoint."
        )


def _precision(plan: TrainingPlan) -> str:
    if plan.uses_deepspeed:
        return "DeepSpeed runs the optimizer, with master weights in 32 bits."
    if plan.plain_bytes > plan.element_bytes:
        return "Mixed precision: weights that are not quantised stay in 32 bits."
    text = f"The model is loaded in {plan.activation_dtype}, with no copy in 32 bits."
    return text + " If yours is loaded in fp32, set mixed_precision." * (plan.element_bytes < FP32_BYTES)
