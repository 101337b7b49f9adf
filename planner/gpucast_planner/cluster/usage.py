"""DCGM's samples joined to the jobs: which GPUs were allocated, to whom, and which of those stood idle."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpucast_data.io.periods import HOUR_S
from gpucast_data.readers.cluster.dcgm import GpuSamples
from gpucast_data.readers.cluster.gpu_types import short_host
from gpucast_data.readers.cluster.history import JobHistory, hit_limit
from gpucast_data.readers.cluster.metrics import is_gap
from gpucast_data.readers.cluster.reading import Cluster
from gpucast_data.schema.notices import Notice
from gpucast_models.stats.arrays import Floats
from gpucast_planner.cluster.placement import placements

IDLE_UTILISATION, IDLE_S = 0.05, 600
FAILED_STATES, INTERRUPTED_STATES = ("failed", "out_of_memory"), ("node_fail", "preempted", "requeued")
# A process's CUDA context alone takes more than this.
_IN_USE_MIB = 100
_ZONES_S = range(-24 * 1800, 29 * 1800, 1800)
_ZONE_SAMPLES = 20_000
# More seconds than any time has, so that hosts can share one axis.
_HOST_STRIDE_S = 2.0**34


@dataclass(frozen=True)
class JoinedSamples:
    rows: pd.DataFrame
    """Those of ``GpuSamples``, with ``gpu``, ``place`` (a host at one time), ``is_allocated``, ``is_idle``
    and ``spell`` (an unbroken use of one GPU). ``row`` is its job's in the history, or -1 where that is in
    doubt. ``kept`` is the chance that its job was not lost, and ``singles`` the host's one-GPU jobs that were
    not."""
    notices: list[Notice]
    knows_allocations: bool
    """If not, only a GPU with memory in use counts as allocated."""


def job_usage(cluster: Cluster) -> pd.DataFrame:
    """On the jobs' index: ``utilisation``, ``tensor_active``, ``dram_active``, ``power_w`` of each GPU, and
    ``peak_memory_mib``. NaN for a job that the exporter does not name and that was never alone on a node."""
    means, index = ["utilisation", "tensor_active", "dram_active", "power_w"], cluster.jobs().jobs.index
    if not cluster.gpu_samples:
        return pd.DataFrame(np.nan, index, [*means, "peak_memory_mib"])
    by_job = joined_samples(cluster.gpu_samples, cluster.history).rows.groupby("row")
    return by_job[means].mean().assign(peak_memory_mib=by_job.memory_mib.max()).reindex(index)


def joined_samples(samples: GpuSamples, history: JobHistory | None) -> JoinedSamples:
    host_codes, hosts = pd.factorize(pd.Series([short_host(device.host) for device in samples.devices]))
    rows = samples.rows.assign(
        gpu=samples.gpu_of_each_row(),
        host=host_codes[samples.rows.device],
        is_used=(samples.rows.memory_mib > _IN_USE_MIB) | (samples.rows.utilisation >= IDLE_UTILISATION),
    )
    rows["place"] = rows.groupby(["host", "tick"]).ngroup()
    rows = _with_spells(rows, samples.spacing_s).assign(row=-1, kept=1.0, singles=np.inf)
    rows["is_allocated"] = is_named = rows.holder > 0
    notices: list[Notice] = []
    has_names = bool(is_named.any())
    if has_names:
        rows.loc[is_named & (rows.groupby(["holder", "tick"]).holder.transform("size") > 1), "singles"] = 0
    if history and has_names:
        rows = _by_name(rows, samples, history)
    elif history and (by_time := _by_time(rows, list(hosts), history, notices)) is not None:
        return JoinedSamples(by_time, notices, knows_allocations=True)
    return JoinedSamples(rows.assign(is_allocated=rows.is_allocated | rows.is_used), notices, has_names)


def _is_lost(jobs: pd.DataFrame) -> Floats:
    return np.array(hit_limit(jobs) | jobs.state.isin([*FAILED_STATES, *INTERRUPTED_STATES]), float)


def _with_spells(rows: pd.DataFrame, spacing_s: float) -> pd.DataFrame:
    """The rows are in order of device and time. A short pause, as between two batches, is not idleness."""
    is_new = (
        (rows.device.diff() != 0)
        | (rows.holder.diff() != 0)
        | is_gap(rows.time_s.diff().to_numpy(), spacing_s)
    )
    is_quiet = rows.utilisation < IDLE_UTILISATION
    lull = (is_new | (is_quiet != is_quiet.shift())).cumsum().to_numpy()
    is_brief = np.bincount(lull)[lull] * spacing_s < IDLE_S
    spell = (is_new | (rows.is_used != rows.is_used.shift())).cumsum()
    # A GPU that was quiet for all the time that it was watched is idle, however short that was.
    is_whole = np.bincount(lull)[lull] == np.bincount(rows.device)[rows.device]
    return rows.assign(is_idle=is_quiet & (is_whole | ~is_brief), spell=spell)


def _by_name(rows: pd.DataFrame, samples: GpuSamples, history: JobHistory) -> pd.DataFrame:
    """A requeued job's samples go to its last run."""
    last_runs = history.jobs.job.drop_duplicates(keep="last")
    places = pd.Index(last_runs).get_indexer(pd.Index(samples.holders))
    row = np.where(places >= 0, last_runs.index[places], -1)[rows.holder]
    return rows.assign(row=row, kept=np.where(row >= 0, 1 - _is_lost(history.jobs)[row], 1))


