"""The kernels of ops that go to a library: products, convolutions, attention, sorts and solvers."""

import math
from dataclasses import replace

from gpucast_models.ops.classes import ROUGH, ClassedKernel, convolution_kernels, matmul_kernel, scale
from gpucast_models.ops.operations import Convolution, FusedAttention, Matmul, Solve, Stream, sort_passes
from gpucast_models.workloads.torch.eager_kernels import product_dtype, rule, stream
from gpucast_models.workloads.torch.trace import CHANNELS_LAST, TensorSpec, TracedOp

# An inverse, like a solve, is a factorisation and two triangular solves.
_SOLVERS = {
    "linalg_cholesky_ex": ("cholesky",),
    **dict.fromkeys(("linalg_lu_factor_ex", "linalg_lu", "_linalg_det", "_linalg_slogdet"), ("lu",)),
    **dict.fromkeys(("linalg_inv_ex", "_linalg_solve_ex"), ("lu", "triangular", "triangular")),
    **dict.fromkeys(("linalg_solve_triangular", "triangular_solve"), ("triangular",)),
    **dict.fromkeys(("cholesky_solve", "cholesky_inverse", "linalg_lu_solve"), ("triangular", "triangular")),
    **dict.fromkeys(("geqrf", "linalg_householder_product"), ("qr",)),
    "linalg_qr": ("qr", "qr"),
    "_linalg_eigh": ("eigh",),
    "_linalg_svd": ("svd",),
}
_MATRIX_SECOND = ("triangular_solve", "cholesky_solve")


