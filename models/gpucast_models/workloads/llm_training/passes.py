"""The kernels and the traffic of a micro batch's passes on one GPU, each with its term of the time.

Ranks are numbered through tp, cp, dp and then pp, so tp stays in a node.
"""

from collections.abc import Iterator
from typing import cast

from gpucast_data.dtypes import DTYPES
from gpucast_data.kernels.attention import ATTENTION_BACKWARD
from gpucast_data.kernels.base import Call
from gpucast_data.kernels.collective import Collective
from gpucast_data.kernels.elementwise import Elementwise
from gpucast_data.kernels.gemm import Gemm
from gpucast_data.kernels.rowwise import Norm
from gpucast_data.llm import lowering
from gpucast_data.llm.architecture import Layer
from gpucast_data.llm.parts import MoeBlock, share
from gpucast_data.workloads.llm_training import OPTIMIZER_BYTES
from gpucast_models.workloads.llm.precision import is_unpacked, runs_as
from gpucast_models.workloads.llm_training.plan import Held, TrainingPlan

Work = tuple[str, Call]

_POINTWISE_BACKWARD = 2
_GRADIENT_BYTES = 4
_BUCKET_BYTES = 2**29


def layer_work(plan: TrainingPlan, layer: Layer) -> Iterator[Work]:
    job, layout, tokens = plan.job, _layout(plan), plan.tokens
    products = 1 + (job.recompute == "full")
    cheap = 1 + (job.recompute != "none")
    calls = lowering.projection_calls(layout, layer, tokens) + lowering.feed_forward_calls(
        layout, layer, tokens
    )
    for kernel, dtype, count in calls:
        if isinstance(kernel, Gemm):
            yield from product(plan, product_term(dtype), Call(kernel, dtype, count), products)
        elif isinstance(kernel, Norm | Elementwise):
            between_blocks = isinstance(kernel, Norm) or kernel.kind == "add"
            ways = job.tp if between_blocks and job.sequence_parallel else 1
            yield "pointwise", Call(kernel, dtype, count * (cheap + _POINTWISE_BACKWARD) / ways)
    yield from attention_work(plan, layer)
    if moe := layer.moe:
        yield from expert_products(plan, layer, moe, products)
        # Tokens are sorted to their experts, activated, and sorted back.
        up = moe.expert_matrices(plan.split.expert_tp)[0]
        elements = routed_rows(plan, moe) * (2 * up.k + up.n)
        yield "routing", _pass_over(plan, elements, products + _POINTWISE_BACKWARD)
    if job.lora_rank:
        # The adapters' products are thin, so they cost what reading and writing their operands does.
        widths = sum(module.k + module.n for module in plan.adapted(layer))
        yield "pointwise", _pass_over(plan, tokens * widths, products + _POINTWISE_BACKWARD)
    held = plan.held(layer)
    yield _accumulation(plan, held.dense_trained + held.expert_trained)


def attention_work(plan: TrainingPlan, layer: Layer) -> Iterator[Work]:
    job = plan.job
    passes = 1 + (job.recompute != "none") + ATTENTION_BACKWARD
    # Context parallelism deals out a sequence so that each GPU scores as many pairs.
    sequences = lowering.Sequences(job.micro_batch, job.seq_len, job.seq_len)
    for kernel, dtype, count in lowering.attention_calls(_layout(plan), layer, sequences):
        yield "attention", Call(kernel, dtype, count * passes / job.cp)


def attention_flops(plan: TrainingPlan, layer: Layer) -> float:
    """Of one sequence's forward pass through the whole layer."""
    whole = lowering.Layout(model=plan.model, dtype=plan.product_dtype)
    # With whole numbers throughout, the longest sequences overflow NumPy's 64 bits.
    one = lowering.Sequences(cast(int, 1.0), plan.job.seq_len, plan.job.seq_len)
    calls = lowering.attention_calls(whole, layer, one)
    return sum(count * float(kernel.work(DTYPES[dtype]).flops) for kernel, dtype, count in calls)


