"""What a rule is given: one op with its operands' tensors, and the ways to add its node to the graph."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from gpucast_data.mlir import Op
from gpucast_models.ops.classes import pooling_visits
from gpucast_models.ops.graph import INLINE, Buffer, Graph, Node, Role, row_length
from gpucast_models.ops.operations import Matmul, Product, Stream, sort_passes, sort_steps
from gpucast_models.workloads.mlir.tracing.arithmetic import Cost, takes_exponential, uncosted
from gpucast_models.workloads.mlir.tracing.result_shapes import result_shape
from gpucast_models.workloads.mlir.tracing.tracer import RULES, Tracer
from gpucast_models.workloads.mlir.tracing.values import Tensor, is_square, leaves, new_tensor

Tensors = Sequence[Tensor]
_Rule = Callable[["OpSite"], Tensors]


def rule(*names: str) -> Callable[[_Rule], _Rule]:
    """A decorator for the rule of these ops. It returns the tensors of an op's results."""

    def register(function: _Rule) -> _Rule:
        RULES.register(*names)(lambda tracer, op, args: function(OpSite(tracer, op, args)))
        return function

    return register


class OpSite:
    """A method that adds a node returns its results. ``args`` and ``results`` default to the op's own."""

    def __init__(self, tracer: Tracer, op: Op, args: Tensors) -> None:
        self.tracer, self.op, self.args, self.attributes = tracer, op, args, op.attributes
        self.name = op.name
        """What its node is called. A call adds the name of its target."""

    @cached_property
    def results(self) -> list[Tensor]:
        return self.results_for(self.args)

    def results_for(self, args: Tensors) -> list[Tensor]:
        """New tensors, with the sizes that follow from these operands."""
        op = self.op
        return [new_tensor(value.type, result_shape(op, at, args)) for at, value in enumerate(op.results)]

    def product_dtype(self, *, tf32: bool = False) -> str:
        return self.tracer.product_dtype(self.args[0].type, self.args[1].type, tf32=tf32)

    def emit(
        self, role: Role, args: Tensors | None = None, results: Tensors | None = None, **fields: Any
    ) -> Tensors:
        """Add a node with these ``fields``. With ``picks``, it reads only the elements that it returns."""
        tracer, op, picks = self.tracer, self.op, fields.pop("picks", False)
        args, results = self.args if args is None else args, self.results if results is None else results
        reads = [(arg.buffer, arg.share) for arg in leaves(args)]
        outputs = [result.buffer for result in leaves(results)]
        if picks:
            source = reads[0][0]
            reads[0] = source, min(1, outputs[0].elements / (source.elements or 1))
        if op.regions and role is not Role.REPEAT:
            listed = dict(reads)
            reads += [(own.buffer, own.share) for own in tracer.captured(op) if own.buffer not in listed]
        sources, computes = [buffer for buffer, _ in reads], bool(fields.get("instructions"))
        if role in INLINE and results and not picks:
            _note_origin(op, role, sources, results[0], computes)
        if role in INLINE and sources and not fields.get("effect") and _is_folded(sources, outputs):
            for buffer in outputs:
                buffer.constant = True
                buffer.bytes *= any(source.bytes for source in sources)
            return results
        fields.setdefault("label", results[0].label if results else "")
        node = Node(name=self.name, role=role, reads=reads, outputs=outputs, line=op.line, **fields)
        node.fp64 = computes and any("f64" in arg.type.element for arg in args)
        if role in INLINE or role is Role.REDUCE:
            node.exponential = role is Role.MAP and takes_exponential(op)
            tracer.unknown.update(uncosted(op))
        # A loop whose body stays in its own memrefs, and the test of a loop, give no outputs.
        node.pinned = bool(node.pinned or node.effect or not outputs)
        tracer.pinned += node.pinned
        tracer.nodes.append(node)
        return results

    def by_bytes(self) -> Tensors:
        """An op with no rule costs reading its operands and writing its results."""
        self.tracer.unknown.add(self.name)
        inputs = [*self.args, *(self.tracer.captured(self.op) if self.op.regions else ())]
        operation = Stream(read_bytes=total_bytes(inputs), written_bytes=total_bytes(self.results))
        pinned = self.attributes.get("has_side_effect", not self.op.name.endswith("custom_call"))
        return self.emit(Role.KERNEL, operation=operation, guessed=True, pinned=pinned)

    def repeat(self, body: Graph, trips: int, args: Tensors = (), results: Tensors = ()) -> Tensors:
        """A node that runs ``body``, ``trips`` times."""
        self.emit(Role.REPEAT, args, results, body=body, trips=trips, pinned=body.pinned)
        node = self.tracer.nodes[-1]
        node.reads += [(buffer, 1) for buffer in body.captured if not buffer.constant]
        node.flops, node.matmul_flops = trips * body.flops, trips * body.matmul_flops
        return results

    def elementwise(self, cost: Cost) -> Tensors:
        return self.emit(Role.MAP, **cost.times(self.results[0].elements))

    def product(self, operation: Product, args: Tensors | None = None, **fields: Any) -> Tensors:
        left, right = (args or self.args)[:2]
        if isinstance(operation, Matmul):
            operation = _without_copies(operation, left.buffer.repeats, right.buffer.repeats)
        # A complex product is four real ones.
        is_complex = left.type.element.startswith("complex")
        real = replace(operation, batch=4 * operation.batch) if is_complex else operation
        fields |= {"label": f"{left.label} by {right.label}", "operation": real}
        return self.emit(Role.KERNEL, args, flops=real.flops, matmul_flops=operation.flops, **fields)

    def reduction(self, reduced: Collection[int], cost: Cost) -> Tensors:
        source = self.args[0]
        work = cost.times(max(source.elements - self.results[0].elements, 0))
        return self.emit(Role.REDUCE, cols=row_length(source.shape, reduced), label=source.label, **work)

    def pooling(self, window: int, cost: Cost) -> Tensors:
        windows = self.results[0].elements
        work = cost.times(windows * (window - 1))
        return self.emit(Role.REDUCE, window_loads=pooling_visits(windows, window), **work)

    def sort(self, length: int, results: Tensors | None = None) -> Tensors:
        """Or a selection or a Fourier transform, along rows of this length."""
        elements, results = max(arg.elements for arg in self.args), results or self.results
        operation = sort_passes(elements, length, total_bytes(self.args), total_bytes(results))
        return self.emit(
            Role.KERNEL, results=results, operation=operation, flops=sort_steps(elements, length)
        )

    def update(self, target: int, written: int, flops: int = 0) -> Tensors:
        """An op that changes ``written`` elements of its operand ``target``."""
        others = list(self.args)
        destination = others.pop(target)
        return self.emit(
            Role.UPDATE,
            others,
            self.results or [destination.like()],
            overwrites=destination.buffer,
            written_share=written / (destination.elements or 1),
            effect=not self.op.results,
            flops=flops,
        )


