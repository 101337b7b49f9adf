"""What one launch of a graph does, in no framework's terms. ``lowering.lower`` turns it into kernel calls.

A ``dtype`` is that of the operands: a name in ``DTYPES``, or ``fp64``.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from gpucast_data.gpus import Gpu
from gpucast_data.kernels.base import FLOPS_PER_FMA

# A radix sort moves the data once for each byte of its keys. A short row is sorted on the chip.
_SORT_PASSES = 4
_ROW_ON_CHIP = 2048
# The rank of each update that a factorisation makes to the rest of its matrix.
_PANEL = 64
_SKINNY = 8
LARGEST_WINDOW = 11
# Larger matrices of a batch are factorised one after another, unless the method has a batched form.
_LARGEST_BATCHED = 32


class Operation:
    """The base of them all. They are hashable, so that each distinct one is costed once."""

    __slots__ = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class Matmul(Operation):
    m: int
    n: int
    k: int
    batch: int = 1
    dtype: str
    tile: tuple[int, int] | None = None

    @property
    def flops(self) -> int:
        return FLOPS_PER_FMA * self.batch * self.m * self.n * self.k

    @property
    def is_streamed(self) -> bool:
        """Whether libraries loop over it on the CUDA cores, as a tile would be nearly all padding.

        Narrower formats were measured with few rows, so their kernel models know them.
        """
        is_skinny = self.dtype in ("fp32", "tf32") and min(self.m, self.n) <= _SKINNY and not self.tile
        return is_skinny or self.m == self.n == 1 or self.k == 1


@dataclass(frozen=True, kw_only=True, slots=True)
class Convolution(Operation):
    """In any number of dimensions. A transposed one is given as the forward one that it undoes."""

    batch: int
    in_channels: int
    out_channels: int
    output: tuple[int, ...]
    """The result's size in each spatial dimension."""
    window: tuple[int, ...]
    stride: int = 1
    dilation: int = 1
    transposed: bool = False
    channels_last: bool = True
    groups: int = 1
    dtype: str

    @property
    def flops(self) -> int:
        taps = self.in_channels // self.groups * math.prod(self.window)
        return FLOPS_PER_FMA * self.batch * self.out_channels * math.prod(self.output) * taps

    @property
    def is_filter_gradient(self) -> bool:
        """A graph spells one as a convolution whose window is a whole image."""
        return math.prod(self.window) > max(
            math.prod(self.output), LARGEST_WINDOW ** max(len(self.window), 2)
        )

    def forward(self) -> "Convolution":
        """A filter's gradient does the work of the forward pass, whose batch it sums over."""
        batch, channels = self.in_channels // self.groups, self.batch * self.groups
        turned = replace(self, batch=batch, in_channels=channels, output=self.window, window=self.output)
        return replace(turned, dilation=1, channels_last=True)


@dataclass(frozen=True, kw_only=True, slots=True)
class FusedAttention(Operation):
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_dim: int
    causal: bool = False
    backward: bool = False
    dtype: str

    @property
    def flops(self) -> int:
        """Two products forward and four backward, counted whole even under a causal mask."""
        product = FLOPS_PER_FMA * self.batch * self.heads * self.q_len * self.kv_len * self.head_dim
        return product * (4 if self.backward else 2)


@dataclass(frozen=True, kw_only=True, slots=True)
class Stream(Operation):
    """One pass through memory: elementwise work, a reduction, a copy, a gather."""

    read_bytes: float
    written_bytes: float
    instructions: float = 0
    """Over all elements, with an add as 1 and an exponential as 8."""
    fp64_instructions: float = 0
    """How many of the instructions are fp64."""

    @property
    def moved_bytes(self) -> float:
        return self.read_bytes + self.written_bytes


