"""Each kind of waste, with its dollars a month and what to do about it.

An allocated hour is counted once: as lost if its job was, else as idle, else as oversized. A free hour is
down or stranded.
"""

from collections.abc import Collection, Mapping

import pandas as pd

from gpucast_data.io.formatting import counted, duration, first_few
from gpucast_data.io.periods import HOURS_A_MONTH
from gpucast_data.readers.cluster.history import hit_limit
from gpucast_data.readers.cluster.reading import Cluster
from gpucast_planner.cluster.fragmentation import stranded_gpus
from gpucast_planner.cluster.report_types import Waste, WasteKind
from gpucast_planner.cluster.smaller_gpus import MOST_SLOWDOWN, smaller_gpus
from gpucast_planner.cluster.spending import GpuRates, Period, known
from gpucast_planner.cluster.usage import (
    FAILED_STATES,
    IDLE_S,
    IDLE_UTILISATION,
    INTERRUPTED_STATES,
    JoinedSamples,
)

_WHAT_TO_DO: dict[WasteKind, str] = {
    "idle": "End jobs whose GPUs have been idle for an hour, give interactive sessions a short limit, and "
    "prepare data in jobs that hold no GPU.",
    "oversized": (
        "Split some cards into MIG slices, or send these jobs to the cheaper GPU. Time one job first."
    ),
    "failures": (
        "Try each job briefly on one GPU before the long run, and check its memory with `gpucast predict`."
    ),
    "time_limits": "Save a checkpoint before the limit (in Slurm, --signal=USR1@300 with --requeue), and ask "
    "for the limit that `gpucast cluster backtest` suggests.",
    "interruptions": "Save checkpoints more often, and take nodes that fail again and again out of service.",
    "fragmentation": "Pack small jobs together: give them nodes of their own, "
    "or set Slurm's pack_serial_at_end "
    "or Kubernetes' MostAllocated scoring.",
    "down": "Repair these nodes, or return them to service.",
}
_NO_METRICS = "It takes dcgm-exporter's metrics, with {}."


def _waste(kind: WasteKind, hours: float, usd: float, finding: str) -> Waste:
    return Waste(
        kind=kind,
        gpu_hours_per_month=float(hours),
        usd_per_month=known(usd) if hours else 0.0,
        finding=finding,
        what_to_do=_WHAT_TO_DO[kind] if hours else "",
    )


def _unknown(kind: WasteKind, why: str) -> Waste:
    return Waste(kind=kind, gpu_hours_per_month=None, usd_per_month=None, finding=why, what_to_do="")


def _standing(kind: WasteKind, gpus: Mapping[str, float], rates: GpuRates, finding: str) -> Waste:
    """For a mean number of GPUs of each type."""
    usd = pd.Series([count * rates.usd(name) for name, count in gpus.items() if count], dtype=float).sum(
        min_count=1
    )
    return _waste(kind, sum(gpus.values()) * HOURS_A_MONTH, usd * HOURS_A_MONTH, finding)


def _mostly(hours: "pd.Series[float]", jobs: pd.DataFrame) -> str:
    """A sentence that names where to begin. ``hours`` has the jobs' index."""
    for column in ("account", "user"):
        sums = hours.groupby(jobs[column], observed=True).sum().drop("", errors="ignore")
        if (largest := sums[sums > 0].nlargest(3)).any():
            return f" The most is in the {column}{'s' * (len(largest) > 1)} {first_few(largest.index)}."
    return ""


def lost_work(runs: pd.DataFrame | None, period: Period | None) -> list[Waste]:
    kinds: tuple[WasteKind, ...] = ("failures", "time_limits", "interruptions")
    if runs is None or not period or runs.state.isin(["unknown", "running"]).all():
        return [_unknown(kind, "It takes a job history that says how jobs ended.") for kind in kinds]
    is_cut = hit_limit(runs)
    ends = {
        "failed or ran out of memory": runs.state.isin(FAILED_STATES) & ~is_cut,
        "reached the time limit": is_cut,
        "were preempted, requeued or on a node that failed": runs.state.isin(INTERRUPTED_STATES) & ~is_cut,
    }
    found = []
    for kind, (how, is_lost) in zip(kinds, ends.items(), strict=True):
        hours = runs.in_period[is_lost]
        share = hours.sum() / (runs.in_period.sum() or 1)
        finding = f"{len(hours):,} of {counted(len(runs), 'run')} {how}, with {share:.1%} of the GPU-hours."
        usd = (hours * runs.usd[is_lost]).sum(min_count=1)
        found.append(
            _waste(
                kind,
                hours.sum() / period.months,
                usd / period.months,
                finding + _mostly(hours, runs[is_lost]),
            )
        )
    return found


