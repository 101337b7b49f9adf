"""``gpucast cluster report``: what a cluster has, what it was used for, and what was wasted."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from gpucast_data.io.formatting import counted, duration, first_few, iso_time
from gpucast_data.io.periods import DAY_S, HOUR_S, WEEK_S
from gpucast_data.readers.cluster.dcgm import GpuSamples
from gpucast_data.readers.cluster.exports import how_to_export
from gpucast_data.readers.cluster.inventory import known_gpu
from gpucast_data.readers.cluster.reading import Cluster
from gpucast_data.readers.prices import Prices, shipped_prices
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.notices import Notice, warned
from gpucast_planner.cluster import waste
from gpucast_planner.cluster.report_types import ClusterReport, DownNode, MeasuredGpus, OwnedGpus
from gpucast_planner.cluster.spending import (
    USUAL_SHARE_OF_LIMIT,
    GpuRates,
    Period,
    known,
    period_of,
    priced_runs,
    use_by,
    use_by_week,
    waits_by_size,
)
from gpucast_planner.cluster.usage import JoinedSamples, joined_samples

# Fewer samples than this do not tell what a type of GPU usually draws.
_ENOUGH_POWER_SAMPLES = 30


def cluster_report(cluster: Cluster, prices: Prices) -> ClusterReport:
    history, inventory, samples = cluster.history, cluster.inventory, cluster.gpu_samples
    if not (history or inventory or samples):
        message = f"A report needs jobs, nodes or dcgm-exporter's metrics. {how_to_export('jobs')}"
        raise InputError("jobs", message, "missing_field")
    nodes = inventory.nodes if inventory else ()
    joined = joined_samples(samples, history) if samples else None
    rates = GpuRates(prices, nodes, _measured_w(joined))
    period = period_of(history) if history else None
    runs = priced_runs(history, period, rates) if history and period else None
    owned = _owned(cluster, runs, period, rates)
    by_gpu = [] if runs is None else use_by(runs, "gpu")
    types = list(dict.fromkeys([*(row["gpu"] for row in owned), *(row["name"] for row in by_gpu)]))
    on_offer = [*types, *(() if prices is shipped_prices() else prices.by_gpu)]
    wastes = [
        *waste.underuse(cluster, joined, on_offer, rates),
        *waste.lost_work(runs, period),
        *waste.unusable(cluster, period, rates),
    ]
    wastes.sort(
        key=lambda it: (
            -(it["usd_per_month"] or 0),
            -(it["gpu_hours_per_month"] or 0),
            it["gpu_hours_per_month"] is None,
        )
    )
    is_priced = any(not np.isnan(rates.usd(name)) for name in types)
    priced = [usd for it in wastes if is_priced and (usd := it["usd_per_month"]) is not None]
    notices = [
        *cluster.notices,
        *(joined.notices if joined else ()),
        *_doubts(cluster, owned, period, types, rates),
    ]
    return ClusterReport(
        period_start=iso_time(period.start_s) if period else None,
        period_end=iso_time(period.end_s) if period else None,
        jobs=int((history.jobs.gpus > 0).sum()) if history else None,
        bad_rows=history.bad_rows if history else 0,
        gpus=sum(row["gpus"] for row in owned) if owned else None,
        down_gpus=sum(node.down_gpus for node in nodes) if inventory else None,
        gpu_hours=None if runs is None else float(runs.gpu_hours.sum()),
        usd=None if runs is None else _total(runs.gpu_hours * runs.usd),
        kwh=None if runs is None else _total(runs.gpu_hours * runs.kw),
        usd_per_month=_total(runs.in_period * runs.usd / period.months)
        if runs is not None and period
        else None,
        waste_usd_per_month=sum(priced) if priced else None,
        waste=wastes,
        inventory=owned,
        down=[
            DownNode(
                node=it.name,
                gpu=it.gpu or "unknown",
                down_gpus=it.down_gpus,
                reason=_reason(it.reason, cluster),
            )
            for it in nodes
            if it.down_gpus
        ],
        by_gpu=by_gpu,
        by_queue=[] if runs is None else use_by(runs, "queue"),
        by_account=[] if runs is None else use_by(runs, "account"),
        by_user=[] if runs is None else use_by(runs, "user"),
        by_week=[] if runs is None else use_by_week(runs, cluster.options.timezone),
        waits=waits_by_size(history) if history else [],
        measured=_measured(samples) if samples else [],
        cannot_show=[
            *(
                f"The waste '{it['kind']}'. {it['finding']}"
                for it in wastes
                if it["gpu_hours_per_month"] is None
            ),
            *_cannot_show(cluster, joined),
        ],
        assumptions=list(_assumptions(cluster, period, types, rates)),
        **warned(notices),
    )


def _total(amounts: "pd.Series[float]") -> float | None:
    return known(amounts.sum(min_count=1))


def _reason(text: str, cluster: Cluster) -> str:
    """An administrator's words, after Slurm's state, may name a user."""
    return text.partition(":")[0] if cluster.options.hide_names else text


def _measured_w(joined: JoinedSamples | None) -> dict[str, float]:
    if not joined or joined.rows.tick.nunique() == 1:
        return {}
    by_type = joined.rows[joined.rows.is_allocated].groupby("gpu", observed=True).power_w
    return {str(name): own.mean() for name, own in by_type if own.count() >= _ENOUGH_POWER_SAMPLES}


def _owned(
    cluster: Cluster, runs: pd.DataFrame | None, period: Period | None, rates: GpuRates
) -> list[OwnedGpus]:
    """Without a list of nodes, the GPUs that DCGM saw."""
    if cluster.inventory:
        listed = [(it.gpu, it.name, it.gpus, it.down_gpus) for it in cluster.inventory.nodes]
    else:
        listed = [
            (it.gpu, it.host, 1, 0) for it in (cluster.gpu_samples.devices if cluster.gpu_samples else ())
        ]
    held = (
        None if runs is None or not cluster.inventory else runs.groupby("gpu", observed=True).in_period.sum()
    )
    rows = [
        OwnedGpus(
            gpu=str(gpu) or "unknown",
            nodes=own.node.nunique(),
            gpus=int(own.gpus.sum()),
            down_gpus=int(own.down.sum()) if cluster.inventory else None,
            usd_per_gpu_hour=known(rates.usd(str(gpu))),
            allocated_share=float(held.get(gpu, 0) / own.gpus.sum() / period.hours)
            if held is not None and period and (not gpu or not held.get("", 0))
            else None,
        )
        for gpu, own in pd.DataFrame(listed, columns=["gpu", "node", "gpus", "down"]).groupby("gpu")
    ]
    return sorted(rows, key=lambda row: -row["gpus"])


def _measured(samples: GpuSamples) -> list[MeasuredGpus]:
    types = samples.gpu_of_each_row()
    return [
        MeasuredGpus(
            gpu=str(gpu) or "unknown",
            gpus=own.device.nunique(),
            utilisation=known(own.utilisation.mean()),
            power_w=known(own.power_w.mean()),
            kwh=_total(own.power_w * samples.spacing_s / HOUR_S / 1000),
        )
        for gpu, own in samples.rows.groupby(types, observed=True)
    ]


def _doubts(
    cluster: Cluster, owned: list[OwnedGpus], period: Period | None, types: list[str], rates: GpuRates
) -> Iterator[Notice]:
    gpus = [gpu for gpu in map(known_gpu, types) if gpu]
    yield from rates.prices.notices_for([known_gpu(gpu.parent or gpu.name) or gpu for gpu in gpus])
    if unpriced := [gpu.name for gpu in gpus if np.isnan(rates.usd(gpu.name))]:
        text = f"No price is known for {first_few(unpriced)}, so its hours are in no dollars. Give prices."
        yield Notice("no_price", text)
    if period and period.hours * HOUR_S < WEEK_S:
        text = f"The history covers only {duration(period.hours * HOUR_S)}, so its months are rough."
        yield Notice("short_history", text)
    if over := [row["gpu"] for row in owned if (row["allocated_share"] or 0) > 1.001]:
        text = (
            f"Jobs held more {first_few(over)} than the nodes have. Some nodes are missing, "
            "or jobs share GPUs."
        )
        yield Notice("over_allocated", text)
    if samples := cluster.gpu_samples:
        ticks = samples.rows.tick
        if np.isnan(samples.spacing_s):
            text = "The metrics are snapshots, so a GPU that is counted as idle may only have paused."
            yield Notice("metrics_snapshot", f"{text} Give a day or more of them.")
        elif (sampled_s := ticks.nunique() * samples.spacing_s) < DAY_S:
            yield Notice(
                "short_history", f"The metrics cover only {duration(sampled_s)}, so their months are rough."
            )
        if (share := len(ticks) / len(samples.devices) / (ticks.max() - ticks.min() + 1)) < 0.95:
            text = (
                "The metrics have gaps, which count for nothing: "
                f"{1 - share:.0%} of the GPUs' time has no sample."
            )
            yield Notice("metrics_gap", text)


def _cannot_show(cluster: Cluster, joined: JoinedSamples | None) -> Iterator[str]:
    history, inventory, samples = cluster.history, cluster.inventory, cluster.gpu_samples
    if not history:
        yield "Use, costs and waits. They take a job history."
    else:
        yield "Whether a job that failed or was cut had saved a checkpoint. All of its hours count as lost."
        yield "Whether a cancelled job's work was of use. None of it counts as lost."
        yield (
            "Why a job waited: for GPUs, a reservation or a limit on its user."
            if history.has_waits
            else "Waits. They take the times of both submission and start."
        )
    if inventory and history:
        yield (
            "Which nodes there were, or were down, earlier in the period. The list of nodes is of one moment."
        )
    if joined and not joined.knows_allocations:
        yield "GPUs that were allocated and never touched. Only those with memory in use count as allocated."
    if (
        samples
        and inventory
        and (unseen := sum(node.gpus for node in inventory.nodes) - len(samples.devices)) > 0
    ):
        yield f"Idle time on the {counted(unseen, 'GPU')} that the metrics lack."
    if samples:
        yield "Whether a busy GPU did useful work. It counts as busy while any kernel runs."


def _assumptions(cluster: Cluster, period: Period | None, types: list[str], rates: GpuRates) -> Iterator[str]:
    used = [
        price
        for gpu in map(known_gpu, types)
        if gpu and (price := rates.prices.of(known_gpu(gpu.parent or "") or gpu))
    ]
    sources = [*["the nodes' labels"] * bool(rates.labelled_usd), *(price.source for price in used)]
    if sources:
        yield (
            f"Dollars are GPU-hours at a price of renting ({first_few(sources, 3)}). "
            "Give prices for your own costs."
        )
    if not (period and cluster.history):
        return
    if rates.measured_w:
        yield f"An allocated {first_few(rates.measured_w)} draws the mean that DCGM measured."
    if unmeasured := [name for name in types if name not in rates.measured_w and known_gpu(name)]:
        yield (
            f"An allocated {first_few(unmeasured)} draws {USUAL_SHARE_OF_LIMIT:.0%} of its limit, "
            "which is a guess."
        )
    yield "kWh are those of the GPUs that jobs held, without hosts, cooling or free GPUs."
    if period.start_s > cluster.history.jobs.start_s.min():
        yield (
            f"The export seems to begin at {iso_time(period.start_s)}, when its first job ends. "
            "Earlier hours "
            "are in the totals, and not in the months or shares."
        )
