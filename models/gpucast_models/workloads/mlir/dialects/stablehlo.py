"""StableHLO's products, reductions and collectives, and the custom calls that JAX and XLA emit."""

import math
from collections.abc import Sequence

from gpucast_data.mlir import Op
from gpucast_data.schema.errors import InputError
from gpucast_models.ops.graph import Role
from gpucast_models.ops.operations import Convolution, Exchange, FusedAttention, Matmul, Solve, Stream
from gpucast_models.workloads.mlir.dialects.common_ops import no_work, same, view
from gpucast_models.workloads.mlir.dialects.op_site import OpSite, Tensors, rule, total_bytes
from gpucast_models.workloads.mlir.tracing.arithmetic import COSTS, Cost, body_cost
from gpucast_models.workloads.mlir.tracing.values import dtype_of

_ALGORITHM_DTYPES = {"f32": "fp32", "tf32": "tf32", "bf16": "bf16", "f16": "fp16", "f64": "fp64"}
_EXCHANGES = {
    "all_reduce": "all_reduce",
    "all_gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "all_to_all": "all_to_all",
    "collective_broadcast": "all_gather",
    "collective_permute": "send",
}
_RANDOM_INSTRUCTIONS = 50
# Compilers do a running total as a scan, in a few steps for each element.
_SCAN_STEPS = 3
_BATCH_NORM_FLOPS = {"inference": 4, "training": 8, "grad": 12}
_MARKERS = (
    "Sharding",
    "LayoutConstraint",
    "annotate_device_placement",
    "xla.sdy.FuncResultSharding",
    "xla.sdy.PropagationBarrier",
)
_SHARD_VIEWS = ("SPMDFullToShardShape", "SPMDShardToFullShape")
_NO_WORK = ("shape_assertion", "AllocateBuffer", "xla.sdy.ShardingGroup")
_SELECTIONS = ("mhlo.topk", "TopK", "ApproxTopK", "stablehlo.dynamic_top_k", "stablehlo.dynamic_approx_top_k")
# By a part of the call's name, as in cusolver_potrf_ffi or lapack_spotrf_ffi.
_ROUTINES = {
    "potrf": "cholesky",
    "getrf": "lu",
    **dict.fromkeys(("geqrf", "geqp3", "orgqr", "ungqr"), "qr"),
    **dict.fromkeys(("syevd", "syevj", "heevd", "sytrd", "hetrd"), "eigh"),
    **dict.fromkeys(("gesvd", "gesdd"), "svd"),
    "trsm": "triangular",
}
# Threefry is twenty rounds of an add, a rotation and an exclusive or.
_MAPS = {"threefry2x32": Cost(0, 100), "lu_pivots_to_permutation": Cost(0, 2)}


def _dtype(site: OpSite) -> str:
    """XLA runs f32 products as tf32, unless the op asks for the highest precision or names an algorithm."""
    algorithm = site.attributes.get("algorithm")
    if isinstance(algorithm, dict):
        if algorithm["num_primitive_operations"] > 1:
            return "fp32"
        return _ALGORITHM_DTYPES.get(algorithm["lhs_precision_type"], "fp8")
    return site.product_dtype(tf32="HIGHEST" not in site.attributes.get("precision_config", ()))


@rule("stablehlo.dot_general stablehlo.dot")
def _dot(site: OpSite) -> Tensors:
    plain = {"lhs_contracting_dimensions": [len(site.args[0].shape) - 1], "rhs_contracting_dimensions": [0]}
    numbers = site.attributes.get("dot_dimension_numbers", plain)
    sides = []
    for side, arg in zip(("lhs", "rhs"), site.args, strict=True):
        batch, summed = (numbers.get(f"{side}_{kind}_dimensions", []) for kind in ("batching", "contracting"))
        free = [at for at in range(len(arg.shape)) if at not in batch and at not in summed]
        sides.append([math.prod(arg.shape[at] for at in group) for group in (batch, summed, free)])
    (batch, k, m), (*shared, n) = sides
    if shared != [batch, k]:
        raise ValueError
    return site.product(Matmul(batch=batch, m=m, n=n, k=k, dtype=_dtype(site)))


@rule("stablehlo.einsum")
def _einsum(site: OpSite) -> Tensors:
    inputs, _, result = site.attributes["einsum_config"].partition("->")
    left, right = inputs.split(",")
    sizes = dict(zip(left + right, site.args[0].shape + site.args[1].shape, strict=True))
    both = set(left) & set(right)
    groups = (both & set(result), set(left) - both, set(right) - both, both - set(result))
    batch, m, n, k = (math.prod(sizes[name] for name in group) for group in groups)
    return site.product(Matmul(batch=batch, m=m, n=n, k=k, dtype=_dtype(site)))