def underuse(
    cluster: Cluster, joined: JoinedSamples | None, types: Collection[str], rates: GpuRates
) -> list[Waste]:
    """The mean over the times that were sampled. ``types`` are the GPUs that work could move to."""
    if not joined or joined.rows.utilisation.isna().all():
        return [_unknown(kind, _NO_METRICS.format("DCGM_FI_DEV_GPU_UTIL")) for kind in ("idle", "oversized")]
    rows = joined.rows
    ticks = rows.tick.nunique()
    idle = rows.kept * (rows.is_allocated & rows.is_idle)
    lasting = f" for {duration(IDLE_S)} or more" * (ticks > 1)
    finding = (
        f"{idle.sum() / ticks:,.1f} of {rows.is_allocated.sum() / ticks:,.1f} allocated GPUs"
        f"{', on average,' * (ticks > 1)} were under {IDLE_UTILISATION:.0%} busy{lasting}."
    )
    if cluster.history:
        finding += _mostly(idle.groupby(rows.row).sum(), cluster.history.jobs)
    by_type = idle.groupby(rows.gpu, observed=True).sum() / ticks
    found = [_standing("idle", {str(name): gpus for name, gpus in by_type.items()}, rates, finding)]
    if rows.memory_mib.isna().all() or ticks == 1:
        return [*found, _unknown("oversized", _NO_METRICS.format("DCGM_FI_DEV_FB_USED over time"))]
    fitting = smaller_gpus(rows, types, rates)
    # On a shared node, no more can fit than it has one-GPU jobs, or GPUs that are not yet counted.
    room = (rows.kept * rows.is_allocated - idle).groupby(rows.place).sum().reindex(fitting.place).to_numpy()
    crowd = fitting.groupby("place").place.transform("size")
    gpus = (fitting.singles.clip(upper=room) / crowd).clip(upper=fitting.kept > 0) / ticks
    usd = (gpus * fitting.saved * fitting.gpu.map(rates.usd).astype(float)).sum(min_count=1)
    targets = first_few(gpus.groupby(fitting.smaller).sum().nlargest(3).index)
    finding = (
        f"{gpus.sum():,.1f} GPUs, on average, "
        f"did work that would fit {targets or 'a slice or a cheaper GPU'}, "
        f"at most {MOST_SLOWDOWN - 1:.0%} slower. The dollars are the saving."
    )
    return [*found, _waste("oversized", gpus.sum() * HOURS_A_MONTH, usd * HOURS_A_MONTH, finding)]


def unusable(cluster: Cluster, period: Period | None, rates: GpuRates) -> list[Waste]:
    history, inventory = cluster.history, cluster.inventory
    stranded = None
    if history and history.has_waits and inventory and period:
        stranded = stranded_gpus(history, inventory, period)
    if stranded is None:
        found = _unknown("fragmentation", "It takes the nodes, and a history with each job's wait and nodes.")
    else:
        finding = (
            f"{sum(stranded.values()):,.1f} GPUs, on average, stood free on partly used nodes while a job "
            "waited that they would have held side by side."
        )
        found = _standing("fragmentation", stranded, rates, finding)
    if not inventory:
        return [found, _unknown("down", "It takes the nodes.")]
    down: dict[str, float] = {}
    for node in inventory.nodes:  # One that is draining still runs its jobs.
        down[node.gpu] = down.get(node.gpu, 0) + min(
            node.down_gpus, max(node.gpus - (node.allocated_gpus or 0), 0)
        )
    finding = f"{sum(down.values()):,.0f} GPUs take no work now. The dollars are for a month of that."
    return [found, _standing("down", down, rates, finding)]
