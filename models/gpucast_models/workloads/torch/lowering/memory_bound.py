"""The kernels that memory bounds: pointwise ops, copies, gathers, reductions, norms and pooling."""

import math
from dataclasses import replace

from gpucast_models.ops.classes import ClassedKernel, fused_kernel, pooling_visits, scale
from gpucast_models.ops.operations import Rowwise, Stream
from gpucast_models.workloads.torch.eager_kernels import rule, stream
from gpucast_models.workloads.torch.trace import CHANNELS_LAST, FUSED, SCATTERS, STRIDED, TensorSpec, TracedOp

# Rough instruction counts for one element. Other pointwise functions count as one.
_INSTRUCTIONS = {
    "div": 8,
    "exp": 8,
    "sigmoid": 12,
    "silu": 16,
    "tanh": 16,
    "gelu": 20,
    "mish": 40,
    "softplus": 24,
}
# A multi-tensor kernel takes about this many tensors.
_TENSORS_PER_LAUNCH = 40
_WARP = 32
# A layer norm's block takes at least as long as for a row of this length.
_NORM_ROW_VISITS = 1024


def _is_uniform(tensors: tuple[TensorSpec, ...]) -> bool:
    """Whether a kernel can use wide loads, with no arithmetic on indices."""
    large = [tensor for tensor in tensors if tensor.shape]
    return len({(it.shape, it.layout, it.bytes) for it in large}) <= 1 and all(
        it.layout != STRIDED or len(it.shape) > 1 for it in large
    )


@rule(
    "native_dropout* hardswish* hardsigmoid* hardtanh* leaky_relu* elu* mish* softplus* glu* _prelu_kernel* "
    "gelu* silu* log_sigmoid_forward log_sigmoid_backward tril triu masked_fill where floor_divide rsub "
    "mse_loss* smooth_l1_loss* huber_loss* binary_cross_entropy* binary_cross_entropy_with_logits"
)
def pointwise(op: TracedOp, tf32: bool) -> list[ClassedKernel]:
    moved = stream(op, _INSTRUCTIONS.get(op.name.removesuffix("_backward"), 1))
    if _is_uniform((*op.inputs, op.outputs[0])) or op.name.startswith("native_dropout"):
        return [ClassedKernel("pointwise", moved)]
    return [ClassedKernel("broadcast", moved, visits=op.outputs[0].elements)]


@rule(FUSED)
def _fused(op: TracedOp, tf32: bool) -> list[ClassedKernel]:
    own = op.attributes
    moved = replace(stream(op), instructions=own["instructions"], fp64_instructions=own["fp64_instructions"])
    counts = {name: own[name] for name in ("elements", "reductions", "cols")}
    return [fused_kernel(moved, **counts, turns="turn" in own["ops"])]


@rule("optimizer_step")
def _optimizer(op: TracedOp, tf32: bool) -> list[ClassedKernel]:
    # Python's loop over the parameters costs about a launch for every twenty.
    tensors = int(op.attributes["tensors"])
    launches = math.ceil(tensors / _TENSORS_PER_LAUNCH) + tensors / 20
    return [ClassedKernel("optimizer", stream(op), launches=launches)]


@rule("clone copy _to_copy")
def _copy(op: TracedOp, tf32: bool) -> list[ClassedKernel]:
    source, result = op.inputs[-1], op.outputs[0]
    moved = Stream(read_bytes=source.bytes, written_bytes=result.bytes)
    if source.layout != result.layout or source.shape != result.shape:
        return [ClassedKernel("reorder", moved, visits=result.elements)]
    return [ClassedKernel("pointwise" if source.dtype == result.dtype else "cast", moved)]


@rule(
    "fill zero zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full arange linspace "
    "eye rand randn rand_like randn_like randint bernoulli uniform normal"
)
def _fill(op: TracedOp, tf32: bool) -> list[ClassedKernel]:
    return [ClassedKernel("pointwise", Stream(read_bytes=0, written_bytes=op.outputs[0].bytes))]