@rule("chlo.ragged_dot")
def _ragged_dot(site: OpSite) -> Tensors:
    """Each row meets one group's weights. Groups are taken to be of equal size."""
    groups = site.args[2].shape[-1]
    rows, depth = site.args[0].shape[-2:]
    if len(site.args[0].shape) != 2 or len(site.args[1].shape) != 3:
        return site.by_bytes()
    cols = site.results[0].shape[-1]
    operation = Matmul(batch=groups, m=-(-rows // groups), n=cols, k=depth, dtype=_dtype(site))
    flops = Matmul(m=rows, n=cols, k=depth, dtype=operation.dtype).flops
    return site.emit(Role.KERNEL, operation=operation, flops=flops, matmul_flops=flops)


@rule("stablehlo.convolution stablehlo.dynamic_conv")
def _convolution(site: OpSite) -> Tensors:
    layouts = zip(site.attributes["dimension_numbers"], (*site.args[:2], site.results[0]), strict=True)
    image, kernel, result = (dict(zip(layout, tensor.shape, strict=True)) for layout, tensor in layouts)
    spatial = [str(at) for at in range(len(image) - 2)]
    groups = site.attributes["feature_group_count"] * site.attributes["batch_group_count"]
    channels, stride = (kernel["i"] * groups, kernel["o"]), max(site.attributes.get("window_strides") or [1])
    if (spread := max(site.attributes.get("lhs_dilation") or [1])) > 1:
        # Transposed: the zeros between the input's pixels take no work.
        channels, stride, result = channels[::-1], spread, image | {"b": result["b"]}
    operation = Convolution(
        batch=result["b"],
        in_channels=channels[0],
        out_channels=channels[1],
        output=tuple(result[at] for at in spatial),
        window=tuple(kernel[at] for at in spatial),
        stride=stride,
        dilation=max(site.attributes.get("rhs_dilation") or [1]),
        transposed=spread > 1,
        channels_last=list(image)[-1] == "f",
        groups=groups,
        dtype=_dtype(site),
    )
    return site.product(operation)


@rule("stablehlo.reduce")
def _reduce(site: OpSite) -> Tensors:
    return site.reduction(site.attributes["dimensions"], body_cost(site.op.body))


@rule("stablehlo.reduce_window")
def _reduce_window(site: OpSite) -> Tensors:
    windows, padding = site.attributes["window_dimensions"], site.attributes.get("padding") or [0]
    return _window(site, windows, padding, body_cost(site.op.body))


def _window(site: OpSite, windows: Sequence[int], padding: Sequence[int], cost: Cost) -> Tensors:
    window = math.prod(windows)
    is_running_total = window == max(windows, default=1) == max(padding) + 1 and window in site.args[0].shape
    return site.pooling(min(window, _SCAN_STEPS) if is_running_total else window, cost)


@rule("stablehlo.select_and_scatter")
def _select_and_scatter(site: OpSite) -> Tensors:
    steps = site.args[1].elements * math.prod(site.attributes.get("window_dimensions", ()))
    # The result is cleared, and then added to.
    read, written = site.args[0].bytes + 2 * site.args[1].bytes, site.results[0].bytes + site.args[1].bytes
    operation = Stream(read_bytes=read, written_bytes=written, instructions=steps)
    return site.emit(Role.KERNEL, operation=operation, flops=steps)


@rule("stablehlo.scatter")
def _scatter(site: OpSite) -> Tensors:
    updates = site.args[-1].elements
    return site.update(0, updates, updates * body_cost(site.op.body).flops)


@rule("stablehlo.cholesky stablehlo.triangular_solve")
def _cholesky(site: OpSite) -> Tensors:
    return _solve(site, "cholesky" if len(site.args) == 1 else "triangular")


def _solve(site: OpSite, method: str) -> Tensors:
    matrix = site.args[0]
    operation = Solve(
        method=method,
        shape=matrix.shape,
        right_elements=site.args[1].elements if method == "triangular" else 0,
        dtype=dtype_of(matrix.type),
        element_bytes=matrix.type.bits // 8,
        is_complex=matrix.type.element.startswith("complex"),
    )
    site.tracer.warn(
        "not_measured", "No factorisation or triangular solve was measured, so their times are rough."
    )
    return site.emit(Role.KERNEL, operation=operation, flops=operation.flops, guessed=True)


@rule("stablehlo.sort stablehlo.topk stablehlo.fft chlo.top_k")
def _sort(site: OpSite) -> Tensors:
    sizes = site.attributes.get("fft_length") or [site.args[0].shape[site.attributes.get("dimension", -1)]]
    return site.sort(math.prod(sizes))


@rule("stablehlo.rng stablehlo.rng_bit_generator")
def _random(site: OpSite) -> Tensors:
    instructions = _RANDOM_INSTRUCTIONS * site.results[-1].elements
    operation = Stream(read_bytes=0, written_bytes=site.results[-1].bytes, instructions=instructions)
    return site.emit(Role.KERNEL, operation=operation, pinned=site.op.name.endswith(".rng"))


@rule(*(f"stablehlo.batch_norm_{kind}" for kind in _BATCH_NORM_FLOPS))
def _batch_norm(site: OpSite) -> Tensors:
    kind = site.op.name.rpartition("_")[2]
    flops = _BATCH_NORM_FLOPS[kind] * site.args[0].elements
    if kind == "inference":
        return site.emit(Role.MAP, flops=flops, instructions=flops)
    # One pass for the statistics, and one to apply them.
    read = 2 * total_bytes(site.args)
    operation = Stream(read_bytes=read, written_bytes=site.results[0].bytes, instructions=flops)
    return site.emit(Role.KERNEL, operation=operation, flops=flops)


@rule(*(f"stablehlo.{name}" for name in _EXCHANGES))
def _collective(site: OpSite) -> Tensors:
    kind = _EXCHANGES[site.op.verb]
    module = site.tracer.program.module.attributes
    everyone = module.get("mhlo.num_replicas", 1) * module.get("mhlo.num_partitions", 1)
    gpus = 2 if kind == "send" else site.attributes.get("replica_group_size") or everyone
    size = max(total_bytes(site.args), total_bytes(site.results))
    if gpus > 1:
        site.tracer.warn(
            "network_assumed", "Collectives assume 8 GPUs to a node, and do not overlap with other work."
        )
    return site.emit(Role.KERNEL, operation=Exchange(kind=kind, bytes=size, gpus=gpus))


@rule("stablehlo.custom_call")
def _custom_call(site: OpSite) -> Tensors:
    target = str(site.attributes["call_target_name"])
    if target == "shape_assertion" and site.args[0].number() == 0:
        _refuse_sizes(site.op, site.args)
    if target in _NO_WORK:
        return no_work(site)
    if target in _MARKERS:
        return same(site)
    if target in _SHARD_VIEWS:
        return view(site)
    if target == "stablehlo.dynamic_rng_bit_generator":
        return _random(site)
    if target == "stablehlo.dynamic_reduce_window":
        return _window(site, site.args[-5].known.tolist(), site.args[-1].known.ravel().tolist(), Cost(1, 1))
    site.name += f" @{target[:80]}"
    if target in _SELECTIONS:
        return site.sort(site.args[0].shape[-1])
    if target.startswith("__cudnn$fmha") and [len(arg.shape) for arg in site.args[:3]] == [4] * 3:
        return _cudnn_attention(site)
    method = next((own for routine, own in _ROUTINES.items() if routine in target), None)
    if method and site.args and len(site.args[0].shape) > 1:
        return _solve(site, method)
    as_op = COSTS.get(target.replace("mhlo.", "chlo."))
    cost = next((own for part, own in _MAPS.items() if part in target), as_op)
    return site.elementwise(cost) if cost and site.op.results else site.by_bytes()


def _refuse_sizes(op: Op, args: Tensors) -> None:
    message = str(op.attributes.get("error_message", "")).partition(" Using the following")[0]
    for at, arg in enumerate(args[1:]):
        message = message.replace(f"{{{at}}}", str(arg.number()))
    raise InputError("dims", f"The program rejects these dims: {message[:300]}")


def _cudnn_attention(site: OpSite) -> Tensors:
    """cuDNN's flash attention. Its result has the heads second, whatever the layout of the operands."""
    query, key = site.args[0].shape, site.args[1].shape
    heads_second = site.results[0].shape == query
    heads, length = (1, 2) if heads_second else (2, 1)
    operation = FusedAttention(
        batch=query[0],
        heads=query[heads],
        kv_heads=key[heads],
        q_len=query[length],
        kv_len=key[length],
        head_dim=query[3],
        causal='CAUSAL"' in str(site.attributes.get("backend_config")),
        backward="Backward" in site.name,
        dtype=site.product_dtype(),
    )
    return site.product(operation)
