"""Runs our Triton GEMM with an explicit tile, warps and stages."""

import torch

from gpucast_collector.failures import Unsupported
from gpucast_collector.runners.base import FLOATS, ReadyKernel, sampled_products
from gpucast_data.io.extras import require
from gpucast_data.kernels.gemm import Gemm
from gpucast_data.kernels.triton_tiles import GROUP_ROWS, TILE_DTYPES, Tile
from gpucast_data.schema.errors import GpucastError

# Small enough for every GPU in every dtype.
_DEFAULT_TILE = "64x64x32"
_MOST_BLOCKS = 2**31 - 1


def prepare(
    kernel: Gemm, dtype_name: str, device: torch.device, num_warps: int = 4, num_stages: int = 3
) -> ReadyKernel:
    if dtype_name not in TILE_DTYPES:
        raise Unsupported(f"The Triton GEMM takes {', '.join(TILE_DTYPES)}, not {dtype_name}.")
    try:
        require("triton", "collect", "The Triton GEMM")
        tile = Tile.parse(kernel.tile or _DEFAULT_TILE, num_warps, num_stages)
    except GpucastError as error:
        raise Unsupported(str(error)) from error
    import triton

    from gpucast_collector.runners.triton_gemm_kernel import gemm

    batch, m, n, k = kernel.batch, kernel.m, kernel.n, kernel.k
    blocks = batch * triton.cdiv(m, tile.m) * triton.cdiv(n, tile.n)
    if blocks > _MOST_BLOCKS:
        raise Unsupported(f"This tile needs {blocks:,} blocks, more than one launch can have.")
    settings = constants(tile, dtype_name) | {"num_warps": tile.num_warps, "num_stages": tile.num_stages}
    # The interpreter would multiply bf16's bit patterns as integers.
    interpreted_bf16 = dtype_name == "bf16" and device.type == "cpu"
    dtype = torch.float32 if interpreted_bf16 else FLOATS[dtype_name]

    def call(activations: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        result = torch.empty((batch, m, n), dtype=dtype, device=device)
        try:
            gemm[(blocks,)](activations, weights, result, m, n, k, **settings)
        except triton.OutOfResources as error:
            raise Unsupported(f"The tile does not fit this GPU: {error}") from error
        return result

    activations, weights = (torch.randn((batch, rows, k), dtype=dtype, device=device) for rows in (m, n))
    return ReadyKernel(
        inputs=(activations, weights),
        call=call,
        compare=sampled_products(activations, weights),
        kernel_name="gpucast_triton_gemm",
        library_version=triton.__version__,
        columns=tile.to_json(),
    )


def constants(tile: Tile, dtype: str) -> dict[str, object]:
    """The kernel's compile-time arguments."""
    sides = {"TILE_M": tile.m, "TILE_N": tile.n, "TILE_K": tile.k}
    return {**sides, "GROUP_ROWS": GROUP_ROWS, "PRECISION": "tf32" if dtype == "tf32" else "ieee"}
