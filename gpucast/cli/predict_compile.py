"""``gpucast predict compile``."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

import typer

from gpucast.cli.options import GpuOption, JsonOption, ModelOption
from gpucast.cli.output import print_table, print_warnings
from gpucast.cli.query_commands import respond
from gpucast_data.gpus.sheet import gpu_value
from gpucast_data.schema.answers import ENDS
from gpucast_models.compiler_stats.answer_types import CompiledAnswer, KernelResources

if TYPE_CHECKING:
    from gpucast_models.predictor import Predictor

_Resource = Literal["registers_per_thread", "spill_bytes", "shared_bytes", "instructions", "occupancy"]
# Each estimate's label and format.
_ROWS: dict[_Resource, tuple[str, str]] = {
    "registers_per_thread": ("registers per thread", ","),
    "spill_bytes": ("spilled bytes per thread", ","),
    "shared_bytes": ("shared bytes per block", ","),
    "instructions": ("instructions", ","),
    "occupancy": ("occupancy", ".0%"),
}
_KERNELS_SHOWN = 15


def add(app: typer.Typer) -> None:
    """Called by ``gpucast predict`` to mount this subcommand."""
    app.command("compile")(_predict_compile)


def _predict_compile(
    context: typer.Context,
    path: Annotated[
        str, typer.Argument(metavar="FILE", help="An MLIR graph or a Triton kernel's TTIR; - reads stdin.")
    ],
    gpu: GpuOption = None,
    entry: Annotated[
        str | None, typer.Option("--entry", metavar="NAME", help="The graph's function.  [default: main]")
    ] = None,
    num_warps: Annotated[int | None, typer.Option("--num-warps", help="For TTIR.  [default: 4]")] = None,
    num_stages: Annotated[int | None, typer.Option("--num-stages", help="For TTIR.  [default: 3]")] = None,
    as_json: JsonOption = False,
    bundle: ModelOption = None,
) -> None:
    """The registers, spills, shared memory, instructions and occupancy that IREE or Triton would give.

    \b
    Examples:
      gpucast predict compile graph.mlir --gpu a100
      gpucast predict compile matmul.ttir --gpu h100-sxm --num-warps 8 --num-stages 4
    """
    from gpucast._api import Model
    from gpucast._compiled_api import predict_compiled
    from gpucast_data.mlir.files import read_program

    def answer(predictor: "Predictor") -> CompiledAnswer:
        return predict_compiled(
            read_program(path),
            gpu=cast(Any, gpu_value(gpu)),
            entry=entry,
            num_warps=num_warps,
            num_stages=num_stages,
            model=Model(predictor),
        )

    respond(context, answer, _show)


def _show(answer: CompiledAnswer) -> None:
    launch = f", {answer['num_warps']} warps, {answer['num_stages']} stages" if "num_warps" in answer else ""
    compiler = f"{answer['compiler']} {answer['compiler_version']} and ptxas {answer['ptxas_version']}"
    print_table([(f"{compiler} for {answer['target']}{launch}, on {answer['gpu']}",)])
    print()
    rows = [("", "estimate", "90% interval")]
    for name, (label, form) in _ROWS.items():
        value, low, high = (format(answer[name][end], form) for end in ENDS)
        rows.append((label, value, f"{low} to {high}"))
    print_table(rows, right_aligned=[1])
    print()
    print_table(
        [
            ("occupancy limited by", answer["occupancy_limited_by"].replace("_", " ")),
            ("distinct kernels", f"{len(answer['kernels']):,}"),
            ("basis", answer["basis"]),
            ("model version", answer["model_version"]),
        ]
    )
    if len(answer["kernels"]) > 1:
        print()
        _print_kernels(answer["kernels"])
    print_warnings(answer["warnings"])


def _print_kernels(kernels: list[KernelResources]) -> None:
    rows: list[tuple[str, ...]] = [
        ("kernel", "result", "threads", "registers", "spilled", "shared", "instructions", "occupancy")
    ]
    for kernel in sorted(kernels, key=lambda each: -each["registers_per_thread"])[:_KERNELS_SHOWN]:
        values = (format(kernel[name], form) for name, (_, form) in _ROWS.items())
        shape = "x".join(map(str, kernel["shape"]))
        rows.append((kernel["kind"], shape, str(kernel["threads_per_block"]), *values))
    if len(kernels) > _KERNELS_SHOWN:
        rows.append((f"and {len(kernels) - _KERNELS_SHOWN:,} with fewer registers, which --json lists",))
    print_table(rows, right_aligned=range(2, 8))
