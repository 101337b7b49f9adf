"""Sort operations into the classes of kernel that run them, each with the counts that bound its time.

Few classes were measured alone, so ``factors`` scales each by what whole programs taught.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from gpucast_data.kernels.base import FLOPS_PER_FMA
from gpucast_models.ops.operations import Convolution, Matmul, Operation, Product, Stream

UNKNOWN = "unknown"
ROUGH = "rough"
"""The kind of a kernel whose rule no measurement has checked."""
IMPLICIT = ("conv_3d", "conv_transposed", "conv_spreading")
"""Convolutions unlike all that were measured alone. They are costed as the padded product that they run."""
PRODUCTS = ("matmul", "batched_matmul", "attention", "recurrent", "conv", "conv_1x1", "conv_stem", *IMPLICIT)
"""The kinds that run on tensor cores where they can."""
# Tensor cores load rows of eight halves.
_ALIGNMENT = 8
_MOST_STEM_CHANNELS = 4
_LONGEST_UNSPLIT_ROW = 8192
# Finding a window's place takes as long as this many loads.
_WINDOW_SETUP_VISITS = 6
# A block of an implicit product makes at least this many channels, from this many at a time.
_TILE_CHANNELS, _TILE_DEPTH = 64, 32


@dataclass(frozen=True)
class ClassedKernel:
    """Stored factors go by the names of kinds and traits."""

    kind: str
    operation: Operation
    traits: Mapping[str, float] = field(default_factory=dict)
    runs: float = 1
    launches: float = 1
    """How many launches the host makes for all its runs."""
    true_flops: int | None = None
    """The FLOPs of one run, where ``operation`` is only a stand-in."""
    visits: float = 0
    """How many elements its threads load one by one, each after working out its address."""
    serial_bytes: float = 0
    """What one thread block must read alone, however many SMs stand idle."""
    padded_flops: float = 0
    """With the zeros that fill its tiles, for the IMPLICIT kinds."""

    @property
    def flops(self) -> int:
        if self.true_flops is not None:
            return self.true_flops
        return self.operation.flops if isinstance(self.operation, Product) else 0


def scale(value: float, usual: float, doublings: float = 4) -> float:
    """A size as a trait: 0 when usual, and flat past the sizes of real networks."""
    return min(max(math.log2(max(value, 1) / usual), -doublings), doublings) / 2


def matmul_kernel(product: Matmul) -> ClassedKernel:
    if product.is_streamed:
        return ClassedKernel("matvec", product)
    traits = {}
    if product.dtype != "fp32":
        misaligned = bool(product.n % _ALIGNMENT or product.k % _ALIGNMENT)
        traits = {"misaligned": float(misaligned), "depth": min(scale(product.k, 1024), 0)}
    return ClassedKernel("batched_matmul" if product.batch > 1 else "matmul", product, traits)


def convolution_kernels(conv: Convolution, read_bytes: float, written_bytes: float) -> list[ClassedKernel]:
    """As cuDNN runs it, with no bias."""
    taps, pixels = math.prod(conv.window), math.prod(conv.output)
    inputs, outputs = conv.in_channels // conv.groups, conv.out_channels // conv.groups
    traits = {
        "taps": scale(taps, 9) * (taps > 1),
        "strided": float(conv.stride > 1),
        "pixels": scale(pixels, 784, 6),
        "channels_last": float(conv.channels_last),
    }
    if conv.groups > 1 and inputs == 1:
        multiplies = conv.flops / FLOPS_PER_FMA
        moved = Stream(read_bytes=read_bytes, written_bytes=written_bytes, instructions=multiplies)
        if conv.dtype in ("fp32", "tf32") and not conv.channels_last:
            # PyTorch's own kernel gives each result a thread, which loads every pixel and tap.
            return [ClassedKernel("conv_direct", moved, true_flops=conv.flops, visits=2 * multiplies)]
        traits["large"] = float(taps > 25)
        return [ClassedKernel("conv_depthwise", moved, traits, true_flops=conv.flops)]
    if (conv.transposed and taps > 1) or len(conv.window) > 2:
        main = _implicit(conv)
    else:
        traits |= {
            "inputs": scale(inputs, 128),
            "outputs": scale(outputs, 128),
            "misaligned": float(bool(inputs % _ALIGNMENT or outputs % _ALIGNMENT)),
        }
        dense = "conv_stem" if inputs <= _MOST_STEM_CHANNELS else "conv_1x1" if taps == 1 else "conv"
        main = ClassedKernel("conv_grouped" if conv.groups > 1 else dense, conv, traits)
    if conv.channels_last:
        return [main]
    # Tensor cores want channels last, so cuDNN turns the operands round, and the result back.
    size = read_bytes + written_bytes
    turned = ClassedKernel("conv_layout", Stream(read_bytes=size, written_bytes=size), launches=0)
    if main.kind == "conv_stem":
        return [main, replace(turned, kind="conv_stem_layout")]
    return [main, replace(turned, kind="conv_1x1_layout", runs=0.3) if taps == 1 else turned]


def _implicit(conv: Convolution) -> ClassedKernel:
    """A product with a row for each pixel, whose few channels leave most of each tile empty."""
    summed, made = conv.in_channels // conv.groups, conv.out_channels // conv.groups
    if conv.transposed:
        summed, made = made, summed
    spreads = conv.transposed and conv.stride > 1
    depth = _rounded_up(summed, _TILE_DEPTH if spreads else _ALIGNMENT)
    padded = conv.flops * depth * _rounded_up(made, _TILE_CHANNELS) / max(summed * made, 1)
    traits = {
        "taps": scale(math.prod(conv.window), 27),
        "volume": float(conv.transposed and len(conv.window) > 2),
        "dilated": float(conv.dilation > 1),
        "grouped": float(conv.groups > 1),
        "narrow_result": min(scale(made, _TILE_CHANNELS), 0),
        "shallow": min(scale(summed, _TILE_DEPTH), 0),
    }
    kind = "conv_spreading" if spreads else "conv_transposed" if conv.transposed else "conv_3d"
    return ClassedKernel(kind, conv, traits, padded_flops=padded)


def _rounded_up(size: int, step: int) -> int:
    return -(-size // step) * step


def pooling_visits(windows: int, window: int) -> int:
    """Each result has a thread, which finds its window and loads the whole of it."""
    return windows * (window + _WINDOW_SETUP_VISITS)


def fused_kernel(
    moved: Stream, *, elements: int, reductions: int, cols: int, turns: bool = False
) -> ClassedKernel:
    """What a compiler writes for a chain of ops. It splits a long reduction among all the SMs.

    One that ``turns`` an image between channels first and last reads and writes in different orders.
    """
    kind = "fused" if not reductions else "fused_rows" if cols else "fused_reduction"
    launches = 2 if reductions and cols > _LONGEST_UNSPLIT_ROW else 1
    return ClassedKernel("fused_turning" if turns else kind, moved, launches=launches, visits=elements)