class _Allocations:
    """Sums over the runs that are on a host at a time."""

    def __init__(self, placed: pd.DataFrame) -> None:
        keys = np.concatenate(
            [placed.host * _HOST_STRIDE_S + placed[name] for name in ("start_s", "until_s")]
        )
        self._order = np.argsort(keys, kind="stable")
        self._keys = keys[self._order]

    def totals(self, amounts: "Floats | pd.Series[float]") -> Floats:
        return np.concatenate([[0], np.concatenate([amounts, -amounts])[self._order].cumsum()]).round(6)

    def at(self, places: pd.DataFrame, ahead_s: float) -> "np.typing.NDArray[np.intp]":
        """Where to read the totals, for a history whose clock is ahead of UTC."""
        return np.searchsorted(
            self._keys, (places.host * _HOST_STRIDE_S + places.time_s).to_numpy() + ahead_s, "right"
        )


def _by_time(
    rows: pd.DataFrame, hosts: list[str], history: JobHistory, notices: list[Notice]
) -> pd.DataFrame | None:
    """Slurm says how many of a node's GPUs were allocated, but not which: the busiest are taken."""
    placed = placements(history, hosts)
    places = rows.groupby("place").agg(
        host=("host", "first"), time_s=("time_s", "min"), used=("is_used", "sum")
    )
    allocations, ahead_s = _Allocations(placed), 0.0
    allocated = allocations.totals(placed.gpus)
    if history.is_local and len(places) > 1:
        some = places[:: 1 + len(places) // _ZONE_SAMPLES]
        misfits = {it: np.abs(allocated[allocations.at(some, it)] - some.used).mean() for it in _ZONES_S}
        best_s = min(misfits, key=lambda zone_s: (misfits[zone_s], abs(zone_s)))
        ahead_s = float(best_s) if misfits[best_s] < 0.9 * misfits[0] else 0
    is_covered = (places.time_s + ahead_s).between(placed.start_s.min(), history.now_s).to_numpy()
    if not is_covered.any():
        cause = "has no job on the metrics' nodes" if placed.empty else "does not cover the metrics' times"
        notices.append(Notice("metrics_unmatched", f"The job history {cause}, so the two were not joined."))
        return None
    if history.is_local:
        text = (
            f"The history's times have no zone. They fit the metrics as UTC{ahead_s / HOUR_S:+g}: "
            "set timezone if that is wrong."
        )
        notices.append(Notice("time_assumed", text))
    rows = rows[is_covered[rows.place]]
    at = allocations.at(places, ahead_s)[rows.place]
    jobs, is_kept = history.jobs, 1 - _is_lost(history.jobs)[placed.row]
    busiest = rows.sort_values(["is_idle", "utilisation", "memory_mib"], ascending=[True, False, False])
    is_allocated = busiest.groupby("place").cumcount().reindex(rows.index) + 0.5 < allocated[at]
    is_alone = allocations.totals(np.ones(len(placed)))[at] == 1
    return rows.assign(
        is_allocated=is_allocated,
        row=np.where(is_allocated & is_alone, allocations.totals(placed.row.astype(float))[at], -1).astype(
            int
        ),
        kept=allocations.totals(placed.gpus * is_kept)[at] / np.where(allocated[at] > 0, allocated[at], 1),
        singles=allocations.totals((jobs.gpus.to_numpy()[placed.row] == 1) * is_kept)[at],
    )
