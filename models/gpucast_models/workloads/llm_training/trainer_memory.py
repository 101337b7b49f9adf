"""Peak memory under Hugging Face's trainer. Nothing is fitted: these are the tensors that its code keeps."""

from typing import NamedTuple

from gpucast_data.io.formatting import MIB
from gpucast_data.llm.architecture import Layer, Stage
from gpucast_data.workloads.llm_training import OPTIMIZER_BYTES
from gpucast_models.workloads.llm_training.plan import FP32_BYTES, TrainingPlan
from gpucast_models.workloads.llm_training.trainer_shapes import EagerShapes, loss_chunks

# With the libraries' workspaces and what the driver reserves.
_CONTEXT_BYTES = 1280 * MIB
# The allocator cannot give back the gaps between a step's short-lived tensors. A judgement.
_GAPS = 0.1
# Cross entropy's backward pass holds the log-probabilities and two gradients, all in 32 bits.
_LOGIT_BYTES = 3 * FP32_BYTES
# FSDP holds the layer that runs and the next one.
_LAYERS_GATHERED = 2
_TORCH_ADAMW = ("adamw", "adamw_fused")


class Moment(NamedTuple):
    """Bytes at one time in a step, beside the weights and the optimizer's state."""

    gradients: float
    activations: float = 0
    logits: float = 0
    buffers: float = 0


class TrainerMemory(NamedTuple):
    tensors: dict[str, float]
    """Gradients count whole. Activations and logits are what they add to those at the peak."""
    overhead_bytes: float
    """The CUDA context and the allocator's gaps."""
    paged_bytes: float
    """The state that a paged optimizer has no room for, and leaves on the host."""

    @property
    def parts(self) -> dict[str, float]:
        return self.tensors | {"buffers": self.tensors["buffers"] + self.overhead_bytes}


def trainer_memory(plan: TrainingPlan) -> TrainerMemory:
    job, stage = plan.job, plan.stages[0][1]
    updated, trained = plan.updated_parameters(stage), plan.trained_in(stage)
    gradients = (updated if job.zero >= 2 else trained) * plan.trained_bytes
    # DDP reduces a second copy of the gradients.
    buckets = gradients if job.zero == 0 and job.dp > 1 else 0
    peak = max(_moments(plan, stage, gradients), key=sum)
    room = gradients - peak.gradients
    activations = max(0, peak.activations - room)
    logits = max(0, peak.logits - (room - peak.activations + activations))
    tensors = {
        "weights": plan.weights_bytes(stage),
        "gradients": gradients,
        "optimizer": 0 if job.offload_optimizer else _state_bytes(plan, updated / trained, updated),
        "activations": activations,
        "logits": logits,
        "buffers": buckets + sum(peak) - gradients - activations - logits,
    }
    overhead = _CONTEXT_BYTES + _GAPS * (peak.activations + peak.logits)
    excess = sum(tensors.values()) + overhead - plan.gpu.memory_bytes
    paged = min(max(excess, 0), tensors["optimizer"]) if job.optimizer.startswith("paged") else 0
    tensors["optimizer"] -= paged
    return TrainerMemory(tensors, overhead, paged)


def state_bytes(plan: TrainingPlan) -> int:
    """For one parameter. PyTorch keeps its moments in the format of the weights, and no master copy."""
    if plan.uses_deepspeed:
        return OPTIMIZER_BYTES[plan.job.optimizer] + FP32_BYTES * (plan.trained_bytes < FP32_BYTES)
    if plan.job.optimizer in _TORCH_ADAMW:
        return 2 * plan.trained_bytes
    return OPTIMIZER_BYTES[plan.job.optimizer]


def _state_bytes(plan: TrainingPlan, own_share: float, updated: float) -> float:
    total = updated * state_bytes(plan)
    if plan.job.optimizer.endswith("8bit") and not plan.job.lora_rank:
        # The trainer keeps the embeddings' moments in 32 bits.
        table = plan.model.vocab * plan.model.hidden / plan.job.tp
        total += own_share * table * (OPTIMIZER_BYTES["adamw"] - OPTIMIZER_BYTES["adamw_8bit"])
    return total


