"""What ``torch.compile`` makes of a step's eager ops: a graph, fused as Inductor does in its default mode.

Products, convolutions, attention and ops with no simple loop keep their library kernels, with nothing fused
into them. The rest becomes nodes for ``ops.fusion``, and each kernel that it makes becomes one op.
"""

import json
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpucast_models.ops.fusion import FusedKernel, fuse
from gpucast_models.ops.graph import Buffer, Graph, Node, Role, needed, row_length
from gpucast_models.ops.operations import Rowwise, Stream
from gpucast_models.workloads.torch.lowering import kernels_of
from gpucast_models.workloads.torch.trace import CHANNELS_LAST, DENSE, FUSED, Phase, TensorSpec, TracedOp

_MAPS = ("pointwise", "broadcast", "cast", "reorder", "join", "rearrange")
_NORMS = ("norm", "softmax", "softmax_columns", "batch_norm", "group_norm")
_NORM_INSTRUCTIONS = 4
# Inductor puts a network in channels-last order if these factors on its convolutions' FLOPs favour that.
_GROUPED, _SMALL, _NARROWING, _OTHER = 1.358, 0.783, 0.725, 0.823
_SMALL_CHANNELS = 64


class Stored(NamedTuple):
    """The storage that an operand is a view of."""

    name: int
    bytes: int


class EagerCall(NamedTuple):
    op: TracedOp
    reads: tuple[Stored, ...]
    writes: tuple[Stored, ...]


def compiled_ops(calls: Sequence[EagerCall], results: Collection[int]) -> list[TracedOp]:
    """``results`` names the storages that outlive the step. The two passes are compiled apart."""
    builder = _GraphBuilder(_prefers_channels_last([it.op for it in calls if _is_2d_convolution(it.op)]))
    for call in calls:
        builder.add(call)
    wanted, ops = builder.outputs(results), list[TracedOp]()
    for phase in reversed(builder.nodes):
        graph = Graph(nodes=needed(builder.nodes[phase], wanted), inputs=(), outputs=wanted)
        ops[:0] = (builder.op_of(kernel, phase) for kernel in fuse(graph, into_products=False))
        wanted = graph.captured + wanted
    return _counted(ops)


def _counted(ops: Sequence[TracedOp]) -> list[TracedOp]:
    keys = [(op.name, op.phase, op.inputs, op.outputs, json.dumps(op.attributes)) for op in ops]
    counts = Counter(keys)
    return [replace(op, count=counts[key]) for key, op in dict(zip(keys, ops, strict=True)).items()]


def _is_2d_convolution(op: TracedOp) -> bool:
    return op.name == "convolution" and len(op.inputs[1].shape) == 4


def _prefers_channels_last(convolutions: Sequence[TracedOp]) -> bool:
    gain = 0.0
    for op in convolutions:
        made, summed, *window = op.inputs[1].shape
        if op.attributes["groups"] > 1 and summed > 1:
            factor = _GROUPED
        elif max(made, summed) <= _SMALL_CHANNELS:
            factor = _SMALL
        else:
            factor = _NARROWING if made * 2 <= summed and window[0] > 1 else _OTHER
        gain += (1 - factor) * op.outputs[0].elements * summed * math.prod(window)
    return gain > 0


