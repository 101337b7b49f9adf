"""What jobs used and how long they waited: GPU-hours, dollars and kWh, by any grouping."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpucast_data.gpus import Gpu
from gpucast_data.io.formatting import iso_time
from gpucast_data.io.periods import DAY_S, HOUR_S, HOURS_A_MONTH, WEEK_S
from gpucast_data.readers.cluster.history import JobHistory
from gpucast_data.readers.cluster.inventory import Node, known_gpu
from gpucast_data.readers.cluster.job_rows import from_local
from gpucast_data.readers.prices import Prices
from gpucast_models.stats.arrays import Floats
from gpucast_planner.cluster.report_types import GpuUse, WaitsOfSize

USUAL_SHARE_OF_LIMIT = 2 / 3
_FIRST_MONDAY_S = 4 * DAY_S
# Fewer ends than this do not show where an export begins.
_ENOUGH_ENDS = 20


def share_of_card(gpu: Gpu) -> float:
    """A MIG slice takes up the larger of its shares of the SMs and of the memory."""
    card = known_gpu(gpu.parent) if gpu.parent else None
    return max(gpu.sms / card.sms, gpu.memory_mib / card.memory_mib) if card else 1


class GpuRates:
    """What an hour of each type of GPU costs and draws, by its name. NaN where that is not known."""

    def __init__(self, prices: Prices, nodes: Iterable[Node], measured_w: Mapping[str, float]) -> None:
        self.prices, self.measured_w = prices, measured_w
        labelled = pd.DataFrame([(it.gpu, it.usd_per_gpu_hour) for it in nodes], columns=["gpu", "usd"])
        self.labelled_usd: dict[str, float] = labelled.dropna().groupby("gpu").usd.mean().to_dict()  # type: ignore[assignment]

    def usd(self, name: str) -> float:
        if name in self.labelled_usd or not (gpu := known_gpu(name)):
            return self.labelled_usd.get(name, np.nan)
        if price := self.prices.of(gpu):
            return price.usd_per_gpu_hour
        return self.usd(gpu.parent) * share_of_card(gpu) if gpu.parent else np.nan

    def kw(self, name: str) -> float:
        if name in self.measured_w or not (gpu := known_gpu(name)):
            return self.measured_w.get(name, np.nan) / 1000
        card = known_gpu(gpu.parent or gpu.name) or gpu
        return USUAL_SHARE_OF_LIMIT * card.limit_w * share_of_card(gpu) / 1000


@dataclass(frozen=True)
class Period:
    start_s: float
    end_s: float

    @property
    def hours(self) -> float:
        return max(self.end_s - self.start_s, 1) / HOUR_S

    @property
    def months(self) -> float:
        return self.hours / HOURS_A_MONTH


def period_of(history: JobHistory) -> Period:
    """The time in which the history has every job.

    sacct also lists the jobs that were already running when its range began, without their neighbours that
    had ended. Such a lead-in shows as a long time in which nothing ends.
    """
    jobs = history.jobs
    first_s = float(np.nanmin(jobs.start_s.to_numpy(), initial=history.now_s))
    ends_s = jobs.end_s.dropna()
    if history.source != "table" and len(ends_s) >= _ENOUGH_ENDS:
        usual_gap_s, ran_s = (ends_s.max() - ends_s.min()) / len(ends_s), jobs.end_s - jobs.start_s
        if ends_s.min() - first_s > max(_ENOUGH_ENDS * usual_gap_s, 4 * ran_s.median()):
            first_s = float(ends_s.min())
    return Period(first_s, history.now_s)


def priced_runs(history: JobHistory, period: Period, rates: GpuRates) -> pd.DataFrame:
    """The runs that held GPUs. They gain ``until_s``, ``held`` GPUs, ``gpu_hours``, those of them that are
    ``in_period``, and each hour's ``usd`` and ``kw``."""
    runs = history.gpu_runs()
    until_s, held = runs.end_s.fillna(history.now_s), runs.gpus * runs.gpu_share

    def of_gpu(rate: Callable[[str], float]) -> Floats:
        return np.array([rate(name) for name in runs.gpu.cat.categories], float)[runs.gpu.cat.codes]

    return runs.assign(
        until_s=until_s,
        held=held,
        gpu_hours=held * (until_s - runs.start_s) / HOUR_S,
        in_period=held * (until_s - runs.start_s.clip(lower=period.start_s)).clip(lower=0) / HOUR_S,
        usd=of_gpu(rates.usd),
        kw=of_gpu(rates.kw),
    )