def _moments(plan: TrainingPlan, stage: Stage, gradients: float) -> list[Moment]:
    """The loss, the backward passes of the last and the first layer, the embeddings', and the update."""
    job, model, size = plan.job, plan.model, plan.element_bytes
    stream = model.hidden * (FP32_BYTES if plan.casts_weights else size)
    kept = live = first = 0.0
    for group in stage.groups:
        saved, products, passing = _layer_bytes(plan, group.layer)
        held = {"none": saved, "selective": stream + products, "full": stream}[job.recompute]
        kept += plan.tokens * group.count * held
        first = max(first, plan.tokens * (saved + passing))
        live = max(live, plan.tokens * (saved + passing - held * (job.recompute == "none")))
    is_trained = not job.lora_rank
    table = model.vocab * model.hidden / job.tp * plan.trained_bytes * is_trained
    head = model.head(job.tp).parameters
    earlier = gradients if job.micro_batches > 1 else 0
    last_norm = plan.tokens * (model.hidden * FP32_BYTES + is_trained * (stream + model.hidden * size))
    if job.fused_loss:
        logits = loss_chunks(plan)[1] * model.outputs * 2 * size + 2 * head * size * is_trained
    else:
        # Gemma 2 caps its logits with a tanh, whose result is kept.
        logits = plan.tokens * model.outputs * (_LOGIT_BYTES + size * (model.model_type == "gemma2"))
    gathered, copies = _gathered_bytes(plan, stage), 0.0
    if plan.casts_weights and not plan.unpacks and (is_trained or job.recompute == "none"):
        copies = size * (model.parameters - model.tower_parameters) / job.tp
    unpacked = plan.unpacks * size * max(m.k * m.n for g in stage.groups for m in plan.linears(g.layer))
    backward = gathered + unpacked + copies * (job.recompute == "none")
    # A tied table's two gradients are summed into a third, and a later micro batch's is added to the first.
    tables = table * (2 * model.tied_embeddings + bool(earlier))
    update = gradients * (job.optimizer == "adamw" and not plan.uses_deepspeed)
    # Under FSDP, frozen layers' inputs and their gradients were measured to stay until the pass ends.
    first += 2 * plan.tokens * stage.layers * stream * bool(gathered and job.lora_rank)
    return [
        Moment(earlier, kept + last_norm, logits, gathered + copies),
        Moment(
            max(earlier, min(gradients, head * plan.trained_bytes * is_trained)), kept + live, 0, backward
        ),
        Moment(max(earlier, gradients - table * (not model.tied_embeddings)), first, 0, gathered + unpacked),
        Moment(gradients, plan.tokens * stream, 0, tables),
        Moment(gradients, buffers=update),
    ]


def _gathered_bytes(plan: TrainingPlan, stage: Stage) -> float:
    """The whole weights that FSDP has in use, with their gradients before those are scattered."""
    if plan.job.zero < 3 or plan.split.replicas == 1:
        return 0
    *layers, (outside, _) = plan.holdings(stage)
    largest = max((held for held, _ in layers), key=lambda held: held.dense_bytes + held.expert_bytes)
    weights = outside.dense_bytes + _LAYERS_GATHERED * (largest.dense_bytes + largest.expert_bytes)
    trained = outside.dense_trained + largest.dense_trained + largest.expert_trained
    # They are gathered in the format of the products.
    return weights * plan.element_bytes / plan.plain_bytes + trained * plan.element_bytes


def _layer_bytes(plan: TrainingPlan, layer: Layer) -> tuple[float, float, float]:
    """For one token: what autograd saves, the products' results alone, and the gradients in passing."""
    job, size, shapes = plan.job, plan.element_bytes, EagerShapes.of(plan, layer)
    is_trained, modules = not job.lora_rank, plan.linears(layer)
    stream_size = FP32_BYTES if plan.casts_weights else size
    inner_size = stream_size if plan.unpacks else size
    if job.fused_kernels == "none" and shapes.has_rms_norms:
        scaled_size = FP32_BYTES if plan.model.model_type.startswith("gemma") else stream_size
        saved: float = sum(shapes.normed) * (FP32_BYTES + is_trained * scaled_size)
    else:
        saved = sum(shapes.normed) * stream_size
    results: float = sum(module.n for module in modules if module.matrix.split != "row")
    mixed = sum(module.k for module in modules if module.matrix.role in ("attention_out", "recurrent_out"))
    if moe := layer.moe:
        routed = moe.top_k * moe.expert.hidden * plan.split.expert_tp / job.tp
        results += routed + (1 + moe.expert.gated) * shapes.activated[-1][0]
        saved += routed * size * is_trained
    # Unless it is fused, a gate's activation is kept beside its two inputs.
    is_fused = job.fused_kernels == "all"
    gates = sum(width for width, is_gated in shapes.activated if is_gated and not is_fused)
    saved += (results + gates) * inner_size + mixed * size
    widest = max((width for width, _ in shapes.activated), default=0)
    if is_trained:
        # Modules that read the same tensor share it, unless autocast makes a copy for each.
        readers = [module.matrix for module in modules if module.matrix.split != "row"]
        inputs = sum(matrix.k for matrix in (readers if plan.casts_weights else set(readers)))
        saved += size * (inputs + sum(width for width, _ in shapes.activated))
    saved += sum(module.k for module in plan.adapted(layer)) * (size + bool(job.lora_dropout))
    passing = (
        widest * inner_size * ((1 if is_fused else 3) - is_trained) + 2 * plan.model.hidden * stream_size
    )
    return saved, results * inner_size, passing
