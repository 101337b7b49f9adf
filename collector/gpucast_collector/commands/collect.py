"""``gpucast collect`` and ``gpucast collect compile``."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from gpucast_collector.terminal import JsonOption, StoreOption, device_indexes
from gpucast_data.gpus.sheet import gpu_value
from gpucast_data.io import home
from gpucast_data.io.extras import require
from gpucast_data.schema.errors import InputError, shown
from gpucast_data.stores.compiler_labels import TARGETS


def default_command(name: str, *, takes_help: bool = False) -> type[TyperGroup]:
    """A group that runs ``name`` unless another of its commands is named."""

    class Group(TyperGroup):
        def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
            own = [*self.commands, *([] if takes_help else ctx.help_option_names)]
            return super().parse_args(ctx, args if args and args[0] in own else [name, *args])

    return Group


app = typer.Typer(
    cls=default_command("run", takes_help=True),
    help="Measure kernels and StableHLO on this node's GPUs.",
    rich_markup_mode=None,
)


@app.command()
def run(
    sweeps: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SWEEP]...", help="quick, full, audit, or a YAML, JSON or .mlir file.  [default: quick]"
        ),
    ] = None,
    parts: Annotated[
        list[str] | None,
        typer.Option(
            "--part", metavar="NAME", help="With audit: power, graphs, attention, operators or tiles."
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option("--from-model", metavar="LLM", help="Measure the kernels of an id or a config.json."),
    ] = None,
    tp: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=1024, help="With --from-model: GPUs that split it.")
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="FORMAT", help="With --from-model: the weights' format.")
    ] = None,
    devices: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="GPUs as CUDA numbers them: 0,1 or 0-3 or all.  [default: 0]"),
    ] = None,
    gpu: Annotated[
        str | None,
        typer.Option(metavar="NAME|FILE", help="What the GPU is, if the catalogue lacks the driver's name."),
    ] = None,
    folder: StoreOption = None,
    power: Annotated[
        bool | None,
        typer.Option("--power/--no-power", help="Measure power in every case (3 s each), or in none."),
    ] = None,
    time_limit_s: Annotated[
        float, typer.Option("--time-limit", metavar="SECONDS", min=1, max=86_400, help="For one case.")
    ] = 120,
    again: Annotated[bool, typer.Option("--again", help="Also measure what the store already has.")] = False,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Retry recorded failures.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List what would run, and for how long.")
    ] = False,
    simulate: Annotated[
        bool, typer.Option("--simulate", help="Rehearse on the CPU. Nothing ever learns from such rows.")
    ] = False,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Spread the sweep over a Ray cluster's GPUs.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Measure a sweep, and add its rows to the store.

    Run it again to resume. It never changes clocks or power limits. `gpucast collect compile --help` tells
    how to collect compilers' figures, which needs no GPU.

    \b
    Example:
      gpucast collect quick
      gpucast collect audit --part power
      gpucast collect --from-model Qwen/Qwen3-32B --dry-run --gpu h100
    """
    from gpucast_collector.cases import TimingSettings
    from gpucast_collector.commands import sweeping
    from gpucast_collector.recorder import OutcomeRecorder

    if model is None and (tp or dtype):
        raise InputError("from_model", "--tp and --dtype go with --from-model. A sweep file has its own.")
    if ray is not None and devices is not None:
        raise InputError("devices", "Leave out --devices: --ray takes every free GPU of the cluster.")
    folder = folder or home.store_folder()
    sweep = sweeping.SweepRun(
        parts=sweeping.chosen_parts(sweeps or [], parts or [], model, tp or 1, dtype, power),
        indexes=device_indexes("0" if devices is None else devices),
        gpu=gpu_value(gpu),
        simulate=simulate,
        ray=ray,
        folder=folder,
        settings=TimingSettings(time_limit_s=time_limit_s),
        recorder=OutcomeRecorder(folder, resume=not again, retry_failed=retry_failed),
        as_json=as_json,
    )
    raise typer.Exit(sweep.rehearse() if dry_run else sweep.run())


@app.command("compile")
def compile_command(
    out: Annotated[Path, typer.Option("--out", metavar="FILE", help="Labels are added to this file.")] = Path(
        "compiled-labels.jsonl"
    ),
    count: Annotated[
        int, typer.Option("--count", min=1, max=10**6, help="How many programs the file should reach.")
    ] = 3000,
    compiler: Annotated[
        str | None, typer.Option("--compiler", metavar="NAME", help="iree or triton.  [default: both]")
    ] = None,
    jobs: Annotated[int, typer.Option("--jobs", min=1, max=256, help="Programs to compile at once.")] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
) -> None:
    """Compile generated programs, and record their registers, spills and instructions. Needs no GPU.

    Run it again to resume, or with a larger --count to go further.

    \b
    Example:
      gpucast collect compile --out compiled-labels.jsonl --count 500 --jobs 4
    """
    compilers = tuple(TARGETS) if compiler is None else (compiler.lower(),)
    if compilers[0] not in TARGETS:
        raise InputError("compiler", f"compiler must be {' or '.join(TARGETS)}, got {shown(compiler)}.")
    if out.suffix != ".jsonl":
        raise InputError("out", f"out must be a file whose name ends in .jsonl, got {shown(str(out))}.")
    require("iree", "mlir", "Compiling")
    require("triton", "collect", "Compiling")
    from gpucast_collector.compiling.programs import label_into, pending

    wanted, failed = pending(out, compilers, count), 0
    for done, label in enumerate(label_into(out, wanted, jobs), 1):
        failed += label.error is not None
        outcome = label.error or f"{max(kernel.registers for kernel in label.kernels)} registers"
        print(
            f"{done}/{len(wanted)} {label.compiler} {label.family} {label.seed}: {outcome}", file=sys.stderr
        )
    added, kept = len(wanted) - failed, count - len(wanted)
    summary = f"Added {added:,} labels to {out}; {failed:,} programs gave no kernel, and {kept:,} were there."
    print(
        json.dumps({"out": str(out), "added": added, "failed": failed, "kept": kept}) if as_json else summary
    )
