"""The kinds of kernel. To add one, write its module and list it here."""

from gpucast_data.kernels.attention import Attention
from gpucast_data.kernels.base import Kernel
from gpucast_data.kernels.collective import Collective
from gpucast_data.kernels.conv import Conv
from gpucast_data.kernels.elementwise import Elementwise
from gpucast_data.kernels.gemm import Gemm
from gpucast_data.kernels.mla import Mla
from gpucast_data.kernels.moe import Moe
from gpucast_data.kernels.rowwise import Norm, Softmax

KERNELS: dict[str, type[Kernel]] = {
    kind.op: kind for kind in (Gemm, Attention, Mla, Moe, Conv, Softmax, Norm, Elementwise, Collective)
}

__all__ = ["KERNELS", "Kernel"]
