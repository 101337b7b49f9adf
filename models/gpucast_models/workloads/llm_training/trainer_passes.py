"""The kernels of a micro batch under Hugging Face's trainer, where each operator of a layer is a kernel."""

from collections.abc import Iterator
from typing import NamedTuple

from gpucast_data.kernels.base import Call
from gpucast_data.kernels.elementwise import Elementwise
from gpucast_data.kernels.gemm import Gemm
from gpucast_data.llm.architecture import Layer
from gpucast_data.llm.mixers import Heads
from gpucast_data.llm.parts import MoeBlock, share
from gpucast_models.workloads.llm_training import passes
from gpucast_models.workloads.llm_training.passes import Work
from gpucast_models.workloads.llm_training.plan import TrainingPlan
from gpucast_models.workloads.llm_training.trainer_shapes import EagerShapes, loss_chunks


class Pass(NamedTuple):
    """Kernels that only move memory: how many, and the bytes that all move for one 16-bit element."""

    kernels: int
    bytes: float


# Each operator's forward and backward pass, counted from its source in transformers, PEFT and Liger.
_RMS_NORM = Pass(8, 36), Pass(16, 92)
_ROTATION = Pass(5, 20), Pass(10, 30)
_FUSED = Pass(1, 4), Pass(1, 6)
_GATE = Pass(2, 10), Pass(3, 18)
_FUSED_GATE = Pass(1, 6), Pass(1, 10)
# Two paths meet: a residual going forward, and two gradients of one input going back.
_SUM = Pass(1, 6), Pass(1, 6)
_CAST = Pass(1, 6), Pass(1, 6)
_DROPOUT = Pass(1, 5), Pass(1, 5)
# An adapter's products are thin, so they cost what reading and writing their operands does.
_ADAPTER_INPUT = Pass(2, 2), Pass(4, 10)
_ADAPTER_OUTPUT = Pass(4, 12), Pass(4, 8)
_ROUTING = Pass(12, 20), Pass(12, 28)
# The gradient of one expert's rows is a tensor of all the tokens, which is added to the others.
_LOOPED_EXPERT = Pass(9, 0), Pass(14, 8)
_LOSS = Pass(4, 18), Pass(4, 26)
_FUSED_LOSS = Pass(1, 6)
# The gradient of one expert's slice is a whole tensor of zeros, which is then added to the others.
_SLICE_GRADIENT_BYTES = 8
_UNPACKING_BYTES = 2.5
_UPDATE_PASSES = {"adamw": 21, "adamw_bf16": 21, "adafactor": 12}
_FUSED_UPDATE_PASSES = 7
_CLIPPING_PASSES = 3


def layer_work(plan: TrainingPlan, layer: Layer) -> Iterator[Work]:
    job, tokens, shapes = plan.job, plan.tokens, EagerShapes.of(plan, layer)
    forwards = 1 + (job.recompute == "full")
    for module in plan.linears(layer):
        gemm = Gemm(m=tokens, n=module.n, k=module.k)
        if module.matrix.role == "router":
            yield from passes.product(plan, "matmul", Call(gemm, plan.activation_dtype), forwards)
        else:
            yield from _matrix(plan, passes.product_term(plan.product_dtype), gemm)
        if module.matrix.split != "row":
            yield _moved(plan, tokens * module.k, _SUM[1], 1)
    yield from passes.attention_work(plan, layer)
    is_fused = job.fused_kernels != "none"
    # Where the stream is in 32 bits and packed matrices answer in kind, so is all between them.
    wide = 2 if plan.casts_weights and plan.unpacks else 1
    norm = _FUSED if is_fused or not shapes.has_rms_norms else _RMS_NORM
    for width in shapes.normed:
        yield from _both(plan, tokens * width, norm)
    if isinstance(layer.mixer, Heads):
        for width in shapes.rotated:
            yield from _both(plan, tokens * width * wide, _FUSED if is_fused else _ROTATION)
    for inner, is_gated in shapes.activated:
        gate = _FUSED_GATE if job.fused_kernels == "all" else _GATE
        yield from _both(plan, int(tokens * inner * wide), gate if is_gated else _FUSED)
    stream = tokens * plan.model.hidden * (1 + plan.casts_weights)
    yield from _both(plan, stream, _SUM, len(layer.blocks))
    for module in plan.adapted(layer):
        yield from _both(plan, tokens * module.k, _ADAPTER_INPUT)
        yield from _both(plan, tokens * module.n * wide, _ADAPTER_OUTPUT)
        if not plan.unpacks:
            # PEFT casts the input to its adapters' 32 bits, and autocast casts it back.
            yield from _both(plan, tokens * module.k, _CAST, 2)
        if job.lora_dropout:
            yield from _both(plan, tokens * module.k * (1 if plan.unpacks else 2), _DROPOUT)
    if layer.moe:
        yield from _experts(plan, layer, layer.moe, forwards)
    held = plan.held(layer)
    yield from _accumulation(plan, held.dense_trained + held.expert_trained)


