"""The options and reading that the commands which use the observation store share."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpucast.cli.output import print_warning, print_warnings
from gpucast_data.schema.errors import InputError

if TYPE_CHECKING:
    from gpucast_data.readers.measurements import Measured
    from gpucast_data.stores.runs import Run

ObservationsOption = Annotated[
    bool, typer.Option("--observations", help="Learn from the service's observations, bar the held-out ones.")
]
ObservationsUrlOption = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        help="The observation store.  [default: $GPUCAST_OBSERVATIONS_URL, else SQLite in $GPUCAST_HOME]",
    ),
]
DaysOption = Annotated[
    float | None,
    typer.Option(metavar="N", help="Only the observations of the last N days.  [default: all]"),
]


def uses_observations(flag: bool, url: str | None, days: float | None) -> bool:
    return flag or url is not None or days is not None


def observed_runs(
    url: str | None, days: float | None, *, held_out: bool, as_asked: bool = False
) -> list["Run"]:
    from gpucast_data.stores.observations.database import Database
    from gpucast_data.stores.observations.store import MOST_QUERIES, read_runs

    if days is not None and not 0 < days < float("inf"):
        raise InputError("days", f"--days must be a number above 0, got {days:g}.")
    with closing(Database(url or os.environ.get("GPUCAST_OBSERVATIONS_URL"))) as database:
        runs = read_runs(database, held_out=held_out, days=days, as_asked=as_asked)
    if len(runs) == MOST_QUERIES:
        print_warning(f"Only the newest {MOST_QUERIES:,} observed queries are used.")
    return runs


def runs_to_learn(
    url: str | None, days: float | None, ops: list[str] | None, gpu: object = None
) -> list["Run"]:
    from gpucast_data.queries.parsing import parse_gpu

    runs = [run for run in observed_runs(url, days, held_out=False) if not ops or run.query["op"] in ops]
    if gpu is not None:
        name = parse_gpu(gpu)[0].name
        runs = [run for run in runs if parse_gpu(run.query["gpu"])[0].name == name]
    if not runs:
        raise InputError(
            "observations", "No observation is left to learn from, after the held-out ones and your options."
        )
    return runs


def observed_kernels(runs: list["Run"]) -> "Measured":
    from gpucast_models.mlops.observed_runs import measured_of

    measured = measured_of(runs, None)
    print_warnings(measured.warnings)
    return measured


@contextmanager
def kernels_as_data(measured: "Measured") -> Iterator[list[Path]]:
    """What to add to --data for the kernels that were measured: a store that lasts for the block, if any."""
    from gpucast_data.stores import parquet_store

    with tempfile.TemporaryDirectory(prefix="gpucast-") as scratch:
        for op, frame in measured.frames.items():
            parquet_store.add(Path(scratch), op, frame)
        yield [Path(scratch)] if measured.frames else []