def known(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def use_by(runs: pd.DataFrame, column: str) -> list[GpuUse]:
    """The largest first. Empty if the history does not have the column."""
    parts = pd.DataFrame(
        {
            "jobs": 1,
            "hours": runs.gpu_hours,
            "usd": runs.gpu_hours * runs.usd,
            "kwh": runs.gpu_hours * runs.kw,
        }
    )
    sums = parts.groupby(runs[column], observed=True).sum(min_count=1).sort_values("hours", ascending=False)
    return [
        GpuUse(name=name or "unknown", jobs=int(jobs), gpu_hours=hours, usd=known(usd), kwh=known(kwh))
        for name, jobs, hours, usd, kwh in sums.itertuples()
        if name or len(sums) > 1 or column == "gpu"
    ]


def use_by_week(runs: pd.DataFrame, timezone: str | None) -> list[GpuUse]:
    """A run's hours are shared among the weeks that it spans."""
    if runs.empty:
        return []
    first, last = (
        (time_s - _FIRST_MONDAY_S) // WEEK_S for time_s in (runs.start_s.min(), runs.until_s.max())
    )
    mondays_s = _FIRST_MONDAY_S + WEEK_S * np.arange(first - 1, last + 3)
    edges_s = from_local(mondays_s, timezone) if timezone else mondays_s
    marks = [
        (times_s, np.searchsorted(edges_s, times_s, "right"))
        for times_s in (runs.start_s.to_numpy(), runs.until_s.to_numpy())
    ]

    def weekly(per_hour: "pd.Series[float]") -> Floats:
        """What has accrued by each edge if no run ended, less what would have accrued since each did."""
        weights, accrued = per_hour.fillna(0).to_numpy(), []
        for times_s, places in marks:
            total = np.bincount(places, weights, len(edges_s)).cumsum()
            moment = np.bincount(places, weights * (times_s - edges_s[0]), len(edges_s)).cumsum()
            accrued.append(total * (edges_s - edges_s[0]) - moment)
        amounts: Floats = np.diff(accrued[0] - accrued[1]).clip(0) / HOUR_S
        return np.round(amounts, 6) if per_hour.notna().any() else amounts * np.nan

    started = np.bincount(marks[0][1] - 1, minlength=len(edges_s) - 1)
    hours, usd, kwh = weekly(runs.held), weekly(runs.held * runs.usd), weekly(runs.held * runs.kw)
    used = np.flatnonzero((started > 0) | (hours > 1e-3))
    return [
        GpuUse(
            name=iso_time(mondays_s[at])[:10],
            jobs=int(started[at]),
            gpu_hours=float(hours[at]),
            usd=known(usd[at]),
            kwh=known(kwh[at]),
        )
        for at in range(used[0], used[-1] + 1)
    ]


def waits_by_size(history: JobHistory) -> list[WaitsOfSize]:
    """From when a job could have started, so without its holds and dependencies."""
    jobs = history.jobs
    is_counted = (jobs.gpus > 0) & (jobs.start_s.notna() | (jobs.state == "pending")) & history.has_waits
    waits_s = (jobs.start_s - jobs.eligible_s)[is_counted]
    rows = []
    for doublings, own_s in waits_s.groupby(np.ceil(np.log2(jobs.gpus[is_counted])).astype(int)):
        most = 2 ** int(str(doublings))
        median_s, p90_s = own_s.quantile([0.5, 0.9])
        rows.append(
            WaitsOfSize(
                gpus=f"{most // 2 + 1}-{most}" if most > 2 else str(most),
                jobs=int(own_s.count()),
                median_s=known(median_s),
                p90_s=known(p90_s),
                mean_s=known(own_s.mean()),
                still_waiting=int(own_s.isna().sum()),
            )
        )
    return rows