@rule("cat stack")
def _join(op: TracedOp, tf32: bool) -> list[ClassedKernel]:
    return [ClassedKernel("join", stream(op), visits=op.outputs[0].elements)]


@rule(
    "constant_pad_nd reflection_pad1d* reflection_pad2d* replication_pad1d* replication_pad2d* roll flip "
    "repeat slice_backward select_backward unfold_backward as_strided_backward diagonal_backward "
    "pixel_shuffle pixel_unshuffle im2col col2im upsample_nearest1d* upsample_nearest2d* upsample_nearest3d* "
    "upsample_linear1d* upsample_bilinear2d* upsample_trilinear3d* upsample_bicubic2d* slice_scatter "
    "select_scatter embedding_dense_backward _embedding_bag_backward nll_loss_backward nll_loss2d_backward"
)
def _rearrange(op: TracedOp, tf32: bool) -> list[ClassedKernel]:
    return [ClassedKernel("rearrange", stream(op), visits=op.outputs[0].elements)]


@rule("embedding index index_select gather nll_loss_forward nll_loss2d_forward")
def _gather(op: TracedOp, tf32: bool) -> list[ClassedKernel]:
    """Only the chosen rows of the table are read."""
    written = op.outputs[0].bytes
    indices = sum(tensor.bytes for tensor in op.inputs[1:])
    return [ClassedKernel("rearrange", Stream(read_bytes=written + indices, written_bytes=written))]


@rule("_embedding_bag _embedding_bag_forward_only")
def _bag(op: TracedOp, tf32: bool) -> list[ClassedKernel]:
    table, indices = op.inputs[:2]
    read = indices.elements * table.bytes / table.shape[0] + indices.bytes
    return [ClassedKernel("rearrange", Stream(read_bytes=read, written_bytes=op.outputs[0].bytes))]


@rule(*SCATTERS)
def _scatter(op: TracedOp, tf32: bool) -> list[ClassedKernel]:
    updates = sum(tensor.bytes for tensor in op.inputs[1:])
    return [ClassedKernel("rearrange", Stream(read_bytes=2 * updates, written_bytes=op.inputs[-1].bytes))]


@rule(
    "sum mean var var_mean std std_mean amax amin max min argmax argmin any all linalg_vector_norm prod "
    "histc _weight_norm_interface*"
)
def reduction(op: TracedOp, tf32: bool) -> list[ClassedKernel]:
    traits = {"spread": float(op.name.startswith(("var", "std")))}
    return [ClassedKernel("reduction", stream(op), traits, visits=op.inputs[0].elements)]


@rule("logsumexp")
def _log_sum_exp(op: TracedOp, tf32: bool) -> list[ClassedKernel]:
    """The largest is found and taken off, the exponentials are summed, and five small ops finish."""
    whole, result = op.inputs[0], op.outputs[0]
    reduced = replace(reduction(op, tf32)[0], runs=2, launches=2)
    passes = [Stream(read_bytes=it.bytes, written_bytes=it.bytes) for it in (whole, result)]
    return [
        reduced,
        ClassedKernel("broadcast", passes[0], visits=whole.elements),
        ClassedKernel("pointwise", passes[0]),
        ClassedKernel("pointwise", passes[1], runs=5, launches=2),
    ]


@rule("cumsum cumprod cummax cummin logcumsumexp")
def _scan(op: TracedOp, tf32: bool) -> list[ClassedKernel]:
    """A block goes along each row from end to end. A lone row is shared among all the blocks."""
    first = op.inputs[0]
    length = (first.shape or (1,))[op.attributes.get("dim", -1)]
    row_bytes = first.bytes * length / first.elements if length < first.elements else 0
    return [ClassedKernel("scan", stream(op), visits=first.elements, serial_bytes=4 * row_bytes)]


