"""Which stored interval a step's kernels take."""

from gpucast_models.workloads.torch.costing import Costed
from gpucast_models.workloads.torch.timing import Times

_FEW_CONVOLUTIONS = 0.05
_LARGE_SHARE = 0.25


def regime(costed: Costed, times: Times) -> str:
    """The interval's name. Networks of plain products have the narrowest."""
    if costed.matmul_share(times.kernels_ms) > 0.5:
        return "runtime products"
    is_convolution = [kernel.kind.startswith("conv") for kernel in costed.kernels]
    convolving = times.kernels_ms[is_convolution] / times.device_ms
    # cuDNN picks a fast or a slow kernel for each shape, and more unevenly for gradients.
    if costed.trace.step.training and convolving.sum() > _FEW_CONVOLUTIONS:
        return "runtime mixed training"
    if convolving.max(initial=0) > _LARGE_SHARE:
        return "runtime one convolution"
    return "runtime mixed fp32" if costed.dtype in ("fp32", "tf32") else "runtime mixed"
