"""A plan's kernels, costed and summed into the terms that its step time is made of."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from gpucast_data.dtypes import DTYPES
from gpucast_data.kernels import Kernel
from gpucast_data.kernels.base import FLOPS_PER_FMA, Call
from gpucast_data.kernels.gemm import Gemm
from gpucast_data.llm.architecture import Stage
from gpucast_data.workloads.cluster import USUAL_NODE
from gpucast_models.kernels.device import Device
from gpucast_models.physics.runtime import peak_tflops
from gpucast_models.stats.intervals import Interval
from gpucast_models.workloads.llm.offload import host_link_gb_s
from gpucast_models.workloads.llm_training import passes, trainer_passes
from gpucast_models.workloads.llm_training.plan import TrainingPlan
from gpucast_models.workloads.llm_training.trainer_memory import trainer_memory

MATMUL = ("matmul", "narrow_matmul", "expert_matmul")
SMALL_KERNELS = ("pointwise", "routing", "expert_bias", "loss", "accumulation", "eager", "unpacking")
COMPUTE = (*MATMUL, "attention", *SMALL_KERNELS)
ACTIVATION_TRAFFIC = (
    "tensor",
    "remote_tensor",
    "context",
    "expert",
    "remote_expert",
    "pipeline",
    "interleaved",
)
# The last two are for a step, and the others for a micro batch.
_TERMS = (*COMPUTE, *ACTIVATION_TRAFFIC, "sharding", "gradients", "optimizer")
_ROW = {term: row for row, term in enumerate(_TERMS)}
HOST_UPDATES_PER_S = 1e9
"""Parameters that one GPU's share of the host's cores updates."""
# With its routing and traffic, a layer of experts takes about this much longer than its FLOPs say.
_ROUTED_LOAD = 1.5


@dataclass(frozen=True, kw_only=True)
class Counted:
    """``terms`` are for one GPU of the slowest stage: kernel times in ms, and the schedule's counts."""

    terms: dict[str, float]
    model_flops: float
    peak_flops_per_ms: float
    busy_power_w: tuple[float, float, float]
    kernel_interval: Interval
    """Of the compute kernels' runtimes, weighted by time."""


def count(plan: TrainingPlan, device: Device) -> Counted:
    stage = max((stage for _, stage in plan.stages), key=lambda stage: _load(plan, stage))
    columns: dict[tuple[Kernel, str], int] = {}
    entries = [
        (_ROW[term], columns.setdefault((call.kernel, call.dtype), len(columns)), copies * call.count)
        for copies, work in _work(plan, stage)
        for term, call in work
    ]
    runs = np.zeros((len(_TERMS), len(columns)))
    for row, column, times in entries:
        runs[row, column] += times
    each = device.costs([Call(*key) for key in columns]).each
    terms = dict(zip(_TERMS, (runs @ each.runtime_ms).tolist(), strict=True))
    terms["attention_roof"] = float(runs[_ROW["attention"]] @ each.speed_of_light_ms)
    terms["launches"] = plan.is_eager * float(runs[: len(COMPUTE)].sum())
    terms["unpackings"] = float(runs[_ROW["unpacking"]].sum())
    times_ms = runs[: len(COMPUTE)].sum(axis=0) * each.runtime_ms
    weights = times_ms / times_ms.sum()
    low, high = np.log([each.runtime_ms_low, each.runtime_ms_high] / each.runtime_ms) @ weights
    return Counted(
        terms=terms | _schedule(plan, stage),
        model_flops=_model_flops(plan),
        peak_flops_per_ms=peak_tflops(plan.gpu, Gemm, DTYPES[plan.product_dtype]) * 1e9,
        busy_power_w=(weights @ each.power_w, weights @ each.power_w_low, weights @ each.power_w_high),
        kernel_interval=Interval(float(low), float(high)),
    )


def _load(plan: TrainingPlan, stage: Stage) -> float:
    """A stage's rough work for one token, to compare it with the others."""
    load: float = stage.last * plan.model.head().parameters
    for group in stage.groups:
        layer = group.layer
        keys = (
            layer.mixer.cached_tokens(plan.job.seq_len) if layer.mixer and layer.mixer.token_bytes(1) else 0
        )
        load += group.count * (
            layer.weights_used * (_ROUTED_LOAD if layer.moe else 1) + keys * plan.model.hidden
        )
    return load


