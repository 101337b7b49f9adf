"""``gpucast calibrate``."""

import csv
import json
import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpucast.cli import observed
from gpucast.cli.bundle_out import BundleOut, OverwriteOption
from gpucast.cli.options import JsonOption, ModelOption
from gpucast.cli.output import print_json, print_table, print_warnings
from gpucast.cli.row_options import refuse_row_options, with_row_options
from gpucast_data.schema.errors import GpucastError, InputError
from gpucast_data.schema.notices import Notice, warned

if TYPE_CHECKING:
    from gpucast_models.bundle.storage import Bundle
    from gpucast_models.stats.improvements import CalibrationReport

_USUAL_COUNT = 10


def _option(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help)


@with_row_options
def calibrate(
    given: Mapping[str, Any],
    paths: Annotated[
        list[Path] | None,
        _option(
            "FILE", "CSV, JSON, Parquet, a benchmark's result or a store. Repeat it for several.", "--from"
        ),
    ] = None,
    out: Annotated[
        Path | None,
        _option("DIR", "The bundle to write or add to.  [default: a new one in $GPUCAST_HOME/bundles]"),
    ] = None,
    overwrite: OverwriteOption = False,
    listing: Annotated[
        bool, typer.Option("--list", help="Print the shapes to measure, as a CSV to fill in, and stop.")
    ] = False,
    count: Annotated[int | None, _option("N", f"How many shapes to pick.  [default: {_USUAL_COUNT}]")] = None,
    devices: Annotated[
        str | None, _option("LIST", "GPUs to measure on: 0,1 or 0-3 or all.  [default: 0]")
    ] = None,
    observations: observed.ObservationsOption = False,
    observations_url: observed.ObservationsUrlOption = None,
    days: observed.DaysOption = None,
    model: ModelOption = None,
    no_mlflow: Annotated[bool, typer.Option("--no-mlflow", help="Do not log it to MLflow.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Learn a GPU from a few measurements, and write a new bundle.

    With no --from, it picks the most informative shapes, by default of bf16 GEMMs, and measures them on this
    node's GPU. With --from, --op, --gpu and the like fill in what the rows leave empty. With --observations,
    --op and --gpu choose among them.

    \b
    Examples:
      gpucast calibrate --out my-gpu
      gpucast calibrate --list --gpu l40s > shapes.csv
      gpucast calibrate --from shapes.csv --out my-gpu
      gpucast calibrate --observations --model models:/gpucast@champion --out next --overwrite
    """
    from gpucast_models.loading import find_bundle

    observations = observed.uses_observations(observations, observations_url, days)
    if observations:
        _refuse(
            "--observations", list=listing or None, count=count, devices=devices, **{"from": paths or None}
        )
        refuse_row_options(given, "--observations", "op", "gpu")
    elif paths:
        _refuse("--from", list=listing or None, count=count, devices=devices)
    else:
        refuse_row_options(given, "shapes that are picked for you", "op", "gpu", "dtype", "backend")
    count = _USUAL_COUNT if count is None else count
    if listing:
        _refuse("--list", out=out, devices=devices)
        _list_shapes(find_bundle(model), {"op": "gemm", **given}, count, as_json)
        return

    from gpucast_data.readers.measurements import read_measured
    from gpucast_models.learning import calibrate as calibrating
    from gpucast_models.workloads.registry import MEASURED_OPS

    target = BundleOut.named(out, "calibrated", overwrite)
    adds = model is None and target.holds_one_to_keep()
    bundle = find_bundle(target.folder if adds else model)
    target.check(bundle)
    if observations:
        from gpucast_models.mlops.observed_runs import measured_of

        ops = [given["op"]] if "op" in given else None
        measured = measured_of(observed.runs_to_learn(observations_url, days, ops, given.get("gpu")), bundle)
    elif paths:
        measured = read_measured(paths, given, MEASURED_OPS)
    else:
        from gpucast.cli.calibrate_measure import measure_shapes

        measured = measure_shapes(bundle, given, count, devices)
    calibrated, report = calibrating.calibrate(bundle, measured)
    if not report.improvements:
        raise GpucastError(
            "\n  ".join(["No row can be learned from, so nothing was written.", *report.warnings])
        )
    if adds:
        text = f"This adds to the bundle in {out}. To start afresh, give --overwrite."
        report.warnings.append(Notice("added_to_bundle", text))
    saved = target.save(calibrated, bundle)
    run_id = None if no_mlflow else _logged(saved, bundle, report)
    _print_report(saved.version, target.folder, report, run_id, as_json)


def _logged(saved: "Bundle", base: "Bundle", report: "CalibrationReport") -> str | None:
    """The id of its MLflow run, if there is one. The bundle is saved by now, so a failure only warns."""
    from gpucast_models.mlops.logging_runs import log_calibration

    try:
        return log_calibration(saved, base.version, report.improvements)
    except (GpucastError, OSError) as error:
        report.warnings.append(
            Notice("not_logged", f"The bundle was saved, but not logged to MLflow. {error}")
        )
        return None


def _refuse(reason: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise InputError(name, f"--{name} does not go with {reason}.")


def _list_shapes(bundle: "Bundle", query: Mapping[str, object], count: int, as_json: bool) -> None:
    from gpucast_data.queries.parsing import parse_gpu
    from gpucast_models.kernels.calibration.planning import shapes_to_measure

    if "gpu" not in query:
        raise InputError("gpu", "--list needs --gpu: a name from `gpucast gpus`, or a spec sheet.")
    gpu, _ = parse_gpu(query["gpu"])
    shapes = shapes_to_measure(bundle, {"op": None, "gpu": None, "dtype": "bf16", **query}, count)
    if as_json:
        for shape in shapes:
            print_json(shape | {"runtime_ms": None, "power_w": None})
        return
    named = {"gpu": None, "gpu_spec": json.dumps(query["gpu"])} if gpu.custom else {"gpu": gpu.name}
    table = csv.DictWriter(sys.stdout, [*shapes[0] | named, "runtime_ms", "power_w"], lineterminator="\n")
    table.writeheader()
    table.writerows(shape | named for shape in shapes)


def _print_report(
    version: str, out: Path, report: "CalibrationReport", run_id: str | None, as_json: bool
) -> None:
    if as_json:
        answer = {"bundle": str(out), "model_version": version, "run_id": run_id}
        print_json(
            {**answer, "improvements": list(map(asdict, report.improvements)), **warned(report.warnings)}
        )
        return
    print_warnings(report.warnings)
    rows = [
        (
            one.subject,
            one.reading,
            f"{one.runs:,}",
            f"{one.before:.1%}",
            "n/a" if one.after is None else f"{one.after:.1%}",
        )
        for one in report.improvements
    ]
    print_table(
        [("calibrated", "reading", "rows", "error before", "after, cross-validated"), *rows], (2, 3, 4)
    )
    print()
    print_table([(f"Saved bundle {version}. To use it, give any command: --model {out}",)])
    if run_id:
        print(f"Logged to MLflow as run {run_id}.")
