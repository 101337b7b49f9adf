"""dcgm-exporter's metrics as one table: a row for each GPU at each time."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from gpucast_data.readers.cluster.metrics import Metrics, Series, usual_spacing_s
from gpucast_data.readers.cluster.prometheus import Exporter

_UTILISATION, _ENGINE_ACTIVE = "DCGM_FI_DEV_GPU_UTIL", "DCGM_FI_PROF_GR_ENGINE_ACTIVE"
_POWER, _MEMORY = "DCGM_FI_DEV_POWER_USAGE", "DCGM_FI_DEV_FB_USED"
# Each column's metrics, the best first, with the value that stands for 1 and the most that is a reading.
# DCGM writes huge numbers for what it cannot read, and a MIG slice has no GPU_UTIL.
_COLUMNS = {
    "utilisation": ((_UTILISATION, 100, 1), (_ENGINE_ACTIVE, 1, 1)),
    "sm_active": (("DCGM_FI_PROF_SM_ACTIVE", 1, 1),),
    "tensor_active": (("DCGM_FI_PROF_PIPE_TENSOR_ACTIVE", 1, 1),),
    "dram_active": (("DCGM_FI_PROF_DRAM_ACTIVE", 1, 1),),
    "memory_mib": ((_MEMORY, 1, 2**21),),
    "power_w": ((_POWER, 1, 5000),),
}
DCGM_EXPORTER = Exporter(
    signs=(_POWER, _UTILISATION, _ENGINE_ACTIVE),
    samples=1_000_000,
    means=tuple(name for column in _COLUMNS.values() for name, _, _ in column if name != _MEMORY),
    peaks=(_MEMORY,),
)
DCGM_HOLDERS = Exporter(signs=(_MEMORY,), samples=50_000, peaks=(_MEMORY,))
# Scrapes often fall on round times, and one that is a moment early must keep its tick.
_TICK_OFFSET = 0.383
_EXPORTERS_POD = re.compile(r"dcgm|gpu-metrics")


class Device(NamedTuple):
    host: str
    gpu: str
    """As the driver names it, with a slice's profile."""
    board: str
    slice: str


@dataclass(frozen=True)
class GpuSamples:
    rows: pd.DataFrame
    """``device`` and ``holder`` are places in those lists. Then ``time_s``, the ``tick`` that counts scrapes,
    and a column for each reading. Shares run from 0 to 1, and a slice's power is its share of the board's."""
    devices: list[Device]
    holders: list[str]
    """The jobs that the exporter names: pods as ``namespace/name``, or Slurm's ids. The first is empty."""
    spacing_s: float
    """The time that a row stands for, so gaps count for nothing. NaN for snapshots."""

    def gpu_of_each_row(self) -> "pd.Series[str]":
        types = pd.Categorical([device.gpu for device in self.devices])
        return pd.Series(types.take(self.rows.device.to_numpy()), self.rows.index)


def gpu_samples(metrics: Metrics) -> GpuSamples | None:
    found = {name: metrics.named(name) for column in _COLUMNS.values() for name, _, _ in column}
    if not (every := [one for series in found.values() for one in series]):
        return None
    spacing_s = usual_spacing_s(every)
    devices: dict[Device, int] = {}
    holders = {"": 0}

    def table(series: list[Series], unit: float, most: float) -> pd.DataFrame:
        lengths = [len(one.values) for one in series]
        values = np.concatenate([one.values for one in series]) / unit
        rows = pd.DataFrame(
            {
                "device": np.repeat(
                    [devices.setdefault(_device(it.labels), len(devices)) for it in series], lengths
                ),
                "holder": np.repeat(
                    [holders.setdefault(_holder(it.labels), len(holders)) for it in series], lengths
                ),
                "tick": np.concatenate([_ticks(one, spacing_s) for one in series]),
                "time_s": np.concatenate([one.times_s for one in series]),
                "value": values,
            }
        )[(values >= 0) & (values <= most * 1.01)]
        # A GPU has two series while it changes hands, or if it is shared or scraped twice.
        return rows.groupby(["device", "tick"]).agg({"holder": "max", "time_s": "min", "value": "mean"})

    rows = None
    for column, sources in _COLUMNS.items():
        for name, unit, most in filter(lambda source: found[source[0]], sources):
            more = table(found[name], unit, most).rename(columns={"value": column})
            rows = more if rows is None else rows.combine_first(more)
    if rows is None or rows.empty:
        return None
    rows = rows.reindex(columns=["holder", "time_s", *_COLUMNS]).astype({"holder": "int64"}).reset_index()
    boards = pd.factorize(pd.Series([(it.host, it.board) for it in devices]))[0][rows.device]
    rows["power_w"] /= rows.groupby([boards, rows.tick]).power_w.transform("count")
    return GpuSamples(rows, list(devices), list(holders), spacing_s)


def _ticks(series: Series, spacing_s: float) -> "np.typing.NDArray[np.int64]":
    """Samples of one scrape share a tick, though their metrics were saved a moment apart."""
    if np.isnan(spacing_s) or np.isnan(series.times_s[0]):
        return np.arange(len(series.values))
    return np.floor(series.times_s / spacing_s + _TICK_OFFSET).astype(np.int64)


def _device(labels: Mapping[str, str]) -> Device:
    names = ("Hostname", "hostname", "node", "kubernetes_node", "instance")
    host = re.sub(r":\d+$", "", next(filter(None, map(labels.get, names)), ""))
    gpu = " ".join(filter(None, (labels.get("modelName"), labels.get("GPU_I_PROFILE"))))
    return Device(host, gpu, labels.get("UUID") or labels.get("gpu", ""), labels.get("GPU_I_ID", ""))


def _holder(labels: Mapping[str, str]) -> str:
    """Prometheus labels every series with the exporter's own pod, and renames the workload's labels."""
    prefix = "exported_" if "exported_pod" in labels else ""
    pod = labels.get(f"{prefix}pod", "")
    if not pod or (not prefix and _EXPORTERS_POD.search(pod)):
        return labels.get("hpc_job", "")
    return f"{labels.get(f'{prefix}namespace', 'default')}/{pod}"
