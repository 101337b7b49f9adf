"""The runtime, power, energy and peak memory of any command, and the job profile made from them."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from statistics import fmean
from typing import TypedDict

from gpucast_collector import nvml
from gpucast_collector.devices import chosen
from gpucast_collector.nvml import GpuLost, NoGpu, Sensors
from gpucast_collector.sensor_window import Window, reason_names
from gpucast_data.schema.errors import InputError, shown
from gpucast_data.workloads.job import WatchedRun

VERSION = 1
NO_MIG = "The driver reads whole boards, so a job on a MIG slice cannot be profiled."


class GpuBefore(TypedDict):
    """A board as it was when the job started."""

    index: int
    name: str
    uuid: str
    mig: bool
    power_limit_w: float | None
    power_before_w: float | None
    memory_before_bytes: int | None
    other_processes: int | None


class WatchedGpu(GpuBefore):
    """With its readings while the job ran. ``memory_bytes`` is the most that was added."""

    used: bool
    power_w: float | None
    peak_power_w: float | None
    power_source: str | None
    energy_j: float | None
    memory_bytes: int | None
    utilization: float | None
    observed_clock_mhz: float | None
    temperature_c: float | None
    clock_reasons: list[str] | None
    missing: dict[str, str]


class JobRecord(TypedDict):
    """What ``gpucast watch`` prints with --json, and appends to --out."""

    version: int
    command: list[str]
    started_at: str
    exit_status: int
    runtime_ms: float
    energy_j: float | None
    driver_version: str
    simulated: bool
    gpus: list[WatchedGpu]


def watched_gpus(indexes: Sequence[int] | None) -> tuple[dict[int, Sensors], list[str]]:
    """By nvidia-smi's numbers, and why any were passed over.

    By default all that can be read: which of them a job will use is not known before it runs.
    """
    gpus, faults = {}, {}
    for index in chosen(indexes, nvml.gpu_count(), "the driver"):
        try:
            _before(index, sensors := Sensors.at(index))
            gpus[index] = sensors
        except (NoGpu, GpuLost) as error:
            faults[index] = error
    if faults and (indexes or not gpus):
        raise next(iter(faults.values()))
    return gpus, [f"GPU {index} is not watched. {error}" for index, error in faults.items()]


def watch(command: Sequence[str], gpus: dict[int, Sensors]) -> JobRecord:
    """Run ``command`` to its end, on this process's own streams. Readings are of whole boards."""
    before = {index: _before(index, sensors) for index, sensors in gpus.items()}
    windows = {index: Window(sensors, power=True) for index, sensors in gpus.items()}
    started_at = datetime.now(UTC).isoformat(timespec="seconds")
    with contextlib.suppress(GpuLost), contextlib.ExitStack() as polling:
        for window in windows.values():
            polling.enter_context(window)
        status, runtime_s = _run(command)
    readings = [_during(gpus[index], windows[index], before[index], runtime_s) for index in gpus]
    # On a shared node, the other boards' energy is not this job's.
    energies = [gpu["energy_j"] for gpu in [gpu for gpu in readings if gpu["used"]] or readings]
    return {
        "version": VERSION,
        "command": list(command),
        "started_at": started_at,
        "exit_status": status,
        "runtime_ms": runtime_s * 1e3,
        "energy_j": None if None in energies else sum(filter(None, energies), 0.0),
        "driver_version": nvml.driver_version(),
        "simulated": nvml.is_stand_in(),
        "gpus": readings,
    }


def _run(command: Sequence[str]) -> tuple[int, float]:
    start = time.monotonic()
    try:
        job = subprocess.Popen(command)
    except OSError as error:
        raise InputError("command", f"Cannot run {shown(command[0])}: {error.strerror}.") from error
    # Ctrl-C reaches the job from the terminal. Either way its readings so far are still reported.
    handlers = {
        signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None),
        signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: os.kill(job.pid, signal.SIGTERM)),
    }
    try:
        status = job.wait()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return 128 - status if status < 0 else status, time.monotonic() - start


def _before(index: int, sensors: Sensors) -> GpuBefore:
    return {
        "index": index,
        "name": sensors.name(),
        "uuid": sensors.uuid(),
        "mig": sensors.is_mig(),
        "power_limit_w": sensors.power_limit_w(),
        "power_before_w": sensors.instant_power_w() or sensors.power_w(),
        "memory_before_bytes": sensors.used_memory_bytes(),
        "other_processes": sensors.process_count(),
    }


def _during(sensors: Sensors, window: Window, before: GpuBefore, runtime_s: float) -> WatchedGpu:
    watts, source = (None, None) if window.lost else window.mean_power()
    peak, held = window.memory_bytes.peak, before["memory_before_bytes"]
    added_bytes = None if peak is None or held is None else max(int(peak - held), 0)
    return {
        **before,
        "used": bool(added_bytes) or (window.processes.peak or 0) > (before["other_processes"] or 0),
        "power_w": watts,
        "peak_power_w": window.sampled_w.peak,
        "power_source": source,
        "energy_j": watts and watts * runtime_s,
        "memory_bytes": added_bytes,
        "utilization": window.utilization.mean,
        "observed_clock_mhz": window.clock_mhz.mean,
        "temperature_c": window.temperature_c.peak,
        "clock_reasons": None if window.reasons is None else reason_names(window.reasons),
        "missing": sensors.missing | window.doubts() | ({"power": str(window.lost)} if window.lost else {}),
    }


def watched_run(record: JobRecord) -> WatchedRun:
    """What a profile holds. The command is left out: it may hold a secret, and profiles are passed around."""
    used = [gpu for gpu in record["gpus"] if gpu["used"]]
    obstacles = {
        "The job failed, so its time is not that of a whole run.": record["exit_status"] != 0,
        "The job was not seen on any GPU.": not used,
        NO_MIG: any(gpu["mig"] for gpu in used),
        "It used GPUs of several kinds. Choose with --devices.": len({gpu["name"] for gpu in used}) > 1,
        "The driver gave no name for the GPU.": any(gpu["name"] == nvml.UNNAMED for gpu in used),
        "The driver gave no reading of memory.": any(gpu["memory_bytes"] is None for gpu in used),
    }
    for sentence, holds in obstacles.items():
        if holds:
            raise InputError("save_profile", sentence)
    return WatchedRun(
        gpu=used[0]["name"],
        gpus=len(used),
        runtime_ms=record["runtime_ms"],
        memory_bytes=max(gpu["memory_bytes"] or 0 for gpu in used),
        power_w=_mean([gpu["power_w"] for gpu in used]) or None,
        utilization=_mean([gpu["utilization"] for gpu in used]),
        power_limit_w=_mean([gpu["power_limit_w"] for gpu in used]) or None,
        shared=any(gpu["other_processes"] for gpu in used),
        simulated=record["simulated"],
    )


def _mean(readings: Sequence[float | None]) -> float | None:
    return None if None in readings else fmean(reading or 0 for reading in readings)
