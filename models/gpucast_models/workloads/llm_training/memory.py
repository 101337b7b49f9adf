"""Peak memory on one GPU: tensors are counted, and what frameworks keep beyond them is learned."""

import math
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from gpucast_data.kernels.base import Value
from gpucast_data.llm.architecture import Layer, Stage
from gpucast_data.llm.parallelism import Parallelism
from gpucast_data.llm.parts import Matrix
from gpucast_data.workloads.llm_training import OPTIMIZER_BYTES
from gpucast_models.workloads.llm_training.plan import FP32_BYTES, TrainingPlan
from gpucast_models.workloads.llm_training.trainer_memory import state_bytes, trainer_memory

# Where fitting starts from. Each scales the term of its name.
FACTORS = {
    "activations": 1.2,
    # Blocks' inputs that sequence parallelism gathers, and that a framework may keep whole.
    "gathered_inputs": 0.3,
    # Copies of the logits in 32 bits.
    "logits": 2.5,
    # Whole gradients in 16 bits, before they are accumulated or scattered.
    "loose_gradients": 0.5,
    "workspace": 1.0,
}
_WORKSPACE_BYTES = 2**30
# FSDP holds the layer that runs, the next one, and the gradient of the last.
_LAYERS_GATHERED = 3


def stage_terms(plan: TrainingPlan) -> list[dict[str, float]]:
    """The counted bytes of each different pipeline stage."""
    return [_states(plan, stage) | _activations(plan, stage, index) for index, stage in plan.stages]


def parts_bytes(terms: Mapping[str, Value], factors: Mapping[str, Value]) -> dict[str, Value]:
    scaled = {name: terms[name] * factors[name] for name in FACTORS}
    return {
        "weights": terms["weights"],
        "gradients": terms["gradients"],
        "optimizer": terms["optimizer"],
        "activations": scaled["activations"] + scaled["gathered_inputs"],
        "logits": scaled["logits"],
        "buffers": terms["gathered_weights"] + scaled["loose_gradients"] + scaled["workspace"],
    }


def fullest_parts_bytes(plan: TrainingPlan, factors: Mapping[str, float]) -> dict[str, float]:
    if plan.is_eager:
        return trainer_memory(plan).parts
    return max((parts_bytes(terms, factors) for terms in stage_terms(plan)), key=lambda p: sum(p.values()))


def peak_bytes(terms: Mapping[str, Value], factors: Mapping[str, Value]) -> Value:
    """For columns that have a row for each stage."""
    return np.max(sum(parts_bytes(terms, factors).values()), axis=0)


def optimizer_bytes(plan: TrainingPlan) -> int:
    """For one parameter: its moments, and its master copy unless the weights are in 32 bits themselves."""
    if plan.is_eager:
        return state_bytes(plan)
    return OPTIMIZER_BYTES[plan.job.optimizer] + (0 if plan.element_bytes == FP32_BYTES else FP32_BYTES)


def host_bytes(plan: TrainingPlan) -> int:
    """What the fullest GPU offloads: its optimizer state, and the gradients that go with it."""
    if not plan.job.offload_optimizer:
        return int(trainer_memory(plan).paged_bytes) if plan.is_eager else 0
    updated = max(plan.updated_parameters(stage) for _, stage in plan.stages)
    return int(updated * (optimizer_bytes(plan) + FP32_BYTES))


def _states(plan: TrainingPlan, stage: Stage) -> dict[str, float]:
    job, holdings = plan.job, plan.holdings(stage)
    updated, trained = plan.updated_parameters(stage), plan.trained_in(stage)
    largest = max((held.dense_bytes + held.expert_bytes for held, _ in holdings[:-1]), default=0)
    optimizer = updated * optimizer_bytes(plan)
    if job.zero == 3 and plan.element_bytes < FP32_BYTES:
        # FSDP keeps no second copy: its shards are the master weights.
        optimizer -= updated * plan.element_bytes
    gathered = _LAYERS_GATHERED * largest + holdings[-1][0].dense_bytes
    gradients = updated if job.zero >= 2 else trained
    if plan.keeps_layers_whole:
        gathered = sum(n * (held.dense_bytes + held.expert_bytes) for held, n in holdings)
        gradients += trained
    return {
        "weights": plan.weights_bytes(stage),
        # With the optimizer on the host, so is the gradients' copy in 32 bits.
        "gradients": gradients * (plan.element_bytes if job.offload_optimizer else FP32_BYTES),
        "optimizer": 0 if job.offload_optimizer else optimizer,
        "gathered_weights": gathered if job.zero == 3 and plan.split.replicas > 1 else 0,
        "loose_gradients": 0 if job.offload_optimizer else 2 * gradients,
        "workspace": _WORKSPACE_BYTES,
    }


def _activations(plan: TrainingPlan, stage: Stage, index: int) -> dict[str, float]:
    job, hidden = plan.job, plan.model.hidden
    stream = hidden / job.tp if job.sequence_parallel else hidden
    kept = gathered = live = 0.0
    for group in stage.groups:
        blocks = len(group.layer.blocks)
        results, inputs = _widths(group.layer, job.split.in_a_layer)
        # Each block has an input, and that input normalised.
        everything = 2 * blocks * stream + results + inputs
        saved = {"none": everything, "selective": blocks * stream + results, "full": stream}[job.recompute]
        kept += group.count * saved
        gathered += group.count * blocks * (hidden - stream) * (job.recompute == "none")
        live = max(live, 2 * everything - saved)
    # Under 1F1B a stage runs as many forward passes ahead as there are stages from it to the end.
    ahead = job.pp - index + (job.pp - 1 - index) / job.virtual_stages * (job.virtual_stages > 1)
    in_flight = min(ahead, math.ceil(job.micro_batches))
    token_bytes = plan.tokens * plan.element_bytes
    return {
        "activations": token_bytes * (in_flight * kept + live),
        "gathered_inputs": token_bytes * in_flight * gathered,
        "logits": stage.last * plan.tokens * plan.model.head(job.tp).n * FP32_BYTES,
    }


@lru_cache(maxsize=4096)
def _widths(layer: Layer, split: Parallelism) -> tuple[float, float]:
    """For one token: the results of products inside blocks, and the inputs of the products that end them."""

    def widths(matrices: tuple[Matrix, ...], rows: float = 1) -> tuple[float, float]:
        results = sum(matrix.n for matrix in matrices if matrix.split != "row")
        return rows * results, rows * sum(matrix.k for matrix in matrices if matrix.split == "row")

    results, inputs = widths(layer.matrices(split.tp))
    if moe := layer.moe:
        rows = moe.top_k * split.expert_tp / split.tp
        routed = widths(moe.expert_matrices(split.expert_tp), rows)
        return results + routed[0] + rows * moe.expert.hidden, inputs + routed[1]
    return results, inputs