def _work(plan: TrainingPlan, stage: Stage) -> Iterator[tuple[int, Iterator[passes.Work]]]:
    """Each kind of layer once, with how many the stage has, and then what it has beside them."""
    kernels = trainer_passes if plan.is_eager else passes
    for group in stage.groups:
        layer = group.layer
        sent = chain(passes.layer_traffic(plan, layer), passes.weights_traffic(plan, plan.held(layer)))
        yield group.count, chain(kernels.layer_work(plan, layer), sent)
    if stage.last:
        yield 1, kernels.head_work(plan)
    update = kernels.optimizer_work(plan, plan.updated_parameters(stage))
    outside = passes.weights_traffic(plan, plan.held_outside(stage))
    yield 1, chain(passes.pipeline_traffic(plan), outside, [update])


def _schedule(plan: TrainingPlan, stage: Stage) -> dict[str, float]:
    job = plan.job
    launches = 4 / 3 if job.recompute == "full" else 1
    # The host holds back the stage with the most layers, which need not have the most work.
    longest = max((stage for _, stage in plan.stages), key=lambda stage: stage.layers)
    blocks = launches * sum(group.count * len(group.layer.blocks) for group in longest.groups)
    whole = _load(plan, Stage(plan.model.groups, first=True, last=True))
    # Nanotron's published runs stall when tp meets a pipeline across nodes. No other framework's do.
    stalls = plan.framework == "nanotron" and job.pp > 1 and job.gpus > plan.gpus_per_node
    # FSDP wraps each layer, and each adapter's two matrices apart from the frozen weights.
    wrapped = sum(group.count * (1 + 2 * len(plan.adapted(group.layer))) for group in stage.groups)
    routed = launches * sum(group.count for group in longest.groups if group.layer.moe)
    counts = {
        "blocks": blocks * (not plan.is_eager),
        "split_blocks": blocks * (job.tp > 1),
        "remote_blocks": blocks * job.tp * (job.tp > plan.gpus_per_node),
        "routed_blocks": routed,
        "local_experts": routed * plan.model.experts / job.ep * (not plan.is_eager),
        "in_rack": float(plan.framework == "megatron" and plan.gpus_per_node > USUAL_NODE),
        "stalled_blocks": blocks * stalls * (job.tp - 1),
        "wrapped_modules": wrapped * (plan.is_eager and job.zero == 3 and job.gpus > 1),
        "micro_batches": job.micro_batches,
        # Before the slowest stage starts and after it ends, a micro batch crosses all the others.
        "bubble": (whole / _load(plan, stage) - 1) / job.virtual_stages,
        "ranks": job.gpus * (job.gpus > plan.gpus_per_node),
        "doublings": math.log2(job.gpus),
        "offload": 0.0,
    }
    if job.offload_optimizer:
        parameters = plan.updated_parameters(stage)
        # Gradients go down, and weights come back.
        link_s = parameters * 2 * plan.element_bytes / (host_link_gb_s(plan.gpu, job.host_gb_s) * 1e9)
        counts |= {"offload": 1e3 * (link_s + parameters / HOST_UPDATES_PER_S), "optimizer": 0.0}
    elif plan.is_eager:
        # Pages that do not fit come in for the update, and are pushed out again.
        link_bytes = 2 * trainer_memory(plan).paged_bytes
        counts["offload"] = 1e3 * link_bytes / (host_link_gb_s(plan.gpu, job.host_gb_s) * 1e9)
    return counts


def _model_flops(plan: TrainingPlan) -> float:
    """Of a whole step, without recomputation. Frozen weights need no gradient of their own."""
    job, model = plan.job, plan.model
    weights = model.head().parameters + sum(group.count * group.layer.weights_used for group in model.groups)
    products = 2 * weights + 3 * plan.trained_parameters if job.lora_rank else 3 * weights
    attention = sum(group.count * passes.attention_flops(plan, group.layer) for group in model.groups)
    return job.sequences * (FLOPS_PER_FMA * products * job.seq_len + 3 * attention)