def head_work(plan: TrainingPlan) -> Iterator[Work]:
    head = plan.model.head(plan.job.tp)
    if not head.n:
        return
    chunks, rows = loss_chunks(plan) if plan.job.fused_loss else (1, plan.tokens)
    product = Call(Gemm(m=rows, n=head.n, k=head.k), plan.activation_dtype, chunks)
    yield from passes.product(plan, "matmul", product, forwards=1)
    if plan.job.fused_loss:
        yield _moved(plan, rows * head.n, _FUSED_LOSS, chunks)
    else:
        yield from (_moved(plan, rows * plan.model.outputs, one, 1) for one in _LOSS)
    if not plan.job.lora_rank:
        # Each chunk adds its part to the head's whole gradient.
        yield _moved(plan, head.parameters, _SUM[1], chunks - 1)
        yield from _accumulation(plan, plan.held_outside(plan.stages[0][1]).dense_trained)


def optimizer_work(plan: TrainingPlan, parameters: float) -> Work:
    """The multi-tensor form reads and writes whole lists of tensors for each step of its formula."""
    times = _UPDATE_PASSES.get(plan.job.optimizer, _FUSED_UPDATE_PASSES) + _CLIPPING_PASSES
    update = Pass(times // 2, times * plan.trained_bytes)
    return "optimizer", _moved(plan, int(parameters), update, 1)[1]


def _matrix(plan: TrainingPlan, term: str, gemm: Gemm, count: int = 1) -> Iterator[Work]:
    forwards = 1 + (plan.job.recompute == "full")
    yield from passes.product(plan, term, Call(gemm, plan.product_dtype, count), forwards)
    if plan.casts_weights:
        yield from _both(plan, gemm.m * (gemm.k + plan.unpacks * gemm.n), _CAST, count)
    if plan.unpacks:
        # The whole matrix is unpacked for each product, and thrown away.
        yield "unpacking", _moved(plan, gemm.n * gemm.k, Pass(1, _UNPACKING_BYTES), count * (forwards + 1))[1]
    elif plan.casts_weights:
        yield _moved(plan, gemm.n * gemm.k, _CAST[0], count * (forwards + (not plan.job.lora_rank)))


def _experts(plan: TrainingPlan, layer: Layer, moe: MoeBlock, forwards: int) -> Iterator[Work]:
    rows, local = passes.routed_rows(plan, moe), share(moe.experts, plan.job.ep)
    yield from _both(plan, rows * moe.expert.hidden, _ROUTING)
    if not plan.loops_over_experts:
        yield from passes.expert_products(plan, layer, moe, forwards)
        return
    busy = min(local, rows)
    yield from _both(plan, plan.tokens * moe.expert.hidden, _LOOPED_EXPERT, busy)
    for matrix in moe.expert_matrices(plan.split.expert_tp):
        yield from _matrix(plan, "expert_matmul", Gemm(m=share(rows, busy), n=matrix.n, k=matrix.k), busy)
        if not plan.job.lora_rank:
            yield _moved(plan, local * matrix.parameters, Pass(2, _SLICE_GRADIENT_BYTES), busy)


def _accumulation(plan: TrainingPlan, parameters: int) -> Iterator[Work]:
    """Each micro batch but the first adds its gradients to the step's."""
    if parameters:
        added = Pass(1, 3 * plan.trained_bytes)
        yield _moved(plan, parameters, added, max(0, 1 - 1 / plan.job.micro_batches))


def _both(plan: TrainingPlan, elements: int, operator: tuple[Pass, Pass], count: int = 1) -> Iterator[Work]:
    forward, backward = operator
    yield _moved(plan, elements, forward, count * (1 + (plan.job.recompute != "none")))
    yield _moved(plan, elements, backward, count)


def _moved(plan: TrainingPlan, elements: int, one: Pass, count: float) -> Work:
    # This kernel reads and writes one element, so its size stands for the bytes of the pass.
    size = max(1, int(elements * one.bytes / (4 * one.kernels)))
    kernel = Elementwise(elements=size, kind="mul", inputs=1)
    return "eager", Call(kernel, plan.activation_dtype, count * one.kernels)
