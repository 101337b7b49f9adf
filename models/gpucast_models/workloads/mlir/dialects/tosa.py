"""TOSA's products, convolutions and reductions."""

import math

from gpucast_models.ops.operations import Convolution, Matmul
from gpucast_models.workloads.mlir.dialects.op_site import OpSite, Tensors, rule
from gpucast_models.workloads.mlir.tracing.arithmetic import Cost

_ONE_STEP = Cost(1, 1)


@rule("tosa.matmul")
def _matmul(site: OpSite) -> Tensors:
    *batch, m, n = site.results[0].shape
    k = site.args[0].shape[-1]
    return site.product(Matmul(batch=math.prod(batch), m=m, n=n, k=k, dtype=site.product_dtype()))


@rule("tosa.conv2d tosa.conv3d tosa.depthwise_conv2d tosa.transpose_conv2d")
def _convolution(site: OpSite) -> Tensors:
    image, weights, result = site.args[0].shape, site.args[1].shape, site.results[0].shape
    depthwise = "depthwise" in site.op.name
    if "transpose" in site.op.name:
        image, result = result, image
    operation = Convolution(
        batch=image[0],
        in_channels=image[-1],
        out_channels=result[-1],
        output=result[1:-1],
        window=weights[:2] if depthwise else weights[1:-1],
        stride=max(site.attributes["stride"]),
        transposed="transpose" in site.op.name,
        groups=image[-1] if depthwise else 1,
        dtype=site.product_dtype(tf32=True),
    )
    return site.product(operation)


@rule("tosa.argmax", *(f"tosa.reduce_{kind}" for kind in ("sum", "max", "min", "product", "all", "any")))
def _reduce(site: OpSite) -> Tensors:
    return site.reduction([site.attributes["axis"]], _ONE_STEP)


@rule("tosa.max_pool2d tosa.avg_pool2d")
def _pool(site: OpSite) -> Tensors:
    return site.pooling(math.prod(site.attributes["kernel"]), _ONE_STEP)


@rule("tosa.fft2d tosa.rfft2d")
def _fourier(site: OpSite) -> Tensors:
    return site.sort(math.prod(site.args[0].shape[1:]))
