"""``gpucast data``."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpucast.cli.options import DataOption, JsonOption
from gpucast.cli.output import print_json, print_table, print_warnings
from gpucast_collector.terminal import StoreOption
from gpucast_data.gpus import resolve_gpu
from gpucast_data.gpus.sheet import gpu_value
from gpucast_data.io import home
from gpucast_data.schema.errors import GpucastError, InputError

if TYPE_CHECKING:
    from collections.abc import Iterator

    import pandas as pd

    from gpucast_data.importers.summary import Summary

app = typer.Typer(help="Get, import and inspect measurements.", no_args_is_help=True, rich_markup_mode=None)


@app.command("import")
def import_(
    path: Annotated[
        Path,
        typer.Argument(
            metavar="PATH", help="A CSV or Parquet file, - for stdin, or a folder of measurements."
        ),
    ],
    gpu: Annotated[
        str | None,
        typer.Option(metavar="NAME|FILE", help="For rows that name no GPU: a name, or a .json spec sheet."),
    ] = None,
    op: Annotated[str | None, typer.Option(metavar="OP", help="For rows that name no op.")] = None,
    timing: Annotated[
        str | None,
        typer.Option(metavar="HOW", help="For rows that do not say: graph, events, profiler or eager."),
    ] = None,
    folder: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Add your measurements to the store: the fields of a query, and runtime_ms.

    A file with a bad row is refused whole. Rows that the store already holds are not added again.

    \b
    Example:
      gpucast data import gemms.csv --op gemm --gpu h100-sxm --timing events
    """
    from gpucast_data.stores import parquet_store

    folder = folder or home.store_folder()
    counts = {
        held: {"rows": len(frame), "added": parquet_store.add(folder, held, frame)}
        for held, frame in _frames(path, _defaults(op, gpu, timing))
    }
    if not counts:
        raise InputError("data", f"{path} holds no kernel measurements. Give it to --data as it is.")
    if as_json:
        print_json({"store": str(folder), "ops": counts})
        return
    rows = [(held, f"{count['rows']:,}", f"{count['added']:,}") for held, count in counts.items()]
    print_table([("op", "rows", "new"), *rows], right_aligned=(1, 2))
    print_table([("Store:", str(folder))])


def _defaults(op: str | None, gpu: str | None, timing: str | None) -> dict[str, object]:
    """The options that fill empty cells, checked here so that a bad one is not blamed on every row."""
    from gpucast_data.queries.parsing import KERNEL_OPS
    from gpucast_data.stores.kernel_rows import READINGS

    defaults: dict[str, object] = {}
    if op is not None:
        defaults["op"] = KERNEL_OPS.parse_op(op)
    if gpu is not None:
        defaults["gpu"] = gpu_value(gpu)
        resolve_gpu(defaults["gpu"])
    if timing is not None:
        defaults["timing"] = READINGS["timing"].check(timing)
    return defaults


def _frames(path: Path, defaults: dict[str, object]) -> "Iterator[tuple[str, pd.DataFrame]]":
    from gpucast_data.importers import load_measurements
    from gpucast_data.readers.measurements import read_user_file
    from gpucast_data.stores.measurements import OPS

    if not path.is_dir():
        file = read_user_file(path, defaults)
        print_warnings(file.warnings)
        yield from file.frames.items()
        return
    for name in defaults:
        raise InputError(name, f"--{name} is for a single file. A folder's rows give their own {name}.")
    for op in OPS:
        if len(frame := load_measurements([path], op)):
            yield op, frame


@app.command()
def fetch(
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SOURCE]...", help="aiconfigurator, neusight or pipeweave.  [default: all]"),
    ] = None,
    folder: Annotated[
        Path | None, typer.Option("--out", metavar="FOLDER", help="[default: datasets/ in $GPUCAST_HOME]")
    ] = None,
    base_url: Annotated[
        str | None, typer.Option(metavar="URL", help="A mirror that serves URL/<source>/<upstream path>.")
    ] = None,
) -> None:
    """Download the public measurements, for retraining. Run it again to resume.

    \b
    Example:
      gpucast data fetch
    """
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from gpucast_data.importers import fetch as downloads

    folder = folder or home.datasets_folder()
    digests = downloads.registry(sources or ())
    print(f"Fetching {len(digests)} files.", file=sys.stderr)
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Fetching", total=len(digests))
        downloads.fetch(folder, digests, base_url=base_url, on_file=lambda name: progress.advance(task))
    print_table([(f"{len(digests)} files are in {folder}, each checked against its SHA-256.",)])


@app.command()
def summary(
    paths: DataOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show which ops, GPUs and dtypes the measurements cover.

    \b
    Example:
      gpucast data summary --data runs.csv
    """
    from gpucast_data.importers import default_data_paths
    from gpucast_data.importers.summary import summarise

    paths = paths or default_data_paths()
    if not paths:
        raise GpucastError(
            "There are no measurements yet. Run `gpucast data fetch` or `gpucast data import FILE`, "
            "or give --data PATH."
        )
    found = summarise(paths)
    if as_json:
        print_json(asdict(found))
    else:
        _print_summary(found)


def _print_summary(found: "Summary") -> None:
    rows = [
        (
            entry.op,
            entry.gpu + " (spec sheet)" * entry.custom_gpu,
            *(f"{count:,}" for count in (entry.rows, entry.power_rows, entry.memory_rows)),
            *(",".join(labels) or "-" for labels in (entry.sources, entry.backends, entry.dtypes)),
        )
        for entry in found.coverage
    ]
    header = ("op", "gpu", "rows", "power", "memory", "sources", "backends", "dtypes")
    print_table([header, *rows], right_aligned=(2, 3, 4))
    print(f"\nMeasurements: {found.rows:,}")
    if simulated := sum(entry.simulated_rows for entry in found.coverage):
        print(f"Simulated rows, not counted above: {simulated:,}")
    if disturbed := sum(entry.disturbed_rows for entry in found.coverage):
        print(f"Rows taken while throttled or beside another process, never trained on: {disturbed:,}")
    print(f"Whole jobs under a power limit: {found.power_limit_runs:,}")
    print(f"Whole jobs at a locked clock: {found.clock_runs:,}")
    if found.unmeasured_ops:
        print(f"Not measured: {', '.join(found.unmeasured_ops)}")
