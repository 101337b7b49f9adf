"""Fuse a graph's nodes into kernels, as XLA, IREE and Inductor do.

Nodes are visited from the last to the first. Each joins the kernel that reads its result, and one that is
cheap to repeat joins every such kernel. Products then take in their epilogues and their weights' unpacking.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpucast_models.ops.graph import INLINE, UNFUSED, Buffer, Graph, Node, Role
from gpucast_models.ops.operations import (
    Convolution,
    Matmul,
    Operation,
    Product,
    Rowwise,
    Stream,
    WrittenKernel,
)

_MOST_REPEATED_OPS = 16
# A longer row does not stay on the chip between its reduction and its use.
_LONGEST_FUSED_ROW = 2**16
_SMALL_BIAS_BYTES = 2**16
# In instructions for each element.
_MOST_CONVOLUTION_EPILOGUE = 4
# Scales and zero points add at most a quarter to a quantised weight's byte.
_MOST_BYTES_PER_WEIGHT = 1.25


@dataclass(eq=False, slots=True)
class FusedKernel:
    """Nodes that run as one kernel, at the place of ``root`` in the program."""

    root: Node
    position: int
    elements: int
    """How many elements it loops over."""
    outputs: list[Buffer] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    reads: dict[Buffer, float] = field(default_factory=dict)
    instructions: float = 0
    fp64_instructions: float = 0
    reductions: int = 0
    cols: int = 0
    copies: bool = False
    """Its root cannot work in place, so what it overwrites is copied first."""

    @property
    def read_bytes(self) -> float:
        copied = self.root.overwrites.bytes if self.copies and self.root.overwrites else 0
        return copied + sum(buffer.bytes * share for buffer, share in self.reads.items())

    @property
    def written_bytes(self) -> float:
        share = 1 if self.copies else self.root.written_share
        return share * sum(buffer.bytes for buffer in self.outputs)

    @property
    def is_softmax(self) -> bool:
        whole = (node for node in self.nodes if node.outputs[0].elements == self.elements)
        return self.cols > 1 and any(node.exponential for node in whole)

    def accepts(self, node: Node) -> bool:
        if self.root.role in UNFUSED:
            takes_strides = isinstance(self.root.operation, Product)
            return node.role is Role.LAYOUT and takes_strides
        if node.role is not Role.REDUCE:
            return node.role in INLINE
        if not self.reductions and self.elements == node.outputs[0].elements:
            return True
        whole_rows = 0 < node.cols <= _LONGEST_FUSED_ROW and (not self.reductions or self.cols == node.cols)
        return whole_rows and self.elements == _elements(node)

    def add(self, node: Node, stored: bool) -> None:
        wanted = max([self.reads.pop(buffer, 0) for buffer in node.outputs], default=0)
        if stored:
            self.outputs += node.outputs
            wanted = 1
        if node.role is Role.REDUCE:
            self.reductions += 1
            self.elements, self.cols = _elements(node), node.cols
        self.nodes.append(node)
        self.instructions += wanted * node.instructions
        self.fp64_instructions += wanted * node.instructions * node.fp64
        for buffer, share in node.reads:
            self.reads[buffer] = min(1, self.reads.get(buffer, 0) + wanted * share)


def fuse(graph: Graph, *, into_products: bool = True) -> list[FusedKernel]:
    """The kernels, in the order that they run. Inductor fuses nothing into a library's products."""
    cheap = _cheap_to_repeat(graph)
    readers: dict[Buffer, dict[FusedKernel, None]] = {}
    kept = set(graph.outputs)
    writable = {*graph.donated, *(buffer for node in graph.nodes for buffer in node.outputs)}
    kernels = []
    for position in reversed(range(len(graph.nodes))):
        node = graph.nodes[position]
        homes = list({kernel: None for buffer in node.outputs for kernel in readers.get(buffer, ())})
        stored = node.effect or not kept.isdisjoint(node.outputs)
        if not homes and not stored and node.role not in UNFUSED:
            continue
        shared = len(homes) > 1 and node not in cheap
        if stored or shared or not homes or not all(kernel.accepts(node) for kernel in homes):
            stored = True
            first = min(homes, key=lambda kernel: kernel.position, default=None)
            if first is None or not _takes_as_output(first, node):
                first = FusedKernel(node, position, _elements(node))
                kernels.append(first)
            homes = [first]
        if target := node.overwrites:
            free = target in writable and target not in kept and target not in readers
            homes[0].copies = not (free or node.effect or not target.bytes)
            kept.add(target)
        for kernel in homes:
            kernel.add(node, stored)
            for buffer, _ in node.reads:
                readers.setdefault(buffer, {})[kernel] = None
    if not into_products:
        return kernels[::-1]
    return _with_unpacking(graph, _with_epilogues(kernels[::-1], readers, kept))