class _GraphBuilder:
    def __init__(self, channels_last: bool) -> None:
        self.nodes: dict[Phase, list[Node]] = {}
        self._channels_last = channels_last
        self._latest: dict[int, Buffer] = {}
        self._specs: dict[Buffer, TensorSpec] = {}
        self._made: set[Buffer] = set()
        self._turned: set[Buffer] = set()
        self._library_ops: dict[Node, TracedOp] = {}
        self._phase: Phase = "forward"

    def add(self, call: EagerCall) -> None:
        op, self._phase = call.op, call.op.phase
        reads = [self._read(*pair) for pair in zip(op.inputs, call.reads, strict=True)]
        if op.name in ("copy", "fill", "zero"):
            reads = reads[1:]
        outputs = list(self._results(op, reads))
        for stored, buffer in zip(call.writes, outputs, strict=True):
            before = self._latest.get(stored.name)
            if before and buffer.bytes < stored.bytes:
                buffer = self._updated(before, buffer)
            self._latest[stored.name] = buffer

    def outputs(self, results: Collection[int]) -> list[Buffer]:
        """Results keep the layout that they have in eager mode."""
        found = [self._latest[name] for name in results if self._latest.get(name) in self._made]
        return [self._turn(it) if it in self._turned and self._is_image(it) else it for it in found]

    def _is_image(self, buffer: Buffer) -> bool:
        spec = self._specs[buffer]
        return len(spec.shape) == 4 and spec.layout == DENSE and 1 < spec.shape[1] < math.prod(spec.shape[1:])

    def _read(self, spec: TensorSpec, stored: Stored) -> tuple[Buffer, float]:
        if stored.name not in self._latest:
            self._latest[stored.name] = self._buffer(spec, stored.bytes)
        buffer = self._latest[stored.name]
        return buffer, min(spec.bytes / (buffer.bytes or 1), 1)

    def _buffer(self, spec: TensorSpec, size: int) -> Buffer:
        buffer = Buffer(spec.elements * size // (spec.bytes or 1), size)
        self._specs[buffer] = spec
        return buffer

    def _emit(
        self,
        name: str,
        role: Role,
        reads: Sequence[tuple[Buffer, float]],
        results: Sequence[TensorSpec],
        instructions: float = 0,
        cols: int = 0,
    ) -> Node:
        outputs = [self._buffer(spec, spec.bytes) for spec in results]
        node = Node(name=name, role=role, reads=list(reads), outputs=outputs, cols=cols)
        node.instructions, node.fp64 = instructions, results[0].dtype == "float64"
        self._made.update(outputs)
        if any(buffer in self._turned for buffer, _ in reads):
            self._turned.update(outputs)
        self.nodes.setdefault(self._phase, []).append(node)
        return node

    def _turn(self, buffer: Buffer) -> Buffer:
        return self._emit("turn", Role.MAP, [(buffer, 1)], [self._specs[buffer]]).outputs[0]

    def _updated(self, whole: Buffer, part: Buffer) -> Buffer:
        node = self._emit("update", Role.UPDATE, [(part, 1)], [self._specs[part]])
        node.outputs = [self._buffer(self._specs[whole], whole.bytes)]
        node.overwrites, node.written_share, node.effect = whole, part.bytes / whole.bytes, True
        self._made.update(node.outputs)
        return node.outputs[0]

    def _results(self, op: TracedOp, reads: list[tuple[Buffer, float]]) -> Iterator[Buffer]:
        kernel = kernels_of(op, tf32=False)[0]
        moved, first = kernel.operation, (op.inputs or op.outputs)[0]
        instructions = moved.instructions if isinstance(moved, Stream) else 0
        if op.name == "convolution":
            yield self._convolution(op, reads)
        elif kernel.kind in _NORMS and not op.name.endswith(("backward", "backward_data")):
            yield from self._norm(op, reads, kernel.kind, moved.cols if isinstance(moved, Rowwise) else 0)
        elif (
            kernel.kind in _MAPS and isinstance(moved, Stream) and moved.written_bytes >= op.outputs[0].bytes
        ):
            if reads and (unread := sum(it.bytes for it in op.inputs) - moved.read_bytes) > 0:
                # A gather reads only some rows of its table.
                reads[0] = reads[0][0], reads[0][1] * max(1 - unread / first.bytes, 0)
            # Each result is a node, so that one which nothing reads is dropped.
            for spec in op.outputs:
                yield from self._emit(op.name, Role.MAP, reads, [spec], instructions).outputs
        elif kernel.kind == "reduction":
            given = op.attributes.get("dim", [])
            dims = [dim % (len(first.shape) or 1) for dim in (given if isinstance(given, list) else [given])]
            cols = row_length(first.shape, dims or range(len(first.shape)))
            yield from self._emit(op.name, Role.REDUCE, reads, op.outputs, instructions, cols).outputs
        elif kernel.kind == "pool" and not op.name.endswith("backward"):
            # Its operand is stored first, as windows overlap. The indices of a maximum are seldom read.
            image = self._emit(op.name, Role.KERNEL, reads, op.outputs[:1])
            self._library_ops[image] = replace(op, outputs=op.outputs[:1])
            yield from image.outputs * len(op.outputs)
        else:
            yield from self._library(op, reads)

    def _library(self, op: TracedOp, reads: Sequence[tuple[Buffer, float]]) -> list[Buffer]:
        node = self._emit(op.name, Role.KERNEL, reads, op.outputs)
        self._library_ops[node] = op
        return node.outputs

    def _convolution(self, op: TracedOp, reads: list[tuple[Buffer, float]]) -> Buffer:
        """The bias is left to whatever follows."""
        operands, specs = reads[:2], op.inputs[:2]
        turns = self._channels_last and _is_2d_convolution(op)
        if turns:
            operands = [
                (self._turn(it), share) if it not in self._turned and self._is_image(it) else (it, share)
                for it, share in operands
            ]
            specs = tuple(TensorSpec(it.dtype, it.shape, CHANNELS_LAST, it.bytes) for it in specs)
        (result,) = self._library(replace(op, inputs=specs), operands)
        if turns:
            self._turned.add(result)
        if len(reads) > 2:
            (result,) = self._emit("add", Role.MAP, [(result, 1), reads[2]], op.outputs).outputs
        return result

    def _norm(
        self, op: TracedOp, reads: list[tuple[Buffer, float]], kind: str, cols: int
    ) -> Iterator[Buffer]:
        """Statistics are reduced, and then each element is scaled by them."""
        first, instructions = op.inputs[0], _NORM_INSTRUCTIONS * op.inputs[0].elements
        if kind == "group_norm":
            cols = first.elements // op.outputs[1].elements
        count = first.elements // cols if cols else first.shape[op.attributes.get("dim", 1)]
        count = first.elements // count if kind == "softmax_columns" else count
        sums = TensorSpec("fp32", (count,), DENSE, 4 * count)
        statistics = [self._buffer(sums, sums.bytes)]
        if kind != "batch_norm" or op.attributes.get("training"):
            statistics = self._emit(op.name, Role.REDUCE, reads[:1], [sums], instructions, cols).outputs
        yield from self._emit(
            op.name, Role.MAP, [*reads, (statistics[0], 1)], op.outputs[:1], instructions
        ).outputs
        yield from statistics * (len(op.outputs) - 1)

    def op_of(self, kernel: FusedKernel, phase: Phase) -> TracedOp:
        if kernel.root in self._library_ops:
            return self._library_ops[kernel.root]
        names = list(dict.fromkeys(node.name for node in reversed(kernel.nodes)))
        read = sorted(kernel.reads.items(), key=lambda it: -it[0].bytes * it[1])
        return TracedOp(
            name=FUSED,
            phase=phase,
            inputs=tuple(self._part(*pair) for pair in read),
            outputs=tuple(self._part(it, kernel.root.written_share) for it in kernel.outputs),
            attributes={
                "ops": names,
                "elements": round(kernel.elements * kernel.root.written_share),
                "instructions": round(kernel.instructions),
                "fp64_instructions": round(kernel.fp64_instructions),
                "reductions": kernel.reductions,
                "cols": kernel.cols,
            },
            count=1,
        )

    def _part(self, buffer: Buffer, share: float) -> TensorSpec:
        spec = self._specs[buffer]
        return TensorSpec(spec.dtype, spec.shape, spec.layout, round(buffer.bytes * share))
