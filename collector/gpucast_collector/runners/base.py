"""What every runner gives, and what they share to make and check tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

from gpucast_collector.failures import Unsupported
from gpucast_data.io.cells import Cell

FLOATS = {"fp32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

Compare = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
"""From a kernel's output to some of its values, and what they should be."""


@dataclass(frozen=True, kw_only=True)
class ReadyKernel:
    """A kernel that is ready to run on a CUDA device, or on the CPU in a simulation.

    ``call(*inputs)`` enqueues it on the current stream and returns its output. It is also called on clones
    of ``inputs`` and inside a CUDA graph, so it must not wait for the device.
    """

    inputs: tuple[torch.Tensor, ...]
    call: Callable[..., torch.Tensor]
    compare: Compare
    kernel_name: str
    library_version: str = str(torch.__version__)
    columns: Mapping[str, Cell] = field(default_factory=dict)
    """Those that the runner decided, such as a default tile, num_warps and num_stages."""


def float_type(dtype: str, kernel: str) -> torch.dtype:
    if dtype not in FLOATS:
        raise Unsupported(f"PyTorch has no {kernel} in {dtype}.")
    return FLOATS[dtype]


def require_release(least: tuple[int, int], kernel: str) -> None:
    """For the few calls that are newer than the oldest PyTorch that the collector runs on."""
    if torch.__version__ < least:
        raise Unsupported(f"{kernel} needs PyTorch {least[0]}.{least[1]}, and this is {torch.__version__}.")


def picks(size: int, most: int, device: torch.device) -> torch.Tensor:
    """A few places along an axis, with both of its ends, at which an output is checked."""
    count = min(size, most)
    return torch.arange(count, device=device) * (size - 1) // max(count - 1, 1)


def sampled_products(activations: torch.Tensor, weights: torch.Tensor) -> Compare:
    """For a GEMM of (batch, m, k) activations and (batch, n, k) weights."""
    (batch, m, _), n, device = activations.shape, weights.shape[1], weights.device

    def compare(output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        products, rows, columns = picks(batch, 3, device)[:, None], picks(m, 64, device), picks(n, 64, device)
        expected = activations[products, rows].double() @ weights[products, columns].double().mT
        return output.view(batch, m, n)[products, rows][..., columns], expected

    return compare
