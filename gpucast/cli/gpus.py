"""``gpucast gpus``."""

from collections.abc import Iterable
from typing import Annotated

import typer

from gpucast.cli.options import JsonOption
from gpucast.cli.output import print_json, print_table, print_warnings
from gpucast_data.gpus import Gpu, catalogue, resolve_gpu

_LISTED_RATES = ("fp32", "fp16", "bf16", "fp8", "fp4")


def gpus(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Show this GPU in full, by any of its names.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List the known GPUs, or show one. Rates are dense peak TFLOPS.

    \b
    Examples:
      gpucast gpus
      gpucast gpus "NVIDIA H100 80GB HBM3" --json > my-gpu.json
    """
    if name is not None:
        gpu, warnings = resolve_gpu(name)
        if as_json:
            print_json(gpu.to_json())
        else:
            _print_sheet(gpu)
        print_warnings(warnings)
    elif as_json:
        print_json([gpu.to_json() for gpu in catalogue().values()])
    else:
        _print_catalogue(catalogue().values())


def _print_sheet(gpu: Gpu) -> None:
    rates = ", ".join(f"{kind} {tflops:g}" for kind, tflops in gpu.peak_tflops.items())
    sheet = gpu.to_json() | {"peak_tflops": rates}
    del sheet["custom"]
    print_table([(key, str(value)) for key, value in sheet.items() if value is not None])


def _print_catalogue(listed: Iterable[Gpu]) -> None:
    header = ("name", "architecture", "memory GiB", "GB/s", "limit W")
    header_rates = tuple(f"{kind} TFLOPS" for kind in _LISTED_RATES)
    rows = [
        (
            gpu.name,
            gpu.architecture,
            f"{gpu.memory_mib / 1024:.1f}",
            f"{gpu.bandwidth_gb_s:.0f}",
            f"{gpu.limit_w:.0f}",
            *(f"{gpu.peak_tflops[kind]:.1f}" if kind in gpu.peak_tflops else "-" for kind in _LISTED_RATES),
        )
        for gpu in listed
    ]
    print_table([header + header_rates, *rows], right_aligned=range(2, len(header + header_rates)))
