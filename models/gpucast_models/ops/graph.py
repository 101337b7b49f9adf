"""A program as buffers and the nodes that read and write them, with every size known."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from gpucast_models.ops.operations import Operation


@dataclass(eq=False, slots=True)
class Buffer:
    """A tensor's storage. A reshape shares it. One that a compiler writes into the code has 0 bytes."""

    elements: int
    bytes: int
    constant: bool = False
    repeats: int = 1
    """How many copies of a smaller tensor it holds, after a broadcast."""
    spread: tuple[int, ...] = ()
    """The shape of the image that it holds, where zeros stand between the pixels."""
    padded: "Buffer | None" = None
    """The image that it holds, where the rest is padding, which a library's convolution needs no copy for."""
    positional: bool = False
    """Whether it is computed from indices and constants alone, as a mask is."""
    causal: bool = False
    """Whether it is a square mask made from indices, or had such a mask applied."""


class Role(Enum):
    """How a node fuses."""

    MAP = auto()
    """Each element of the result comes from a few elements of the inputs."""
    LAYOUT = auto()
    """Only changes where elements are read: a transpose, slice or broadcast. Libraries take these in."""
    REDUCE = auto()
    UPDATE = auto()
    """Writes a part of ``overwrites``."""
    KERNEL = auto()
    """A launch of its own, which ``operation`` describes."""
    REPEAT = auto()
    """Runs ``body``, ``trips`` times."""


INLINE = (Role.MAP, Role.LAYOUT)
"""The roles that another kernel can compute as it reads its inputs."""
UNFUSED = (Role.KERNEL, Role.REPEAT)
"""The roles that never join another kernel."""


@dataclass(eq=False, slots=True, kw_only=True)
class Node:
    """One op of the program, before fusion."""

    name: str
    role: Role
    reads: list[tuple[Buffer, float]]
    """Each input, with the share of it that is read."""
    outputs: list[Buffer]
    label: str = ""
    """Its result's type, for people."""
    line: int = 0
    flops: int = 0
    matmul_flops: int = 0
    instructions: float = 0
    fp64: bool = False
    cols: int = 0
    """The length of a row, for a reduction over the last dimensions."""
    window_loads: int = 0
    """For pooling, the loads of all its windows."""
    written_share: float = 1
    overwrites: Buffer | None = None
    effect: bool = False
    """It changes memory in place, so it is kept though nothing reads its outputs, and they take no room."""
    pinned: bool = False
    """It may do more than give its outputs, so it is never dropped, nor merged with an equal node."""
    exponential: bool = False
    """Whether it computes an exponential, by which a softmax is recognised."""
    holds: tuple[str, ...] = ()
    """The names of the ops that it stands for, if it replaced some."""
    operation: Operation | None = None
    guessed: bool = False
    """There is no rule for it, or only a rough one."""
    body: "Graph | None" = None
    trips: int = 1

    @property
    def used(self) -> list[Buffer]:
        return [buffer for buffer, _ in self.reads] + ([self.overwrites] if self.overwrites else [])

    @property
    def moved_bytes(self) -> float:
        """What it reads and writes if it is not fused."""
        written = self.written_share * sum(buffer.bytes for buffer in self.outputs)
        return written + sum(buffer.bytes * share for buffer, share in self.reads)


def row_length(shape: Sequence[int], reduced: Collection[int]) -> int:
    """How many elements go into one result, if they lie side by side. Otherwise 0."""
    first = min(reduced, default=len(shape))
    in_a_row = all(at in reduced or shape[at] == 1 for at in range(first, len(shape)))
    return math.prod(shape[first:]) if in_a_row else 0


def needed(nodes: Sequence[Node], outputs: Sequence[Buffer]) -> list[Node]:
    """The nodes that an output or a side effect depends on."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if node.pinned or not wanted.isdisjoint(node.outputs):
            wanted.update(node.used)
            kept.append(node)
    return kept[::-1]


@dataclass(eq=False, kw_only=True)
class Graph:
    """A function or a loop's body. A node comes after those whose results it reads."""

    nodes: Sequence[Node]
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    donated: frozenset[Buffer] = frozenset()
    """The inputs that it may overwrite."""
    flops: int = field(init=False)
    matmul_flops: int = field(init=False)

    def __post_init__(self) -> None:
        self.flops = sum(node.flops for node in self.nodes)
        self.matmul_flops = sum(node.matmul_flops for node in self.nodes)

    @cached_property
    def pinned(self) -> bool:
        return any(node.pinned for node in self.nodes)

    @cached_property
    def captured(self) -> list[Buffer]:
        """Each buffer that it uses and that is neither an input nor made inside."""
        own = {*self.inputs, *(buffer for node in self.nodes for buffer in node.outputs)}
        used = [buffer for node in self.nodes for buffer in node.used]
        return [buffer for buffer in dict.fromkeys([*used, *self.outputs]) if buffer not in own]

    def runs(self) -> dict["Graph", int]:
        """How often this graph and each one inside it runs. A graph comes before those that it holds."""
        order: dict[Graph, None] = {}

        def visit(graph: Graph) -> None:
            for node in graph.nodes:
                if node.body and node.body not in order:
                    visit(node.body)
            order[graph] = None

        visit(self)
        runs = dict.fromkeys(reversed(order), 0) | {self: 1}
        for graph in runs:
            for node in graph.nodes:
                if node.body:
                    runs[node.body] += runs[graph] * node.trips
        return runs