def total_bytes(tensors: Tensors) -> int:
    return sum(tensor.bytes for tensor in tensors)


def _without_copies(product: Matmul, left: int, right: int) -> Matmul:
    """torch-mlir copies a linear layer's weights for each of a batch. Compilers make one product of it."""
    if right > 1 and product.batch % right == 0:
        return replace(product, batch=product.batch // right, m=product.m * right)
    if left > 1 and product.batch % left == 0:
        return replace(product, batch=product.batch // left, n=product.n * left)
    return product


def _is_folded(sources: Sequence[Buffer], outputs: Sequence[Buffer]) -> bool:
    """A compiler works out a function of constants once, unless that makes them larger."""
    if not all(buffer.constant for buffer in sources):
        return False
    stored = [buffer.elements for buffer in sources if buffer.bytes]
    return bool(outputs) and outputs[0].elements <= max(stored or [buffer.elements for buffer in sources])


def _note_origin(op: Op, role: Role, sources: Sequence[Buffer], result: Tensor, computes: bool) -> None:
    """Record whether the result of an elementwise op or a change of layout is a mask, or a broadcast."""
    buffer = result.buffer
    buffer.positional = all(own.positional or not own.bytes for own in sources)
    is_mask = buffer.positional and computes and is_square(result)
    buffer.causal = is_mask or any(own.causal for own in sources)
    if role is Role.LAYOUT and sources and "pad" not in op.name and sources[0].elements:
        buffer.repeats = sources[0].repeats * max(buffer.elements // sources[0].elements, 1)
    elif len(sources) == 1 and sources[0].elements == buffer.elements:
        buffer.repeats = sources[0].repeats