@dataclass(frozen=True, kw_only=True, slots=True)
class Rowwise(Operation):
    """Each row is reduced and then rescaled, in one kernel."""

    kind: str
    """softmax, layer or rms."""
    rows: int
    cols: int
    moved_bytes: float
    """Read and written."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Exchange(Operation):
    """A collective. The fields are those of the kernel ``Collective``."""

    kind: str
    bytes: int
    gpus: int


Product: TypeAlias = Matmul | Convolution | FusedAttention


class KernelStep(NamedTuple):
    """A kernel that is launched ``launches`` times, and takes as long as the slowest of ``bounds``."""

    bounds: Sequence[Operation]
    launches: int = 1
    busy: float = 1
    """The share of the SMs that have work."""


@dataclass(frozen=True, eq=False, kw_only=True)
class WrittenKernel(Operation, ABC):
    """Loops that the program spells out, where the other operations leave them to a library or compiler."""

    flops: int
    matmul_flops: int
    least_bytes: float
    """Counts each element that it reads, and each that it writes, once."""
    dtype: str

    @abstractmethod
    def steps(self, gpu: Gpu) -> list[KernelStep]:
        """How it runs on this GPU."""


def sort_steps(elements: int, length: int) -> int:
    return elements * max(length - 1, 0).bit_length()


def sort_passes(elements: int, length: int, read_bytes: float, written_bytes: float) -> Stream:
    """A sort, a selection of the largest or a Fourier transform, along rows of this length."""
    passes = 1 if length <= _ROW_ON_CHIP else _SORT_PASSES
    return Stream(
        read_bytes=passes * read_bytes,
        written_bytes=passes * written_bytes,
        instructions=sort_steps(elements, length) * _SORT_PASSES,
    )


class _SolveMethod(NamedTuple):
    flops: Callable[[int, int], float]
    """Takes the longer side of the matrix, then the shorter."""
    launches_per_column: float
    batched: bool = True
    passes_per_column: float = 0
    """Passes over the whole matrix that reduce it to a band."""


_SOLVE_METHODS = {
    "cholesky": _SolveMethod(lambda m, n: n**3 / 3, 1 / 8),
    "lu": _SolveMethod(lambda m, n: m * n**2 - n**3 / 3, 1),
    "qr": _SolveMethod(lambda m, n: 2 * m * n**2 - 2 * n**3 / 3, 1, batched=False),
    "eigh": _SolveMethod(lambda m, n: 14 * n**3 / 3, 4, batched=False, passes_per_column=1 / 6),
    "svd": _SolveMethod(lambda m, n: 6 * m * n**2 + 8 * n**3, 30, batched=False, passes_per_column=2 / 3),
    "triangular": _SolveMethod(lambda m, n: m * n**2, 1 / 16),
}


@dataclass(frozen=True, kw_only=True, slots=True)
class Solve(Operation):
    """A dense factorisation or triangular solve, as blocked libraries run it.

    None was measured. The FLOPs are the textbook counts, and the steps that wait for each other are a
    judgement.
    """

    method: str
    shape: tuple[int, ...]
    """That of the matrix, after any dimensions of a batch."""
    right_elements: int
    """The size of a triangular solve's right-hand side."""
    dtype: str
    element_bytes: int
    is_complex: bool

    @property
    def _sizes(self) -> tuple[int, int, int]:
        """The batch, and the two sides that ``_SolveMethod.flops`` takes."""
        batch, (rows, cols) = math.prod(self.shape[:-2]), self.shape[-2:]
        if self.method == "triangular":
            return batch, self.right_elements // (batch * cols or 1), cols
        return batch, max(rows, cols), min(rows, cols)

    @property
    def flops(self) -> int:
        batch, *sides = self._sizes
        return round(batch * _SOLVE_METHODS[self.method].flops(*sides)) * (4 if self.is_complex else 1)

    def parts(self) -> list[tuple[Matmul | Stream, float]]:
        """Kernels with their runs: the updates, as products, and the steps along the diagonal."""
        if not self.flops:
            return []
        method, (batch, long, short) = _SOLVE_METHODS[self.method], self._sizes
        update = Matmul(batch=batch, m=long, n=short, k=min(short, _PANEL), dtype=self.dtype)
        in_turn = 1 if method.batched or short <= _LARGEST_BATCHED else batch
        steps = math.ceil(in_turn * short * method.launches_per_column)
        matrix_bytes = batch * long * short * self.element_bytes
        read = matrix_bytes * (1 + short * method.passes_per_column) / steps
        return [
            (update, self.flops / update.flops),
            (Stream(read_bytes=read, written_bytes=matrix_bytes / steps), steps),
        ]
