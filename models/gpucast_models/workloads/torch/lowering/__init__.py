"""From a traced op to the kernels that eager PyTorch launches for it. Nothing is fused."""

from gpucast_data.schema.errors import InputError, shown
from gpucast_models.ops.classes import UNKNOWN, ClassedKernel
from gpucast_models.workloads.torch.eager_kernels import RULES, stream

# Importing these fills the table of rules.
from gpucast_models.workloads.torch.lowering import library_calls, memory_bound
from gpucast_models.workloads.torch.trace import TracedOp

__all__ = ["kernels_of", "library_calls"]


def kernels_of(op: TracedOp, tf32: bool) -> list[ClassedKernel]:
    """An op with no rule is one pass over its bytes, of kind UNKNOWN."""
    try:
        rule = RULES.get(op.name) or RULES.get(op.name.removesuffix("_backward") + "*")
        if rule is None and op.attributes.get("pointwise"):
            rule = memory_bound.pointwise
        if rule is None and op.attributes.get("reduction"):
            rule = memory_bound.reduction
        return rule(op, tf32) if rule else [ClassedKernel(UNKNOWN, stream(op))]
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise InputError(
            "program", f"The trace's {shown(op.name)} has operands that it cannot have.", "unreadable_file"
        ) from error
