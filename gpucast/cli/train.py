"""``gpucast train``."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpucast.cli import observed
from gpucast.cli.bundle_out import BundleOut, OverwriteOption
from gpucast.cli.options import DataOption
from gpucast.cli.output import print_table, print_warnings, progress_on_stderr
from gpucast_data.io.formatting import percent
from gpucast_data.schema.errors import GpucastError, InputError

if TYPE_CHECKING:
    from gpucast_data.stores.runs import Run
    from gpucast_models.bundle.storage import Bundle
    from gpucast_models.mlops.logging_runs import Destination

TrackingUriOption = Annotated[
    str | None,
    typer.Option(
        metavar="URI",
        help="An MLflow server or database.  [default: $MLFLOW_TRACKING_URI, else SQLite in $GPUCAST_HOME]",
    ),
]


def train(
    paths: DataOption = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="The bundle's folder.  [default: a new one in $GPUCAST_HOME/bundles]"
        ),
    ] = None,
    overwrite: OverwriteOption = False,
    ops: Annotated[
        list[str] | None,
        typer.Option(
            "--op", metavar="OP", help="Train only this op or part. Repeat it for several.  [default: all]"
        ),
    ] = None,
    sample: Annotated[float, typer.Option(metavar="F", help="Train on this seeded share of the data.")] = 1.0,
    base: Annotated[
        str | None,
        typer.Option(
            "--model",
            metavar="BASE",
            help="The bundle that supplies whatever is not trained.  [default: the shipped bundle]",
        ),
    ] = None,
    tracking_uri: TrackingUriOption = None,
    no_mlflow: Annotated[bool, typer.Option("--no-mlflow", help="Only save the bundle.")] = False,
    name: Annotated[
        str, typer.Option("--name", metavar="NAME", help="The registered model, and its experiment.")
    ] = "gpucast",
    observations: observed.ObservationsOption = False,
    observations_url: observed.ObservationsUrlOption = None,
    days: observed.DaysOption = None,
) -> None:
    """Train a bundle on measurements, log it to MLflow and register it.

    \b
    Examples:
      gpucast data fetch && gpucast train
      gpucast train --data gemms.csv --op gemm --out my-bundle
      gpucast train --observations --model models:/gpucast@champion
    """
    from gpucast_data.io.extras import require
    from gpucast_models.loading import find_bundle
    from gpucast_models.mlops.logging_runs import check_model_name
    from gpucast_models.mlops.tracking_store import pointed_at

    require(["xgboost", "sklearn", "scipy", *["mlflow", "matplotlib"] * (not no_mlflow)], "train", "Training")
    from gpucast_models.learning.train import parse_ops

    if not 0 < sample <= 1:
        raise InputError("sample", f"--sample must be above 0 and at most 1, got {sample:g}.")
    check_model_name(name)
    ops = parse_ops(ops) if ops else None
    runs = []
    if observed.uses_observations(observations, observations_url, days):
        runs = observed.runs_to_learn(observations_url, days, ops)
    paths = _checked_data(paths, needed=not runs)
    target = BundleOut.named(out, name, overwrite)
    with pointed_at(tracking_uri):
        base_bundle = find_bundle(base)
    target.check(base_bundle)
    destination = None if no_mlflow else _destination(tracking_uri, name)

    bundle = target.save(_trained(base_bundle, paths, runs, sample, ops), base_bundle)
    _print_summary(bundle)
    print_table([(f"Saved bundle {bundle.version} in {target.folder}",)])
    if destination:
        _log(destination, target.folder)


def _trained(
    base: "Bundle", paths: list[Path], runs: list["Run"], sample: float, ops: list[str] | None
) -> "Bundle":
    from gpucast_models.learning import train as pipeline
    from gpucast_models.mlops import observed_runs

    bundle = untaught = replace(base, provenance={"rows": {}})
    with (
        observed.kernels_as_data(observed.observed_kernels(runs)) as kernels,
        progress_on_stderr() as progress,
    ):
        if data := paths + kernels:
            bundle = pipeline.train(data, base=base, sample=sample, ops=ops, progress=progress)
    bundle, warnings = observed_runs.with_workloads(bundle, runs)
    print_warnings(warnings)
    if bundle is untaught:
        raise GpucastError("No observation can be learned from, so nothing was written.")
    return observed_runs.with_lineage(bundle, base, paths)


def _checked_data(paths: list[Path] | None, *, needed: bool) -> list[Path]:
    from gpucast_data.importers.datasets import default_data_paths, find_datasets

    paths = paths or default_data_paths()
    if not find_datasets(paths) and needed:
        raise GpucastError(
            "There are no measurements to train on. Run `gpucast data fetch` or `gpucast data import FILE`, "
            "or give --data PATH."
        )
    return paths


def _destination(tracking_uri: str | None, name: str) -> "Destination":
    from gpucast_models.mlops.logging_runs import prepare_destination
    from gpucast_models.mlops.tracking_store import Store

    try:
        return prepare_destination(Store.named(tracking_uri), name)
    except GpucastError as error:
        raise GpucastError(
            f"{error}\nTo train without it, give another --tracking-uri, or --no-mlflow."
        ) from error


def _log(destination: "Destination", out: Path) -> None:
    from gpucast_models.mlops.logging_runs import log_bundle

    try:
        run = log_bundle(destination, out)
    except GpucastError as error:
        raise GpucastError(f"{error}\nThe bundle is saved, and works with --model {out}") from error
    print_table([(f"Logged run {run.run_id} to {destination.store}",), (f"Registered {run.model_uri}",)])


def _print_summary(bundle: "Bundle") -> None:
    from gpucast_models.mlops.report.content import Report

    def counts(part: str) -> dict[str, str]:
        return {name: f"{count:,}" for name, count in bundle.provenance.get(part, {}).items() if count}

    headline = {name: percent(value) for name, value in bundle.scores.get("headline", {}).items()}
    _print_block("Trained on", "rows", counts("rows"))
    _print_block("Dropped", "rows", counts("dropped"))
    _print_block("Held-out scores", "", headline)
    print(Report.of_training(bundle).note, end="\n\n")
    if carried_over := bundle.provenance.get("carried_over"):
        print_table([("Carried over",), *((f"  {sentence}",) for sentence in carried_over)])
        print()


def _print_block(title: str, unit: str, values: Mapping[str, str]) -> None:
    if values:
        print_table([(title, unit), *((f"  {name}", value) for name, value in values.items())], (1,))
        print()