@rule(
    "max_pool2d_with_indices* max_pool3d_with_indices* avg_pool2d* avg_pool3d* _adaptive_avg_pool2d* "
    "_adaptive_avg_pool3d* adaptive_max_pool2d*"
)
def _pool(op: TracedOp, tf32: bool) -> list[ClassedKernel]:
    larger = max(it.elements for it in (op.inputs[0], op.outputs[0]))
    window, axes = op.attributes.get("kernel_size"), 3 if "3d" in op.name else 2
    visits = larger
    if window and not op.name.endswith("backward"):
        visits = pooling_visits(op.outputs[0].elements, math.prod(window) ** (axes // len(window)))
    kind = "pool_3d" if axes == 3 else "pool"
    return [ClassedKernel(kind, stream(op), {"average": float("avg" in op.name)}, visits=visits)]


@rule("native_batch_norm* _native_batch_norm_legit _native_batch_norm_legit_no_training")
def _batch_norm(op: TracedOp, tf32: bool) -> list[ClassedKernel]:
    """Statistics take a pass of their own."""
    reads = 2 if op.attributes.get("training") or op.phase == "backward" else 1
    traits = {"pixels": scale(math.prod(op.inputs[0].shape[2:]), 784, 6), "statistics": reads - 1.0}
    first = op.inputs[0]
    # A block sums each channel, unless the channels lie side by side.
    is_serial = reads > 1 and len(first.shape) > 2 and first.layout != CHANNELS_LAST
    serial_bytes = first.bytes / first.shape[1] if is_serial else 0
    moved = stream(op, reads=reads)
    return [ClassedKernel("batch_norm", moved, traits, launches=2, serial_bytes=serial_bytes)]


@rule("native_group_norm*")
def _group_norm(op: TracedOp, tf32: bool) -> list[ClassedKernel]:
    """A block sums each group of each image."""
    first, means = op.inputs[0], op.inputs[2] if op.name.endswith("backward") else op.outputs[1]
    moved, group_bytes = stream(op, reads=2), first.bytes / means.elements
    return [ClassedKernel("group_norm", moved, launches=3, visits=first.elements, serial_bytes=group_bytes)]


@rule("native_layer_norm* rms_norm*")
def _norm(op: TracedOp, tf32: bool) -> list[ClassedKernel]:
    # A row may span several axes. The weights say how many, or else the means.
    first, is_rms = op.inputs[0], op.name.startswith("rms")
    if is_rms:
        cols = next(
            (it.elements for it in op.inputs[1:] if len(it.shape) < len(first.shape)), first.shape[-1]
        )
    else:
        cols = first.elements // (op.inputs[2] if op.name.endswith("backward") else op.outputs[1]).elements
    return _rowwise(op, "norm", "rms" if is_rms else "layer", cols)


@rule("_softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data")
def _softmax(op: TracedOp, tf32: bool) -> list[ClassedKernel]:
    shape, dim = op.inputs[0].shape or (1,), op.attributes.get("dim", -1)
    if math.prod(shape[dim:][1:]) >= _WARP:
        # Threads lie along the later axes, and each reads its own column to sum it and again to scale it.
        moved = stream(op, _INSTRUCTIONS["exp"], reads=2)
        return [ClassedKernel("softmax_columns", moved, visits=3 * op.inputs[0].elements)]
    return _rowwise(op, "softmax", "softmax", shape[dim])


def _rowwise(op: TracedOp, kind: str, variant: str, cols: int) -> list[ClassedKernel]:
    first = op.inputs[0]
    rowwise = Rowwise(kind=variant, rows=first.elements // cols, cols=cols, moved_bytes=op.bytes)
    traits = {"short_rows": min(scale(cols, 1024, 6), 0)}
    # A block takes each row: it reads it to sum it, reads it again and writes it.
    kernels = [ClassedKernel(kind, rowwise, traits, serial_bytes=3 * first.bytes / rowwise.rows)]
    if kind == "norm":
        kernels = [replace(kernels[0], visits=rowwise.rows * max(cols, _NORM_ROW_VISITS))]
    # These kernels need dense rows, so they copy any other input first.
    copied = ClassedKernel("reorder", Stream(read_bytes=first.bytes, written_bytes=first.bytes))
    return kernels + [copied] * (first.layout != "dense")