def head_work(plan: TrainingPlan) -> Iterator[Work]:
    head = plan.model.head(plan.job.tp)
    if not head.n:
        return
    # Trainers pad the vocabulary to keep rows aligned.
    logits = Gemm(m=plan.tokens, n=head.n + -head.n % 8, k=head.k)
    yield from product(plan, "matmul", Call(logits, plan.activation_dtype), forwards=1)
    yield "loss", _pass_over(plan, plan.tokens * head.n, 1 + _POINTWISE_BACKWARD, dtype="fp32")
    yield _accumulation(plan, 0 if plan.job.lora_rank else head.parameters)


def routed_rows(plan: TrainingPlan, moe: MoeBlock) -> int:
    """The tokens that one GPU's experts take, under an even load."""
    return share(plan.tokens * moe.top_k * plan.split.expert_tp, plan.job.tp)


def _layout(plan: TrainingPlan) -> lowering.Layout:
    return lowering.Layout(model=plan.model, dtype=plan.product_dtype, split=plan.split)


def product_term(dtype: str) -> str:
    return "narrow_matmul" if DTYPES[dtype].input_bytes < 2 else "matmul"


def product(plan: TrainingPlan, term: str, call: Call, forwards: int, experts: int = 1) -> Iterator[Work]:
    """A product, and those that give the gradients of its input and of its weights.

    The experts of a grouped product lie side by side, so that it has their tiles and reads their weights.
    """
    gemm, dtype, count = call
    assert isinstance(gemm, Gemm)
    if dtype != plan.dtype and is_unpacked(dtype, plan.gpu):
        # One of a mixed checkpoint's lesser formats.
        dtype = runs_as(dtype, plan.gpu)
    rows = gemm.m + -gemm.m % 8
    yield term, Call(Gemm(m=gemm.m, n=experts * gemm.n, k=gemm.k), dtype, count * forwards)
    yield term, Call(Gemm(m=gemm.m, n=experts * gemm.k, k=gemm.n), dtype, count)
    if not plan.job.lora_rank:
        yield term, Call(Gemm(m=gemm.k, n=experts * gemm.n, k=rows), dtype, count)


def expert_products(plan: TrainingPlan, layer: Layer, moe: MoeBlock, forwards: int) -> Iterator[Work]:
    rows, local = routed_rows(plan, moe), share(moe.experts, plan.job.ep)
    busy = min(local, rows)
    dtype = plan.model.matrix_dtype(layer, "expert_up", plan.product_dtype)
    for matrix in moe.expert_matrices(plan.split.expert_tp):
        gemm = Gemm(m=share(rows, busy), n=matrix.n + -matrix.n % 8, k=matrix.k + -matrix.k % 8)
        yield from product(plan, "expert_matmul", Call(gemm, dtype), forwards, busy)
        if matrix.bias:
            # A grouped product adds no bias, so that and its gradient take passes of their own.
            yield "expert_bias", _pass_over(plan, rows * matrix.n, forwards + _POINTWISE_BACKWARD)


def _accumulation(plan: TrainingPlan, parameters: int) -> Work:
    """Adding a micro batch's gradients to the step's, or packing them to be scattered."""
    return "accumulation", _pass_over(plan, parameters, parameters > 0, dtype="fp32")


def optimizer_work(plan: TrainingPlan, parameters: float) -> Work:
    """Reading and rewriting each parameter's master weight, gradient and moments."""
    words = (2 * _GRADIENT_BYTES + OPTIMIZER_BYTES[plan.job.optimizer]) / _GRADIENT_BYTES
    return "optimizer", _pass_over(plan, int(parameters), words, dtype="fp32")


def _pass_over(plan: TrainingPlan, elements: int, count: float, dtype: str = "") -> Call:
    kernel = Elementwise(elements=max(elements, 1), kind="mul", inputs=1)
    return Call(kernel, dtype or plan.activation_dtype, count)


