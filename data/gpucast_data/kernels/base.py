"""What every kind of kernel declares.

Formulas are plain NumPy arithmetic with no ``if`` on a value. So the same code runs on one kernel, on a
kernel whose fields are arrays, and under the compiler in ``gpucast_models``.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from gpucast_data.dtypes import DTYPES, Dtype
from gpucast_data.schema.notices import Notice

Value: TypeAlias = Any
"""A number, an array of numbers, or a value being compiled."""

FLOAT_DTYPES = ("fp32", "tf32", "bf16", "fp16")
FLOPS_PER_FMA = 2


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """A GPU as formulas see it, with the peak rate of the dtype in use."""

    flops_per_ms: Value
    half_flops_per_ms: Value
    vector_flops_per_ms: Value
    bytes_per_ms: Value
    link_bytes_per_ms: Value
    node_gpus: Value
    # In a mesh, the GPUs that the link is divided among. 0 where a switch gives any peer all of it.
    mesh_peers: Value
    sms: Value
    l2_bytes: Value
    # Whether its prefill attention shares a long cache among thread blocks, as FlashAttention 2 does.
    splits_keys: Value


@dataclass(frozen=True, kw_only=True)
class Work:
    """What the mathematics requires of one GPU, whatever the implementation."""

    flops: Value
    bytes: Value
    memory_bytes: Value
    # Algorithms such as Winograd's reach the same result with this many times fewer multiplies.
    shortcut: Value = 1


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """What a good implementation really does. None of the amounts may fall when a size doubles."""

    # FLOPs issued, with tile padding and idle SMs counted.
    flops: Value
    # DRAM traffic that overlaps with the arithmetic, and traffic in passes of its own.
    bytes: Value
    extra_bytes: Value = 0
    # Work for the CUDA cores beside the tensor cores.
    vector_flops: Value = 0
    # Loop steps that one thread block must take one after another.
    serial_steps: Value = 0
    # Thread blocks for each SM, each with a start and an end that take time of their own.
    waves: Value = 0
    # What the algorithm sends inside the node and over the network, as times at their line rates.
    link_ms: Value = 0
    network_ms: Value = 0
    # What the trees may split on. No GPU's own numbers: trees would use them as its name.
    features: Mapping[str, Value] = field(default_factory=dict)
    # Positive amounts, named for users. A query outside their measured range is an extrapolation.
    extents: Mapping[str, Value] = field(default_factory=dict)


@dataclass(frozen=True)
class Rule:
    """A constraint between fields. ``message`` is formatted with the kernel's fields."""

    field: str
    holds: Callable[[Any], Value]
    message: str


@dataclass(frozen=True)
class Doubling:
    """Fields that, doubled together, double the work. ``when`` says which kernels can be halved this way."""

    fields: tuple[str, ...]
    when: Callable[[Any], Value] = lambda kernel: True


def each(*names: str) -> tuple[Doubling, ...]:
    return tuple(Doubling((name,)) for name in names)


class Kernel(ABC):
    """A kind of kernel: a frozen dataclass of declared fields, with its formulas."""

    op: ClassVar[str]
    dtypes: ClassVar[tuple[str, ...]] = tuple(DTYPES)
    rules: ClassVar[tuple[Rule, ...]] = ()
    site: ClassVar[tuple[str, ...]]
    """The fields that name a group of near copies, held out together when accuracy is measured."""
    doublings: ClassVar[tuple[Doubling, ...]]
    smoothed: ClassVar[tuple[Doubling, ...]] = ()
    """More doublings, which training smooths but answers do not search, as that would cost ten times more."""
    variant_name: ClassVar[str] = ""
    """What ``variant`` tells apart, in users' words."""
    uses_tensor_cores: ClassVar[bool] = True
    computes: ClassVar[bool] = True

    @classmethod
    def family(cls, dtype: str, variant: int) -> str:
        """Kernels of one family run much the same code, and share one model."""
        return f"{cls.op}-{dtype}"

    @classmethod
    def implied(cls, values: Mapping[str, Value], dtype: str) -> dict[str, Value]:
        """The defaults that depend on other fields."""
        return {}

    @abstractmethod
    def work(self, dtype: Dtype) -> Work: ...

    @abstractmethod
    def schedule(self, dtype: Dtype, gpu: Hardware) -> Schedule: ...

    def variant(self) -> Value:
        """A whole number that differs between kernels whose measurements say little about each other."""
        return 0

    @classmethod
    def handover(cls, variant: int) -> tuple[int, int] | None:
        """Where other kernels take over as the work grows: the variants before and after, this among them."""
        return None

    def neighbour(self, less: Value) -> tuple["Kernel", Value]:
        """The kernel with ``less`` work, or more, that bounds this one's time, and whether there is one."""
        return self, False

    def is_sparse(self) -> Value:
        """Whether a mask skips work in a way that was never measured."""
        return False

    def notices(self) -> tuple[Notice, ...]:
        """What an answer should say of this kernel on any GPU."""
        return ()

    def transfer_ms(self, gpu: Hardware) -> Value:
        """The least time that the links between GPUs allow."""
        return 0


def pick(choice: Value, table: Mapping[str, Value]) -> Value:
    """Look up a choice field, which holds either its word or that word's position in ``table``."""
    if isinstance(choice, str):
        return table[choice]
    first, *rest = table.values()
    for position, value in enumerate(rest, start=1):
        first = np.where(choice == position, value, first)
    return first


def given(value: Value, otherwise: Value) -> Value:
    """An optional size, which is ``None`` or 0 when absent."""
    return otherwise if value is None else np.where(value > 0, value, otherwise)


def ceil_div(size: Value, step: Value) -> Value:
    return np.ceil(size / step)


def fill(size: Value, step: Value) -> Value:
    """The share of whole steps (tiles, or waves of thread blocks) that is put to use."""
    return size / (ceil_div(size, step) * step)


def alignment(size: Value, most: int) -> Value:
    """The largest power of two, up to ``most``, that divides ``size``."""
    result: Value = 1
    for power in range(1, most.bit_length()):
        result = np.where(size % 2**power == 0, 2**power, result)
    return result


class Call(NamedTuple):
    """``count`` runs of one kernel.

    The kernel is built directly, so nothing checks it: fill in its implied fields, and keep its sizes at 1
    or more. Sizes and the count may be arrays that broadcast together.
    """

    kernel: Kernel
    dtype: str
    count: Value = 1