def _elements(node: Node) -> int:
    if node.role is Role.REDUCE:
        return max((buffer.elements for buffer, _ in node.reads), default=0)
    return node.outputs[0].elements if node.outputs else 0


def _takes_as_output(kernel: FusedKernel, node: Node) -> bool:
    """Whether a kernel over the same elements can store this node's result on its way."""
    if kernel.root.role not in (*INLINE, Role.REDUCE) or node.effect:
        return False
    return kernel.accepts(node) and (node.role is Role.REDUCE or kernel.elements == _elements(node))


def _cheap_to_repeat(graph: Graph) -> set[Node]:
    """The nodes whose result takes fewer bytes to work out again than to read."""
    cheap = set()
    sources: dict[Buffer, tuple[float, int]] = {}
    for node in graph.nodes:
        if node.role in INLINE and len(node.outputs) == 1:
            read, ops = 0.0, 1
            for buffer, share in node.reads:
                own_bytes, own_ops = sources.get(buffer) or (buffer.bytes, 0)
                read, ops = read + own_bytes * share, ops + own_ops
            if ops <= _MOST_REPEATED_OPS and (node.role is Role.LAYOUT or read < node.outputs[0].bytes):
                cheap.add(node)
                sources[node.outputs[0]] = read, ops
    return cheap


def _with_epilogues(
    kernels: list[FusedKernel], readers: dict[Buffer, dict[FusedKernel, None]], kept: set[Buffer]
) -> list[FusedKernel]:
    """A bias and an activation go into the product or convolution before them."""
    merged = set()
    for product in kernels:
        if not isinstance(product.root.operation, Matmul | Convolution) or len(product.outputs) != 1:
            continue
        (result,) = product.outputs
        if result in kept or len(readers.get(result, ())) != 1:
            continue
        (after,) = readers[result]
        if _is_epilogue(after, result) and _library_takes(product.root.operation, after):
            del after.reads[result]
            after.reads |= product.reads
            after.nodes += product.nodes
            after.root = product.root
            merged.add(product)
    return [kernel for kernel in kernels if kernel not in merged]


def _library_takes(product: Matmul | Convolution, after: FusedKernel) -> bool:
    """cuDNN adds a bias and a ReLU or the like, and only to a forward convolution."""
    if isinstance(product, Matmul):
        return True
    return not product.transposed and after.instructions <= _MOST_CONVOLUTION_EPILOGUE * after.elements


def _is_epilogue(kernel: FusedKernel, result: Buffer) -> bool:
    if kernel.root.role is not Role.MAP or kernel.reductions or kernel.elements != result.elements:
        return False
    moves_it = any(
        node.role is Role.LAYOUT and buffer.elements == result.elements and buffer.bytes
        for node in kernel.nodes
        for buffer, _ in node.reads
    )
    others = kernel.read_bytes - result.bytes
    small = others <= max(result.bytes / 8, _SMALL_BIAS_BYTES) and kernel.written_bytes <= result.bytes
    return small and not moves_it


def _with_unpacking(graph: Graph, kernels: list[FusedKernel]) -> list[FusedKernel]:
    """Weights stored in 8 bits or fewer are unpacked inside the product that reads them."""
    readers: dict[Buffer, list[FusedKernel]] = defaultdict(list)
    for kernel in kernels:
        for buffer in kernel.reads:
            readers[buffer].append(kernel)
    kept, merged = set(graph.outputs), set()
    for kernel in kernels:
        if not _unpacks(kernel) or (weights := kernel.outputs[0]) in kept or len(readers[weights]) != 1:
            continue
        (product,) = readers[weights]
        op = product.root.operation
        if not isinstance(op, Matmul) or op.dtype not in ("bf16", "fp16"):
            continue
        if weights.elements != op.batch * op.k * op.n:
            op = replace(op, m=op.n, n=op.m)
        if weights.elements == op.batch * op.k * op.n:
            dtype = "int4" if kernel.read_bytes < weights.elements else "int8_wo"
            del product.reads[weights]
            product.reads |= kernel.reads
            product.nodes += kernel.nodes
            product.root = replace(product.root, operation=replace(op, dtype=dtype))
            merged.add(kernel)
    return [kernel for kernel in kernels if kernel not in merged]