def layer_traffic(plan: TrainingPlan, layer: Layer) -> Iterator[Work]:
    """Of activations, for one micro batch."""
    job = plan.job
    passes = 2 + (job.recompute == "full")
    stream_bytes = plan.tokens * plan.model.hidden * plan.element_bytes
    # With sequence parallelism an all-reduce is run as its two halves, which move the same bytes.
    term = "remote_tensor" if job.tp > plan.gpus_per_node else "tensor"
    for kind in ("all_gather", "reduce_scatter"):
        yield from _among(plan, term, kind, stream_bytes, job.tp, 1, passes * len(layer.blocks))
    if mixer := layer.mixer:
        tokens = min(job.seq_len, job.cp * mixer.cached_tokens(job.seq_len))
        keys_bytes = job.micro_batch * tokens * mixer.token_bytes(plan.element_bytes, job.tp)
        states_bytes = job.micro_batch * mixer.state_bytes(job.tp)
        # Keys and values go round the ring in each pass, and their gradients once more.
        yield from _among(
            plan, "context", "all_gather", keys_bytes + states_bytes, job.cp, job.tp, passes + 1
        )
    if moe := layer.moe:
        routed_bytes = routed_rows(plan, moe) * moe.expert.hidden * plan.element_bytes
        local = min(job.ep, max(1, plan.gpus_per_node // plan.split.expert_tp))
        near_bytes = routed_bytes * _reached(job.ep, moe.top_k) / moe.top_k
        yield from _among(plan, "expert", "all_to_all", near_bytes, local, plan.split.expert_tp, 2 * passes)
        nodes = share(job.ep, local)
        crossing_bytes = routed_bytes * _reached(nodes, moe.top_k) / moe.top_k
        yield from _among(
            plan, "remote_expert", "all_to_all", crossing_bytes, nodes, plan.gpus_per_node, 2 * passes
        )


def _reached(places: int, top_k: int) -> float:
    """A token is sent once to each node, and then to each GPU, that has experts of its."""
    return places * (1 - (1 - 1 / places) ** top_k)


def pipeline_traffic(plan: TrainingPlan) -> Iterator[Work]:
    """A micro batch's activations to the next stage, and their gradients back."""
    job = plan.job
    if job.pp > 1:
        # An interleaved schedule has another chunk to run while it sends.
        term = "interleaved" if job.virtual_stages > 1 else "pipeline"
        sent_bytes = share(plan.tokens * plan.model.hidden * plan.element_bytes, job.tp)
        stride = plan.gpus_per_node if job.gpus > plan.gpus_per_node else 1
        yield from _among(plan, term, "send", sent_bytes, 2, stride, 2 * job.virtual_stages)


def weights_traffic(plan: TrainingPlan, held: Held) -> Iterator[Work]:
    """``sharding`` is paid for each micro batch, and ``gradients`` once in a step."""
    job = plan.job
    shares = (
        (held.dense_bytes, held.dense_trained, plan.split.replicas, job.tp),
        (held.expert_bytes, held.expert_trained, plan.split.expert_replicas, job.ep * plan.split.expert_tp),
    )
    for stored_bytes, trained, gpus, stride in shares:
        trained_bytes = trained * plan.element_bytes
        reduced_bytes = trained * (plan.trained_bytes if plan.is_eager else _GRADIENT_BYTES)
        if job.zero == 3 and job.pp == 1:
            gathered_bytes = stored_bytes * plan.element_bytes / plan.plain_bytes
            yield from _among(plan, "sharding", "all_gather", gathered_bytes, gpus, stride, 2)
        else:
            # Under ZeRO these are the updated weights. Without it, the second half of an all-reduce.
            gathered_bytes = trained_bytes if job.zero else reduced_bytes
            yield from _among(plan, "gradients", "all_gather", gathered_bytes, gpus, stride, 1)
        if job.zero >= 2 and not plan.keeps_layers_whole:
            yield from _among(plan, "sharding", "reduce_scatter", trained_bytes, gpus, stride, 1)
        else:
            yield from _among(plan, "gradients", "reduce_scatter", reduced_bytes, gpus, stride, 1)


def _among(
    plan: TrainingPlan, term: str, kind: str, size_bytes: float, gpus: int, stride: int, count: float
) -> Iterator[Work]:
    """A collective among ``gpus`` ranks that lie ``stride`` apart."""
    if gpus > 1 and size_bytes > 0:
        buckets = max(1, size_bytes / _BUCKET_BYTES)
        kernel = Collective(
            kind=kind,
            bytes=max(1, round(size_bytes / buckets)),
            gpus=gpus,
            gpus_per_node=max(1, plan.gpus_per_node // stride),
            network_gbps=plan.job.network_gbps,
        )
        yield term, Call(kernel, plan.activation_dtype, count * buckets)
