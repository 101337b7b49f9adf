"""``gpucast watch``."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpucast_collector.terminal import device_indexes, say
from gpucast_data.io.formatting import MIB, table_text
from gpucast_data.io.outputs import check_output, check_replaceable, write_output
from gpucast_data.schema.errors import InputError

if TYPE_CHECKING:
    from gpucast_collector.watching import JobRecord

_SHORTEST_MS = 2000
_LONGEST_RECORD_BYTES = 2**22


def watch(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The job to run.")],
    devices: Annotated[
        str, typer.Option(metavar="LIST", help="The GPUs to read, as nvidia-smi numbers them.")
    ] = "all",
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Add the record to this file, as a line of JSON.")
    ] = None,
    save_profile: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a job profile here, for rank, slurm and pods.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the record after the job's output.")] = False,
) -> None:
    """Run a job, and report its runtime, power, energy and peak GPU memory.

    The report goes to stderr, and the exit status is the job's.

    \b
    Example:
      gpucast watch --out jobs.jsonl -- python train.py --epochs 1
    """
    from gpucast_collector import watching

    gpus, passed_over = watching.watched_gpus(device_indexes(devices))
    for warning in passed_over:
        say(f"Warning: {warning}")
    # Better to fail now than after the job.
    if save_profile:
        if all(sensors.is_mig() for sensors in gpus.values()):
            raise InputError("save_profile", watching.NO_MIG)
        check_output(save_profile, "save_profile", [out, *command])
        _check_writable(save_profile)
    if out:
        _check_records(out)
    _append(out, "")
    record = watching.watch(command, gpus)
    if as_json:
        print(json.dumps(record))
    else:
        _report(record)
    for warning in _warnings(record):
        say(f"Warning: {warning}")
    _append(out, json.dumps(record) + "\n")
    if save_profile:
        _save_profile(record, save_profile)
    raise typer.Exit(record["exit_status"])


def _check_writable(path: Path) -> None:
    """It leaves an earlier profile as it is, in case the job fails."""
    from gpucast_data.workloads.job import FORMAT

    check_replaceable(path, "save_profile", FORMAT)
    place = path if os.access(path, os.F_OK) else f"{path.parent}/."
    if os.access(f"{path}/.", os.F_OK) or not os.access(place, os.W_OK):
        raise InputError("save_profile", f"Cannot write {path}. Name a file in a folder that you can write.")


def _check_records(path: Path) -> None:
    """A line of JSON would damage any other file, such as the job's script or a profile."""
    with suppress(OSError):  # Appending reports what is wrong.
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as file:
                first = file.readline(_LONGEST_RECORD_BYTES)
            if b'"exit_status"' not in first:
                raise InputError("out", f"{path} exists and holds no records of jobs. Name another --out.")


def _save_profile(record: "JobRecord", path: Path) -> None:
    from gpucast_collector.watching import watched_run
    from gpucast_data.workloads.job import FORMAT, job_text, watched_job

    try:
        text = job_text(watched_job(watched_run(record)))
    except InputError as error:
        say(f"Warning: No profile was saved. {error}")
        return
    try:
        write_output(path, text.encode(), "save_profile", FORMAT)
    except InputError as error:
        say(f"Warning: {error} The profile is:\n{text}")


def _append(path: Path | None, text: str) -> None:
    try:
        if path:
            with path.open("a", encoding="utf-8") as file:
                file.write(text)
    except OSError as error:
        raise InputError("out", f"Cannot write {path}: {error.strerror}.") from error


def _report(record: "JobRecord") -> None:
    def cell(reading: float | None, form: str) -> str:
        return "-" if reading is None else form.format(reading)

    rows = [
        (
            f"{gpu['index']} {gpu['name']}",
            cell(gpu["power_w"], "{:,.0f} W"),
            cell(gpu["peak_power_w"], "{:,.0f} W"),
            cell(gpu["energy_j"], "{:,.1f} J"),
            cell(gpu["memory_bytes"] and gpu["memory_bytes"] / MIB, "{:,.0f} MiB"),
            cell(gpu["utilization"], "{:.0%}"),
        )
        for gpu in record["gpus"]
    ]
    energy = "" if record["energy_j"] is None else f" and took {record['energy_j']:,.1f} J"
    say(table_text([("GPU", "mean power", "peak power", "energy", "peak memory", "busy"), *rows]))
    say(f"The job ran for {record['runtime_ms'] / 1e3:,.2f} s{energy}. Exit status {record['exit_status']}.")


def _warnings(record: "JobRecord") -> list[str]:
    warnings = ["The readings are simulated."] * record["simulated"]
    if record["runtime_ms"] < _SHORTEST_MS:
        warnings.append("The job is too short for the power sensor. Repeat it for 2 s or more.")
    if not any(gpu["used"] for gpu in record["gpus"]):
        warnings.append("The job was not seen on any GPU. The energy is that of all the boards read.")
    for gpu in record["gpus"]:
        if gpu["other_processes"] or gpu["mig"]:
            warnings.append(f"GPU {gpu['index']} is shared, and its readings are of the whole board.")
        warnings += [f"GPU {gpu['index']} gave no {name}: {cause}." for name, cause in gpu["missing"].items()]
    return warnings