def _unpacks(kernel: FusedKernel) -> bool:
    """Whether the kernel only converts and scales packed elements."""
    if kernel.root.role not in INLINE or kernel.reductions or len(kernel.outputs) != 1:
        return False
    elements = kernel.outputs[0].elements
    packed = any(
        0 < buffer.bytes <= buffer.elements and round(share * buffer.elements) == elements
        for buffer, share in kernel.reads.items()
    )
    return packed and kernel.read_bytes <= _MOST_BYTES_PER_WEIGHT * elements


@dataclass(frozen=True, kw_only=True, slots=True)
class GraphLaunch:
    """One kernel of a fused graph. Equal ones, such as those of each layer, are counted together."""

    name: str
    label: str
    fused: tuple[str, ...]
    operation: Operation
    flops: int
    bytes: float
    """The least that it reads and writes."""
    fusion: bool = True
    """Whether fusion made it, as opposed to a library's kernel or one that the program spells out."""
    guessed: bool = False
    elements: int = 0
    """How many a kernel that fusion made loops over. The next two are also a FusedKernel's."""
    reductions: int = 0
    cols: int = 0
    window_loads: int = 0
    line: int = field(default=0, compare=False)


_NOTHING = GraphLaunch(
    name="no work", label="", fused=(), operation=Stream(read_bytes=0, written_bytes=0), flops=0, bytes=0
)
"""Even a program that does nothing takes one launch."""


def launches_of(
    kernels: Mapping[Graph, Sequence[FusedKernel]], runs: Mapping[Graph, int]
) -> Counter[GraphLaunch]:
    launches: Counter[GraphLaunch] = Counter()
    for graph, groups in kernels.items():
        counted: set[object] = set()
        for kernel in groups if runs[graph] else ():
            if not kernel.root.body:
                launches[_launch(kernel, counted)] += runs[graph]
    return launches or Counter([_NOTHING])


def unfused_bytes(runs: Mapping[Graph, int]) -> float:
    """What the nodes that can fuse would move, each as a kernel of its own."""
    return sum(
        times * node.moved_bytes
        for graph, times in runs.items()
        for node in graph.nodes
        if node.role not in UNFUSED
    )


def _launch(kernel: FusedKernel, counted: set[object]) -> GraphLaunch:
    root, read, written = kernel.root, kernel.read_bytes, kernel.written_bytes
    names = dict.fromkeys(name for node in reversed(kernel.nodes) for name in (node.name, *node.holds))
    reductions = (node for node in kernel.nodes if node.role is Role.REDUCE)
    lead = root if root.operation else next(reductions, root)
    operation = root.operation
    rescales = kernel.cols > 1 and any(own.elements == kernel.elements for own in root.outputs)
    if operation is None and rescales and not kernel.fp64_instructions:
        kind = "softmax" if kernel.is_softmax else "layer" if kernel.reductions > 1 else "rms"
        operation = Rowwise(
            kind=kind, rows=kernel.elements // kernel.cols, cols=kernel.cols, moved_bytes=read + written
        )
    flops = sum(node.flops for node in kernel.nodes if node not in counted)
    counted.update(kernel.nodes)
    return GraphLaunch(
        name=lead.name,
        label=lead.label,
        fused=tuple(name for name in names if name != lead.name),
        operation=operation
        or Stream(
            read_bytes=read,
            written_bytes=written,
            instructions=kernel.instructions,
            fp64_instructions=kernel.fp64_instructions,
        ),
        flops=flops,
        bytes=operation.least_bytes if isinstance(operation, WrittenKernel) else read + written,
        fusion=root.operation is None,
        guessed=root.guessed,
        elements=round(kernel.elements * root.written_share),
        reductions=kernel.reductions,
        cols=kernel.cols,
        window_loads=sum(node.window_loads for node in kernel.nodes),
        line=lead.line,
    )