@rule("mm addmm bmm baddbmm addbmm mv addmv dot _int_mm _scaled_mm _grouped_mm")
def _matmul(op: TracedOp, tf32: bool) -> list[ClassedKernel]:
    has_addend = "add" in op.name
    left, right = op.inputs[has_addend : has_addend + 2]
    k = left.shape[-1]
    n = right.shape[-1] if len(right.shape) > 1 else 1
    batch = math.prod(right.shape[:-2])
    # A grouped product shares its rows among the groups.
    m = -(-math.prod(left.shape[:-1]) // batch)
    kernel = matmul_kernel(Matmul(m=m, n=n, k=k, batch=batch, dtype=product_dtype(left, tf32)))
    # A complex product is four real ones.
    return [replace(kernel, runs=4) if left.dtype.startswith("complex") else kernel]


@rule("attention*")
def _attention(op: TracedOp, tf32: bool) -> list[ClassedKernel]:
    query, key, value = op.inputs[:3]
    backward = op.name.endswith("backward")
    batch, heads, q_len, width = query.shape
    fused = FusedAttention(
        batch=batch,
        heads=heads,
        kv_heads=key.shape[1],
        q_len=q_len,
        kv_len=key.shape[2],
        head_dim=(width + value.shape[3]) // 2,
        causal=bool(op.attributes["causal"]),
        backward=backward,
        dtype=product_dtype(query, tf32=False),
    )
    traits = {
        "masked": float(len(op.inputs) > 3 + backward),
        "keys": min(scale(fused.kv_len, 1024, 6), 0),
        "width": min(scale(width, 64), 0),
    }
    return [ClassedKernel("attention", fused, traits)]


@rule("recurrent*")
def _recurrent(op: TracedOp, tf32: bool) -> list[ClassedKernel]:
    """As cuDNN runs a layer: one product for all the inputs, then a product and the gates for each step."""
    sequence, _, hidden = op.inputs[:3]
    (steps, batch, features), (gates, width) = sequence.shape, hidden.shape
    dtype = product_dtype(sequence, tf32=True)
    passes = 2 if op.name.endswith("backward") else 1
    gate_bytes = batch * gates * sequence.bytes / sequence.elements
    return [
        ClassedKernel("recurrent", Matmul(m=steps * batch, n=gates, k=features, dtype=dtype), runs=passes),
        ClassedKernel(
            "recurrent",
            Matmul(m=batch, n=gates, k=width, dtype=dtype),
            runs=passes * steps,
            launches=steps / 2,
        ),
        ClassedKernel(
            "pointwise", Stream(read_bytes=2 * gate_bytes, written_bytes=gate_bytes), runs=steps, launches=0
        ),
    ]


@rule("convolution")
def _convolution(op: TracedOp, tf32: bool) -> list[ClassedKernel]:
    image, weight, *bias = op.inputs
    result = op.outputs[0]
    kernels = _convolution_pass(op, image, weight, result)
    if bias:
        # cuDNN leaves the bias to a kernel of its own. PyTorch's depthwise kernel does not.
        added = Stream(read_bytes=result.bytes, written_bytes=result.bytes)
        if kernels[0].kind not in ("conv_depthwise", "conv_direct"):
            kernels.append(ClassedKernel("conv_bias", added, visits=result.elements))
    return kernels


@rule("convolution_backward")
def _convolution_backward(op: TracedOp, tf32: bool) -> list[ClassedKernel]:
    """The gradients of the image and of the weight each take as many products as the forward pass."""
    result, image, weight = op.inputs[:3]
    of_image, of_weight, of_bias = op.attributes["output_mask"]
    kernels = _convolution_pass(op, image, weight, result) * (bool(of_image) + bool(of_weight))
    summed = ClassedKernel("reduction", Stream(read_bytes=result.bytes, written_bytes=4))
    return [*kernels, summed] if of_bias else kernels


def _convolution_pass(
    op: TracedOp, image: TensorSpec, weight: TensorSpec, result: TensorSpec
) -> list[ClassedKernel]:
    if op.attributes["transposed"]:
        image, result = result, image
    groups, stride = int(op.attributes["groups"]), max(op.attributes["stride"])
    conv = Convolution(
        batch=image.shape[0],
        in_channels=image.shape[1],
        out_channels=result.shape[1],
        output=result.shape[2:],
        window=weight.shape[2:],
        stride=stride,
        dilation=max(op.attributes.get("dilation", [1])),
        transposed=bool(op.attributes["transposed"]),
        channels_last=CHANNELS_LAST in (image.layout, weight.layout),
        groups=groups,
        dtype=product_dtype(image, tf32=True),
    )
    return convolution_kernels(conv, image.bytes + weight.bytes, result.bytes)


@rule(*_SOLVERS)
def _solve(op: TracedOp, tf32: bool) -> list[ClassedKernel]:
    matrix = op.inputs[op.name in _MATRIX_SECOND]
    whole = Solve(
        method="",
        shape=matrix.shape,
        right_elements=op.outputs[0].elements,
        dtype=product_dtype(matrix, tf32=False),
        element_bytes=matrix.bytes // matrix.elements,
        is_complex=matrix.dtype.startswith("complex"),
    )
    parts = (part for method in _SOLVERS[op.name] for part in replace(whole, method=method).parts())
    return [ClassedKernel(ROUGH, part, runs=runs, true_flops=0) for part, runs in parts]


@rule("sort topk median kthvalue multinomial _fft_c2c _fft_r2c _fft_c2r")
def _sort(op: TracedOp, tf32: bool) -> list[ClassedKernel]:
    """A sort, a selection or a Fourier transform."""
    first, moved = op.inputs[0], stream(op)
    dims = op.attributes.get("dim", -1)
    length = math.prod((first.shape or (1,))[dim] for dim in (dims if isinstance(dims, list) else [dims]))
    return [ClassedKernel(ROUGH, sort_passes(first.elements, length, moved.read_bytes, moved.written_bytes))]


@rule("_euclidean_dist _cdist_forward")
def _distances(op: TracedOp, tf32: bool) -> list[ClassedKernel]:
    """Euclidean distances come from a product, then a pass to clamp it and one for its square root."""
    left, result = op.inputs[0], op.outputs[0]
    if op.name != "_euclidean_dist":
        return [ClassedKernel(ROUGH, stream(op, 3 * left.shape[-1]))]
    *batch, m, n = result.shape
    product = Matmul(batch=math.prod(batch), m=m, n=n, k=left.shape[-1], dtype=product_dtype(left, tf32))
    finish = Stream(read_bytes=result.bytes, written_bytes=result.bytes)
    return [ClassedKernel("matmul", product), ClassedKernel("pointwise", finish, runs=2, launches=2)]


@rule("_trilinear")
def _trilinear(op: TracedOp, tf32: bool) -> list[ClassedKernel]:
    """nn.Bilinear and each of its gradients take a product for every output feature."""
    (rows, _), (features, k, n) = (
        next(it.shape for it in (*op.inputs, *op.outputs) if len(it.shape) == rank) for rank in (2, 3)
    )
    product = Matmul(m=rows, n=n, k=k, dtype=product_dtype(op.inputs[0], tf32))
    return [ClassedKernel(ROUGH, product, runs=features, launches=3 * features)]
