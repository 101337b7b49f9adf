"""The answer to ``op: mlir``.

``matmul_flops`` counts trips, calls and padding taps, but not the zeros that a transposed convolution puts
between pixels. A transcendental function is no FLOP. ``dtype`` is that of the products that take the most
time.
"""

from typing import Annotated

from gpucast_data.schema.answers import Answer, Null
from gpucast_models.compiler_stats.answer_types import Compilation
from gpucast_models.ops import breakdown


class KernelRow(breakdown.OpRow):
    """One kernel after fusion."""

    fused: Annotated[list[str], "The other ops in the kernel."]
    line: Annotated[int | None, "Where it first stands in the text."]


class MlirAnswer(Answer):
    """The prediction for one run of an MLIR program."""

    entry: Annotated[str, "The function that was costed."]
    matmul_flops: Annotated[int, "Twice the multiply-adds of dots and convolutions."]
    argument_bytes: Annotated[int, "Of the entry's arguments."]
    result_bytes: Annotated[int, "Of the entry's results."]
    unfused_speed_of_light_ms: Annotated[float, "The speed of light if every op read and wrote DRAM."]
    kernels: Annotated[int, "The launches in one run, after fusion."]
    ops: Annotated[list[KernelRow], breakdown.DESCRIPTION]
    compiled: Annotated[
        Compilation | Null, "What IREE would make of it. Null for other vendors' GPUs, memrefs and Triton."
    ]
