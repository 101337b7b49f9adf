"""``gpucast doctor``: what this node has for measuring, and what it lacks."""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

import typer

from gpucast_collector import devices, nvml
from gpucast_collector.nvml import Sensors
from gpucast_collector.sensor_window import THROTTLED, reason_names
from gpucast_collector.terminal import JsonOption, StoreOption, say
from gpucast_data.gpus import resolve_gpu
from gpucast_data.io import home
from gpucast_data.io.formatting import gib, table_text
from gpucast_data.schema.errors import GpucastError, InputError

_OPTIONAL = {"triton": "tile sweeps", "jax": "StableHLO", "yaml": "YAML sweeps (JSON works)", "ray": "--ray"}


def doctor(folder: StoreOption = None, as_json: JsonOption = False) -> None:
    """Say what this node has for measuring, and what it lacks.

    It only reads. The exit status is 1 if `collect` could not run.

    \b
    Example:
      gpucast doctor
    """
    findings = list(_diagnose(folder or home.store_folder()))
    ready = all(finding.status != "problem" for finding in findings)
    if as_json:
        print(json.dumps({"ready": ready, "findings": [finding._asdict() for finding in findings]}))
    else:
        verdict = "Ready to collect." if ready else "Not ready to collect. Predicting needs none of this."
        say(f"{table_text(findings)}\n\n{verdict}", sys.stdout)
    raise typer.Exit(0 if ready else 1)


class Finding(NamedTuple):
    """A ``problem`` stops `collect`; a ``warning`` narrows what it can record."""

    subject: str
    status: Literal["ok", "warning", "problem"]
    detail: str


def _diagnose(store: Path) -> Iterator[Finding]:
    try:
        newest_cuda = nvml.cuda_driver_version()
        yield Finding("driver", "ok", f"{nvml.driver_version()}, for CUDA up to {newest_cuda}")
    except GpucastError as error:
        yield Finding("driver", "problem", str(error))
    else:
        yield from _gpus()
        yield _pytorch(newest_cuda)
    yield from _packages()
    yield _store(store)


def _gpus() -> Iterator[Finding]:
    try:
        count = nvml.gpu_count()
    except GpucastError as error:
        yield Finding("GPU", "problem", str(error))
        return
    for index in range(count):
        try:
            yield from _gpu(f"GPU {index}", Sensors.at(index))
        except GpucastError as error:
            yield Finding(f"GPU {index}", "warning" if count > 1 else "problem", str(error))


def _gpu(subject: str, sensors: Sensors) -> Iterator[Finding]:
    name = sensors.name()
    try:
        yield Finding(subject, "ok", f"{name}, known as {resolve_gpu(name)[0].name} ({sensors.uuid()})")
    except InputError:
        if name != nvml.UNNAMED:  # `collect` takes the name from CUDA.
            lacked = f"The catalogue lacks {name}. Give `collect` its sheet with --gpu."
            yield Finding(subject, "warning", lacked)
    if sensors.is_mig():
        yield Finding(subject, "warning", "MIG is on. A slice's time and memory are recorded, and no power.")
    memory, others, reasons = sensors.used_memory_bytes(), sensors.process_ids(), sensors.clock_reasons()
    readings = {
        "{:.0f} W": sensors.instant_power_w() or sensors.power_w(),
        "limit {:.0f} W": sensors.power_limit_w(),
        "energy counter at {:,.0f} J": sensors.energy_j(),
        "{:.0f} MHz": sensors.sm_clock_mhz(),
        "{:.0f} C": sensors.temperature_c(),
        "{:.0%} busy": sensors.utilization(),
        "{:,} MiB used": memory and memory >> 20,
    }
    if read := [form.format(value) for form, value in readings.items() if value is not None]:
        yield Finding(subject, "ok", ", ".join(read))
    for reading, cause in sensors.missing.items():
        yield Finding(subject, "warning", f"No reading of {reading}: {cause}.")
    if others:
        yield Finding(subject, "warning", f"Other processes use it ({len(others)}). Rows would be flagged.")
    if throttled := reason_names((reasons or 0) & THROTTLED):
        yield Finding(subject, "warning", f"It is throttled ({', '.join(throttled)}). Rows would be flagged.")


def _pytorch(newest_cuda: str) -> Finding:
    try:
        view = devices.cuda_view()
    except GpucastError as error:
        return Finding("torch", "problem", f"{error} The driver runs CUDA up to {newest_cuda}.")
    seen = ", ".join(f"{index} is GPU-{gpu['uuid']}" for index, gpu in enumerate(view["gpus"]))
    return Finding("torch", "ok", f"Built for CUDA {view['cuda_version']}. For --devices, {seen}.")


def _packages() -> Iterator[Finding]:
    for module, purpose in _OPTIONAL.items():
        if not find_spec(module):
            yield Finding(module, "warning", f"Not installed, so there is no support for {purpose}.")
        elif module == "jax" and not any(find_spec(f"jax_cuda{major}_plugin") for major in (12, 13)):
            yield Finding(module, "warning", 'It has no CUDA plugin. For StableHLO, install "jax[cuda13]".')
        elif module == "triton" and not any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"])):
            yield Finding(module, "warning", "It needs a C compiler to launch a kernel. Install gcc.")
        else:
            yield Finding(module, "ok", "Installed.")


def _store(folder: Path) -> Finding:
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        return Finding("store", "problem", f"{folder} cannot be written. Choose another with --store.")
    return Finding("store", "ok", f"{folder}, with {gib(shutil.disk_usage(nearest).free)} free")
