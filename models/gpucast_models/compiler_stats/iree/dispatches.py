"""Open up a graph's calls and loops, and group its ops into the kernels that IREE would make of them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gpucast_data.mlir import Block, Op, Program, Value, limits
from gpucast_data.mlir.program import CALLS
from gpucast_data.schema.errors import InputError
from gpucast_models.compiler_stats.iree.steps import TensorStep, step_of

_CONTROL = ("scf.for", "scf.forall", "scf.while", "scf.if", "affine.for", "stablehlo.while", "stablehlo.case")
_BRANCHES = ("stablehlo.if", "tosa.cond_if", "tosa.while_loop", "sdy.manual_computation")
_ENDS = ("return", "yield", "condition", "in_parallel")
_MOST_OPS = 100_000
ROOTS = ("reduce", "dot", "conv", "pool")
_LOOPS = ("map", "transpose", "gather")
_VIEWS = ("constant", "iota", "broadcast", "reshape", "slice")
"""These cost no kernel: each user does them for itself."""
_MOST_REPEATS = 2_000_000


@dataclass(eq=False, slots=True)
class StepNode:
    step: TensorStep
    inputs: list["StepNode"]
    users: list["StepNode"] = field(default_factory=list)
    escapes: bool = False
    """It is returned, or crosses into or out of a loop, so it must reach memory."""


def flatten(program: Program, entry: Op) -> list[StepNode]:
    """The nodes that the results depend on, each after its inputs."""
    walk = _Walk(program)
    for block in entry.regions[0]:
        walk.enter(block, {}, 0)
    live = []
    for node in reversed(walk.nodes):
        if node.escapes or node.users:
            live.append(node)
            for source in node.inputs:
                source.users.append(node)
    return live[::-1]


def _folded(node: StepNode) -> StepNode:
    """What the compiler simplifies before it generates code."""
    step = node.step
    if step.kind in ("broadcast", "reshape") and node.inputs and node.inputs[0].step.kind == "constant":
        return StepNode(
            step._replace(kind="constant", cuts=(), exact_inverse=node.inputs[0].step.exact_inverse), []
        )
    if step.work == ("divide",) and node.inputs and node.inputs[-1].step.exact_inverse:
        node.step = step._replace(work=("simple",))
    return node


class _Walk:
    def __init__(self, program: Program) -> None:
        self.nodes: list[StepNode] = []
        self._functions = program.functions
        self._ops_left = _MOST_OPS

    def enter(self, block: Block, known: dict[Value, StepNode], depth: int) -> None:
        """A block whose arguments come from memory, and whose results go there."""
        self._escape(self._block(block, known, depth))

    def _block(self, block: Block, known: dict[Value, StepNode], depth: int) -> list[StepNode]:
        self._ops_left -= len(block.ops)
        if self._ops_left < 0 or depth > limits.MAX_NESTING:
            raise InputError(
                "text",
                f"What is compiled is predicted for up to {_MOST_OPS:,} ops, counting each call, and "
                f"{limits.MAX_NESTING} levels of calls and loops. Split the program.",
                "too_large",
            )
        for op in block.ops:
            if op.name.endswith(_ENDS):
                return list(self._operands(op, known))
            self._op(op, known, depth)
        return []

    def _op(self, op: Op, known: dict[Value, StepNode], depth: int) -> None:
        callee = op.attributes.get("callee") or op.attributes.get("decomposition", "")
        if op.name in CALLS and callee in self._functions:
            body = self._functions[callee].body
            given = dict(zip(body.arguments, self._operands(op, known), strict=False))
            known.update(zip(op.results, self._block(body, given, depth + 1), strict=False))
        elif op.name in _CONTROL or op.name in _BRANCHES:
            self._escape(list(self._operands(op, known)))
            for region in op.regions:
                for block in region:
                    self.enter(block, known, depth + 1)
        elif any(value.type.kind == "memref" for value in op.operands):
            raise InputError(
                "text", "IREE compiles graphs of tensors, and this program works on memrefs.", "unsupported"
            )
        elif op.results and op.results[0].type.kind == "tensor":
            self.nodes.append(node := _folded(StepNode(step_of(op), list(self._operands(op, known)))))
            known.update(dict.fromkeys(op.results, node))
        else:
            self._escape(list(self._operands(op, known)))

    def _operands(self, op: Op, known: dict[Value, StepNode]) -> Iterator[StepNode]:
        for value in op.operands:
            if value not in known:
                known[value] = StepNode(
                    TensorStep.of("input" if value.type.kind == "tensor" else "constant", value.type), []
                )
            yield known[value]

    @staticmethod
    def _escape(nodes: Sequence[StepNode]) -> None:
        for node in nodes:
            node.escapes = True


@dataclass(eq=False, slots=True)
class Dispatch:
    """One kernel: a reduction of some kind with the work before and after it, or one elementwise loop."""

    last: TensorStep
    root: StepNode | None = None
    before: list[StepNode] = field(default_factory=list)
    after: list[StepNode] = field(default_factory=list)
    is_copy: bool = False


def dispatches(nodes: list[StepNode]) -> list[Dispatch]:
    """Going backwards, a node joins its users if they all run in one loop, and else starts a kernel."""
    made: list[Dispatch] = []
    room = _MOST_REPEATS
    # For each node, the loops that read it: a kernel's list of nodes before its root, or after it.
    places: dict[StepNode, set[tuple[Dispatch, bool]]] = {}
    for node in reversed(nodes):
        step, readers = node.step, {place for user in node.users for place in places[user]}
        only = next(iter(readers)) if len(readers) == 1 else None
        if step.kind in _VIEWS and (not node.escapes or step.kind in ("reshape", "constant", "slice")):
            if node.escapes and node.inputs:
                node.inputs[0].escapes = True
            joined = readers
        elif step.kind in _LOOPS and readers and (_is_widening(node) or (only and _joins(node, *only))):
            joined = readers
        elif step.kind in ROOTS:
            fused = only and not node.escapes and _takes_root(step, only[0])
            dispatch = only[0] if only and fused else Dispatch(step)
            dispatch.root = node
            made += ([] if fused else [dispatch]) + _preparations(node)
            places[node] = {(dispatch, True)}
            continue
        elif step.kind in ("pad", "concat", "update"):
            copies = _copies(node)
            made += copies
            places[node] = {(Dispatch(step, is_copy=True), False)}
            continue
        else:
            made.append(Dispatch(step))
            joined = {(made[-1], False)}
        places[node] = joined
        if (room := room - len(joined) * (1 + len(node.inputs))) < 0:
            raise InputError(
                "text", "The program's kernels repeat too many ops to describe. Split it.", "too_large"
            )
        for dispatch, is_before in joined:
            (dispatch.before if is_before else dispatch.after).append(node)
    return made[::-1]


def _is_widening(node: StepNode) -> bool:
    """A conversion to more bits, which is repeated in each user rather than stored."""
    step = node.step
    return step.work == ("convert",) and step.bits > node.inputs[0].step.bits and not node.escapes


def _joins(node: StepNode, dispatch: Dispatch, is_before: bool) -> bool:
    if dispatch.is_copy or dispatch.last.kind == "unknown":
        return False
    if node.step.work == ("convert",) and len(set(node.users)) > 1:
        return False
    if not is_before:
        return not node.escapes or node.step.elements == dispatch.last.elements
    if node.escapes or dispatch.root is None:
        return False
    if dispatch.root.step.kind == "reduce":
        return not is_inner_product(dispatch.root) or node is dispatch.root.inputs[0]
    if dispatch.root.step.kind != "dot":
        return False
    if node.step.kind == "transpose":
        return len(node.step.shape) <= 3 and node.step.crossed > 0 and dispatch.root in node.users
    return _dequantizes(node)


def is_inner_product(root: StepNode) -> bool:
    """A sum of products, which IREE takes for a matrix product."""
    product = root.inputs[0]
    is_sum = root.step.kind == "reduce" and root.step.work == ("simple",)
    is_product = product.step.name in ("multiply", "mul") and len(set(product.inputs)) == 2
    return is_sum and is_product and all(source.step.kind != "constant" for source in product.inputs)


def _dequantizes(node: StepNode) -> bool:
    return any(_is_widening(source) and source.inputs[0].step.bits <= 8 for source in node.inputs)


def _takes_root(root: TensorStep, dispatch: Dispatch) -> bool:
    if dispatch.root or dispatch.is_copy or dispatch.last.kind == "unknown":
        return False
    if root.kind == "reduce":
        whole = root.elements * root.sizes["k"]
        return dispatch.last.elements == whole or dispatch.last.elements == root.elements > 1
    return dispatch.last.elements == root.elements


def _preparations(node: StepNode) -> list[Dispatch]:
    """The kernels that IREE adds in front of a product or a convolution, last first."""
    step, sizes = node.step, node.step.sizes
    added = []
    is_flipped = sizes.get("named") and sizes["right_flipped"] and sizes["n"] > 1
    if is_flipped and (sizes["loops"] > 1 or sizes["m"] == sizes["batch"] == 1):
        added.append(_turned(node.inputs[1], sizes["k"], sizes["n"]))
    if sizes.get("padded"):
        source = node.inputs[0].step
        inner = math.prod(source.shape[-2:])
        if sizes["channels_first"] and step.kind == "conv":
            added.append(_turned(node.inputs[0], sizes["channels"], inner))
        else:
            added.append(Dispatch(source._replace(kind="pad", cuts=(inner,)), is_copy=True))
    return added


def _turned(source: StepNode, crossed: int, inner: int) -> Dispatch:
    step = source.step._replace(kind="transpose", work=(), crossed=crossed, cuts=(inner, inner * crossed))
    return Dispatch(step, after=[StepNode(step, [source])])


def _copies(node: StepNode) -> list[Dispatch]:
    """One for each part, unless the part is one run of memory, which needs no kernel."""
    step = node.step
    if all(cut >= step.elements for cut in step.cuts):
        return []
    parts = node.inputs if step.kind == "concat" else node.inputs[:1]
    return [Dispatch(part.step._replace(kind=step.kind, cuts=step.cuts), is_copy=True) for part in parts]
