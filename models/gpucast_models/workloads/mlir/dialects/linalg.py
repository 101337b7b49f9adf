"""linalg, and the few ops that IREE and torch-mlir add to it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from gpucast_data.mlir import Op
from gpucast_models.ops.classes import pooling_visits
from gpucast_models.ops.graph import Role, row_length
from gpucast_models.ops.operations import Convolution, FusedAttention, Matmul, Rowwise
from gpucast_models.workloads.mlir.dialects.op_site import OpSite, Tensors, rule
from gpucast_models.workloads.mlir.tracing.arithmetic import Structure, dims_in, is_dim, structure_of
from gpucast_models.workloads.mlir.tracing.indices import apply_map
from gpucast_models.workloads.mlir.tracing.tracer import STRUCTURED, Tracer
from gpucast_models.workloads.mlir.tracing.values import Tensor

_SOFTMAX_FLOPS = 4


@rule(STRUCTURED)
def _structured(site: OpSite) -> Tensors:
    op, args = site.op, site.args
    structure = structure_of(op)
    extents = structure.extents([arg.shape for arg in args])
    points = math.prod(extents)
    destinations = args[structure.inputs : len(structure.maps)]
    results = [arg.like() for arg in destinations]
    target = None if op.results else destinations[0].buffer
    read = [args[at] for at in structure.read]
    if len(structure.products) == 1:
        left, right = structure.products[0]
        dtype_of = partial(site.tracer.product_dtype, args[left].type, args[right].type)
        others = [args[at] for at in structure.read if at not in (left, right)]
        operands = [args[left], args[right], *others]
        operation = _product(structure, extents, dtype_of())
        if isinstance(operation, Convolution):
            # cuDNN takes TF32 by default, under PyTorch as under XLA.
            operation = replace(operation, dtype=dtype_of(tf32=True))
            if args[left].buffer.spread:
                operation = _transposed(operation, args[left].buffer.spread)
            operands[0] = replace(args[left], buffer=args[left].buffer.padded or args[left].buffer)
        return site.product(operation, operands, results=results, effect=not op.results, overwrites=target)
    tables = _looked_up(site.tracer, op)
    moves = not (structure.cost.instructions or tables)
    role = Role.REDUCE if structure.reduced else Role.LAYOUT if moves else Role.MAP
    windowed = not all(is_dim(result) or result == 0 for result in structure.maps[0].results)
    windows = results[0].elements if windowed and structure.reduced else 0
    return site.emit(
        role,
        tables + read,
        results,
        picks=bool(tables) and not structure.reduced,
        **structure.cost.times(points),
        matmul_flops=2 * points * len(structure.products),
        cols=0 if windowed or not structure.reduced else row_length(extents, structure.reduced),
        window_loads=windows and pooling_visits(windows, points // windows),
        effect=not op.results,
        overwrites=target,
    )


def _looked_up(tracer: Tracer, op: Op) -> list[Tensor]:
    """The tensors that the body reads at indices of its own, as a gather does."""
    lookups = (inner for inner in op.walk() if inner.name in ("tensor.extract", "memref.load"))
    return [tracer.values[inner.operands[0]] for inner in lookups if inner.operands[0] in tracer.values]


def _product(structure: Structure, extents: Sequence[int], dtype: str) -> Matmul | Convolution:
    def size(dims: Iterable[int]) -> int:
        return math.prod(extents[dim] for dim in dims)

    def sliding(operand: int) -> list[Any]:
        results = structure.maps[operand].results
        return [
            each
            for each in results
            if [dim in reduced for dim in dims_in(each)] in ([False, True], [True, False])
        ]

    reduced = structure.reduced
    image, weights = sorted(structure.products[0], key=lambda operand: not sliding(operand))
    parallel = set(range(len(extents))) - reduced
    both = parallel & structure.dims(image) & structure.dims(weights)
    columns = parallel - structure.dims(image)
    rows = parallel - both - columns
    pairs = [sorted(dims_in(each), key=reduced.__contains__) for each in sliding(image)]
    output, window = ([pair[side] for pair in pairs] for side in (0, 1))
    if not pairs or len({*output, *window}) < 2 * len(pairs) or not rows.issuperset(output):
        return Matmul(batch=size(both), m=size(rows), n=size(columns), k=size(reduced), dtype=dtype)
    origin, moved = (
        apply_map(structure.maps[image], [step * (dim == output[0]) for dim in range(len(extents))])
        for step in (0, 1)
    )
    return Convolution(
        batch=size(rows.difference(output)),
        in_channels=size(both) * size(reduced.difference(window)),
        out_channels=size(both) * size(columns),
        output=tuple(extents[dim] for dim in output),
        window=tuple(extents[dim] for dim in window),
        stride=max(1, *(after - before for before, after in zip(origin, moved, strict=True))),
        channels_last=structure.maps[image].results[-1] not in sliding(image),
        groups=size(both) or 1,
        dtype=dtype,
    )


def _transposed(convolution: Convolution, image: Sequence[int]) -> Convolution:
    """torch-mlir transposes a convolution by putting zeros between the pixels, and those take no work."""
    sizes = tuple(image[2:])
    if len(sizes) != len(convolution.output) or not all(sizes) or image[1] != convolution.in_channels:
        return convolution
    return replace(
        convolution,
        in_channels=convolution.out_channels,
        out_channels=convolution.in_channels,
        output=sizes,
        transposed=True,
        stride=max(round(convolution.output[-1] / sizes[-1]), 1),
    )


def _results_like(site: OpSite) -> list[Tensor]:
    """New tensors like the last operands, which are the op's destinations."""
    return [arg.like() for arg in site.args[-max(len(site.op.results), 1) :]]


