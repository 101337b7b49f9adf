"""The table of rules that give an eager op's kernels, and what those rules share."""

from collections.abc import Callable

from gpucast_data.dtypes import DTYPE_ALIASES
from gpucast_models.ops.classes import ClassedKernel
from gpucast_models.ops.operations import Stream
from gpucast_models.ops.rule_table import RuleTable
from gpucast_models.workloads.torch.trace import TensorSpec, TracedOp

_PRODUCT_DTYPES = DTYPE_ALIASES | {
    "float64": "fp64",
    "float8_e5m2": "fp8",
    "complex64": "fp32",
    "complex128": "fp64",
}
_DOUBLES = ("float64", "complex128")

RULES = RuleTable[Callable[[TracedOp, bool], list[ClassedKernel]]]()
"""A rule takes an op, and whether fp32 products may use TF32. ``name*`` stands for an op and its backward."""
rule = RULES.register


def stream(op: TracedOp, instructions: float = 1, reads: float = 1) -> Stream:
    """One pass over an op's operands, with ``instructions`` for each element of the largest."""
    total = instructions * max(tensor.elements for tensor in (*op.inputs, *op.outputs))
    return Stream(
        read_bytes=reads * sum(tensor.bytes for tensor in op.inputs),
        written_bytes=sum(tensor.bytes for tensor in op.outputs),
        instructions=total,
        fp64_instructions=total * (op.outputs[0].dtype in _DOUBLES),
    )


def product_dtype(tensor: TensorSpec, tf32: bool) -> str:
    dtype = _PRODUCT_DTYPES.get(tensor.dtype, tensor.dtype)
    return "tf32" if tf32 and dtype == "fp32" else dtype
