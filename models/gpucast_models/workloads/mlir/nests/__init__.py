"""Loop nests over scalars or slices: how often each statement runs, and how the nest maps onto a GPU.

Serial loops around the parallel ones launch the kernel again. A scalar tile of over 32,768 results outgrows
the registers, and counts as no tile. A nest is never faster than the library's GEMM.
"""

# Importing these fills the walker's table of rules.
from gpucast_models.workloads.mlir.nests import scalar_rules, slice_rules

__all__ = ["scalar_rules", "slice_rules"]