@rule("linalg.softmax")
def _softmax(site: OpSite) -> Tensors:
    source = site.args[0]
    cols = source.shape[site.attributes["dimension"]]
    operation = Rowwise(
        kind="softmax", rows=source.elements // (cols or 1), cols=cols, moved_bytes=2 * source.bytes
    )
    flops = _SOFTMAX_FLOPS * source.elements
    results = _results_like(site)
    results[0].buffer.causal = source.buffer.causal
    return site.emit(
        Role.KERNEL,
        [source],
        results,
        operation=operation,
        flops=flops,
        effect=not site.op.results,
        exponential=True,
    )


@rule("iree_linalg_ext.attention iree_linalg_ext.online_attention tm_tensor.attention")
def _attention(site: OpSite) -> Tensors:
    args = site.args
    results = _results_like(site)
    query, key, value = (arg.shape for arg in args[:3])
    heads, q_len, kv_len, widths = math.prod(query[:-2]), query[-2], key[-2], (query[-1], value[-1])
    if maps := site.attributes.get("indexing_maps"):
        sizes: dict[int, int] = {}
        for own, arg in zip(maps, args[:3], strict=False):
            sizes |= {result[1]: size for result, size in zip(own.results, arg.shape, strict=True)}
        q, k, v = ({result[1] for result in own.results} for own in maps[:3])
        groups = (q & k & v, q - k, k - q, (q & k) - v, v - k)
        heads, q_len, kv_len, *rest = (math.prod(sizes[dim] for dim in group) for group in groups)
        widths = (rest[0], rest[1])
    dtype = site.product_dtype()
    masked = site.attributes.get("is_causal") or any(arg.buffer.causal for arg in args[3:])
    batch = query[0] if len(query) > 3 and query[0] and heads % query[0] == 0 else 1
    group = args[1].buffer.repeats if heads // batch % args[1].buffer.repeats == 0 else 1
    operation = FusedAttention(
        batch=batch,
        heads=heads // batch,
        kv_heads=heads // batch // group,
        causal=bool(masked),
        q_len=q_len,
        kv_len=kv_len,
        head_dim=sum(widths) // 2,
        dtype=dtype,
    )
    # The kernel works out a mask from positions for itself.
    read = [*args[:3], *(arg for arg in args[3 : -len(results)] if not arg.buffer.positional)]
    return site.product(operation, read, results=results)


@rule("iree_linalg_ext.sort iree_linalg_ext.topk tm_tensor.sort tm_tensor.topk")
def _sort(site: OpSite) -> Tensors:
    return site.sort(site.args[0].shape[site.attributes["dimension"]], _results_like(site))


@rule("iree_linalg_ext.scan iree_linalg_ext.arg_compare tm_tensor.scan")
def _scan(site: OpSite) -> Tensors:
    return site.emit(Role.REDUCE, site.args[:1], _results_like(site), flops=site.args[0].elements)
