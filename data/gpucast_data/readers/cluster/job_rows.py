"""From a job history's cells, as text, to checked rows. Every format passes through here."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpucast_data.io.dates import SERIAL_DAYS, DateColumn
from gpucast_data.io.formatting import counted, first_few
from gpucast_data.io.periods import DAY_S, HOUR_S
from gpucast_data.io.record_batches import Batch
from gpucast_data.readers.cluster import job_columns as columns
from gpucast_data.readers.cluster.bad_rows import BadRows
from gpucast_data.readers.cluster.exports import how_to_export
from gpucast_data.readers.cluster.gres import gpus_by_type, nodes_in
from gpucast_data.readers.cluster.history import STATES, JobHistory
from gpucast_data.readers.cluster.job_columns import Floats
from gpucast_data.schema.errors import InputError, shown
from gpucast_data.schema.notices import Notice
from gpucast_data.workloads.cluster import USUAL_NODE

MAX_JOBS = 10_000_000
MAX_GPUS_OF_A_JOB = 1_000_000
_TIMES = ("submit", "eligible", "start", "end")
_RESOURCES = ("alloc_tres", "alloc_gres", "req_tres", "req_gres")
_LABELS = ("user", "account", "queue", "qos", "name")
_NEVER = ("-1", "-1.0", "0000-00-00 00:00:00")
_DATE_BATCH_ROWS = 50_000
# A spreadsheet's day for 1970.
_SERIAL_1970 = 25_569


@dataclass(kw_only=True)
class JobCells:
    """What a format's reader gives. A batch's cells are under the roles of ``job_columns``."""

    source: str
    batches: Iterable[Batch]
    bad: BadRows
    roles: Mapping[str, str] | None = None
    """The heading of each role, in a format whose columns vary."""
    limit_unit_s: int | None = None
    """None if the column's name does not say."""
    separator: str = ","
    notices: list[Notice] = field(default_factory=list)


def records_batch(records: Sequence[tuple[int, Mapping[str, object]]]) -> Batch:
    """Numbered records, which all have the same roles, as text."""
    cells = {
        role: pa.array(
            [None if (it := one[role]) in (None, "") else str(it) for _, one in records], pa.string()
        )
        for role in (records[0][1] if records else ())
    }
    return Batch(np.array([number for number, _ in records], np.int32), cells)


def history_of(given: JobCells, timezone: str | None, gpus_per_node: int | None) -> JobHistory:
    rows = _JobRows(given)
    times, is_local = rows.times(timezone)
    jobs = pd.DataFrame(
        {
            "job": rows.ids(),
            "line": rows.lines,
            **{role: columns.categories(rows.cells(role)) for role in _LABELS},
            "node_list": columns.categories(columns.without_blanks(rows.cells("node_list"))),
            "state": rows.states(times),
            **{f"{role}_s": times[role] for role in _TIMES},
            **rows.sizes(gpus_per_node),
            "gpu_share": 1.0,
            "limit_s": rows.limits_s(times["end"] - times["start"]),
            "priority": columns.numbers(rows.cells("priority"), given.separator),
        }
    )
    has_request = rows.is_good.copy()
    rows.check_times(jobs)
    if not rows.is_good.any():
        raise _no_jobs(given.bad)
    # Only a running job's elapsed time shows when the file was written.
    latest = (times["submit"], times["start"], times["end"], times["start"] + rows.elapsed_s)
    now_s = float(np.nanmax(np.fmax.reduce(latest)[rows.is_good]))
    is_runaway = (jobs.state == "running") & (now_s - jobs.start_s > jobs.limit_s + DAY_S)
    rows.refuse(is_runaway, "no end, over a day past the time limit")
    if not rows.is_good.any():
        raise _no_jobs(given.bad)
    has_request &= jobs.submit_s.between(jobs.submit_s[rows.is_good].min(), now_s + DAY_S).to_numpy()
    sizes = {"gpus": "int64", "nodes": "int64"}
    requests = jobs[has_request & ~rows.is_good].astype(sizes).assign(start_s=np.nan, end_s=np.nan)
    jobs = _each_run_once(jobs[rows.is_good].astype(sizes), given.notices)
    if not jobs.gpus.any():
        text = "No job in the history has a GPU. Slurm records them only with AccountingStorageTRES=gres/gpu."
        given.notices.append(Notice("no_gpu_jobs", text))
    jobs = jobs.sort_values("submit_s", kind="stable", ignore_index=True)
    notices = (*given.bad.notices(), *given.notices)
    return JobHistory(jobs, now_s, given.source, is_local, len(given.bad), notices, requests)


def _no_jobs(bad: BadRows) -> InputError:
    causes = " ".join(["The history has no job that can be read.", *bad.notices()])
    return InputError("jobs", f"{causes} {how_to_export('jobs')}", "unreadable_file")


def _each_run_once(jobs: pd.DataFrame, notices: list[Notice]) -> pd.DataFrame:
    """Exports that overlap list a run twice, perhaps once before it started or ended."""
    twice = jobs[jobs.job.duplicated(keep=False)].sort_values(["end_s", "start_s"], kind="stable")
    is_earlier_view = twice.state.eq("pending") & twice.duplicated(["job", "submit_s"])
    repeats = twice.index[twice.duplicated(["job", "submit_s", "start_s"]) | is_earlier_view]
    if len(repeats):
        text = f"The history repeats {counted(len(repeats), 'row')}. Each run of a job was counted once."
        notices.append(Notice("rows_repeated", text))
    return jobs.drop(repeats)


class _JobRows:
    def __init__(self, given: JobCells) -> None:
        self._given, batches, count = given, [], 0
        for batch in given.batches:
            batches.append(batch)
            if (count := count + len(batch.rows)) > MAX_JOBS:
                raise InputError("jobs", f"The history has over {MAX_JOBS:,} jobs. Give a part.", "too_large")
        if not count:
            raise _no_jobs(given.bad)
        batches = [batch for batch in batches if len(batch.rows)]
        self._cells = {
            role: pa.concat_arrays([batch.cells.pop(role) for batch in batches])
            for role in [*batches[0].cells]
        }
        is_filled = np.any([np.array(cells.is_valid()) for cells in self._cells.values()], axis=0)
        self.lines = np.concatenate([batch.rows for batch in batches])
        self.is_good: NDArray[np.bool_] = is_filled
        self.elapsed_s = self._numbers("elapsed")

    def cells(self, role: str) -> pa.Array:
        return self._cells[role] if role in self._cells else pa.nulls(len(self.lines), pa.string())

    def refuse(self, is_bad: "NDArray[np.bool_] | pd.Series[bool]", fault: str) -> None:
        is_new = np.asarray(is_bad) & self.is_good
        self._given.bad.add(self.lines[is_new].tolist(), fault)
        self.is_good &= ~is_new

    def ids(self) -> "pd.Series[str]":
        numbered = pa.array(np.arange(1, len(self.lines) + 1)).cast(pa.string())
        return pd.Series(pd.arrays.ArrowStringArray(pc.coalesce(self.cells("job"), numbered)), dtype="str")

    def times(self, timezone: str | None) -> tuple[dict[str, Floats], bool]:
        """All columns are read together, as any of them may show whether the day or the month is first."""
        cells = columns.without_blanks(pa.concat_arrays([self.cells(role) for role in _TIMES]))
        cells = pc.if_else(pc.is_in(cells, pa.array(_NEVER)), None, cells)
        seconds, is_local = np.full(len(cells), np.nan), False
        is_number = np.array(
            pc.match_substring_regex(cells, r"^[\d,' ]+([.,]\d+)?(?:[eE]\+?\d+)?$").fill_null(False)
        )
        is_date = np.array(cells.is_valid()) & ~is_number
        if is_date.any():
            seconds[is_date], is_local = self._dates(cells.filter(is_date), np.tile(self.lines, 4)[is_date])
        if is_number.any():
            values = columns.numbers(cells.filter(is_number), self._given.separator)
            seconds[is_number], is_serial = _unix_seconds(values)
            is_local, is_date = is_local or is_serial, is_date | (is_number & is_serial)
        if is_local and timezone:
            seconds[is_date], is_local = from_local(seconds[is_date], timezone), False
        is_unread = np.array(cells.is_valid()) & np.isnan(seconds)
        if np.nanmax(seconds, initial=0) > 1e9:  # Then 0 stands for never.
            seconds[np.abs(seconds) < DAY_S] = np.nan
        times = dict(zip(_TIMES, seconds.reshape(4, -1), strict=True))
        for role, unread in zip(_TIMES, is_unread.reshape(4, -1), strict=True):
            self.refuse(unread, f"a time under {role} that cannot be read")
        self._complete(times)
        return times, is_local

    def _dates(self, cells: pa.Array, lines: NDArray[np.int32]) -> tuple[Floats, bool]:
        dates = DateColumn("submit, start or end", self._given.bad.place.capitalize(), skips_bad=True)
        for at in range(0, len(cells), _DATE_BATCH_ROWS):
            dates.add(cells[at : at + _DATE_BATCH_ROWS], lines[at : at + _DATE_BATCH_ROWS])
        seconds, form = dates.read()
        return seconds, form == "local"

    def _complete(self, times: dict[str, Floats]) -> None:
        """Fill in the times that follow from the others."""
        has = self._cells.__contains__
        if not has("start"):
            waits_s = self._numbers("wait") if has("wait") else 0
            ended = has("end") and has("elapsed")
            times["start"] = times["end"] - self.elapsed_s if ended else times["submit"] + waits_s
        if not has("submit") or not (has("start") or has("wait") or (has("end") and has("elapsed"))):
            text = "The history lacks when jobs were submitted or when they started, so it shows no waits."
            self._given.notices.append(Notice("no_waits", text))
        if not has("submit"):
            times["submit"] = np.fmin(times["start"], times["end"])
        by_elapsed = times["start"] + self.elapsed_s
        # Local times gain or lose an hour twice a year, and elapsed times do not.
        is_shifted = np.abs(times["end"] - by_elapsed) == HOUR_S
        times["end"] = np.where(is_shifted | (not has("end")), by_elapsed, times["end"])
        # Older releases of Slurm give a job that was cancelled in the queue a start.
        was_unplaced = pc.equal(self.cells("node_list"), "None assigned").fill_null(False)
        times["start"] = np.where(was_unplaced, np.nan, times["start"])

    def states(self, times: dict[str, Floats]) -> "pd.Categorical[str]":
        """Also clears the times that a job which still waits or runs cannot have."""
        found, places = columns.each_distinct(
            self.cells("state"), lambda text: (text, columns.state_of(text))
        )
        if strange := [shown(text) for text, state in found if text and not state]:
            text = f"The state {first_few(strange, 5)} is not known, so its jobs are not counted as lost."
            self._given.notices.append(Notice("state_unknown", text))
        codes = np.array([STATES.index(state or "unknown") for _, state in found])[places]
        running, pending, unknown = map(STATES.index, ("running", "pending", "unknown"))
        is_open = (codes == unknown) & np.isnan(times["end"])
        codes[is_open] = np.where(np.isnan(times["start"]), pending, running)[is_open]
        times["start"][codes == pending] = np.nan
        times["end"][(codes == running) | (codes == pending)] = np.nan
        return pd.Categorical.from_codes(codes, pd.Index(STATES))

    def sizes(self, gpus_per_node: int | None) -> "dict[str, Floats | pd.Categorical[str]]":
        gpus, nodes = self._numbers("gpus"), self._numbers("nodes")
        types = self.cells("gpu")
        for role in filter(self._cells.__contains__, _RESOURCES):
            found, places = columns.each_distinct(self._cells[role], _resources)
            counts, node_counts, names = zip(*found, strict=True)
            nodes = np.where(np.isnan(nodes), np.array(node_counts, float)[places], nodes)
            each = np.nan_to_num(nodes, nan=1) if role == "req_gres" else 1
            gpus = np.where(np.isnan(gpus), np.array(counts, float)[places] * each, gpus)
            types = pc.coalesce(types, pa.array(names, pa.string()).take(places))
        if self._cells.keys() & set(_RESOURCES):
            gpus = np.nan_to_num(gpus)
            self._note_odd_allocations()
        elif "gpus" not in self._cells:
            gpus = nodes * (gpus_per_node or USUAL_NODE)
            text = (
                f"The history counts nodes and not GPUs, so each job was taken to hold whole nodes of "
                f"{gpus_per_node or USUAL_NODE} GPUs. Set gpus_per_node if that is wrong."
            )
            self._given.notices.append(Notice("gpus_assumed", text))
        self.refuse(~(gpus <= MAX_GPUS_OF_A_JOB) | (gpus % 1 > 0), "no whole number of GPUs")
        by_gpus = np.ceil(gpus / (gpus_per_node or USUAL_NODE))
        nodes = np.where(nodes <= MAX_GPUS_OF_A_JOB, nodes, by_gpus).clip(1)
        return {"gpus": gpus, "nodes": nodes, "gpu": columns.categories(columns.without_blanks(types))}

    def _note_odd_allocations(self) -> None:
        mixed = pc.match_substring_regex(self.cells("alloc_tres"), "gres/gpu:.*gres/gpu:")
        if count := pc.sum(mixed).as_py():
            text = (
                f"{counted(count, 'job')} held GPUs of several types. All count as the job's commonest type."
            )
            self._given.notices.append(Notice("gpu_assumed", text))
        if count := pc.sum(pc.match_substring_regex(self.cells("alloc_tres"), "gres/(shard|mps)")).as_py():
            text = f"{counted(count, 'job')} held shards or MPS shares, which are not counted as GPUs."
            self._given.notices.append(Notice("gpu_shared", text))

    def limits_s(self, ran_s: Floats) -> Floats:
        limits = self._numbers("limit")
        is_bare = (limits > 0) & ~np.array(pc.match_substring(self.cells("limit"), ":").fill_null(True))
        unit_s = self._given.limit_unit_s
        if unit_s is None and is_bare.any():
            # Jobs end at their limit, or soon after it.
            is_past = ran_s[is_bare] > 2 * limits[is_bare] + 120
            unit_s = 60 if is_past.mean() > 0.25 else 1
            text = f"The time limits have no unit, and were read as {'minutes' if unit_s > 1 else 'seconds'}."
            self._given.notices.append(
                Notice("time_assumed", f"{text} Name the column limit_s or limit_min.")
            )
        return np.where(limits > 0, limits * np.where(is_bare, unit_s or 1, 1), np.nan)

    def check_times(self, jobs: pd.DataFrame) -> None:
        """A wait that is a little below 0 is a clock's fault, and becomes 0."""
        self.refuse(jobs.submit_s.isna(), "no time of submission")
        self.refuse(jobs.start_s < jobs.submit_s - HOUR_S, "a start before the submission")
        self.refuse(jobs.end_s < jobs.start_s, "an end before the start")
        self.refuse(jobs.start_s.isna() & jobs.state.isin(["running", "completed", "timeout"]), "no start")
        self.refuse(jobs.start_s.notna() & jobs.end_s.isna() & (jobs.state != "running"), "no end")
        if self.is_good.any():
            low, high = np.quantile(jobs.submit_s[self.is_good], (0.1, 0.9), method="nearest")
            margin_s = max(3 * (high - low), 3 * 365 * DAY_S)
            is_stray = (jobs.submit_s < low - margin_s) | (
                np.fmax(jobs.submit_s, np.fmax(jobs.start_s, jobs.end_s)) > high + margin_s
            )
            self.refuse(is_stray, "a time that is years from the rest")
        jobs["submit_s"] = np.fmin(jobs.submit_s, jobs.start_s)
        jobs["eligible_s"] = np.fmin(np.fmax(jobs.eligible_s, jobs.submit_s), jobs.start_s)

    def _numbers(self, role: str) -> Floats:
        cells = columns.without_blanks(self.cells(role))
        if role == "nodes":  # sacct writes 1024 as 1K, and a request as a range.
            cells = pc.replace_substring_regex(cells, r"^\d+K$|-\d+$", "")
            cells = pc.if_else(pc.equal(cells, ""), None, cells)
        values = columns.numbers(cells, self._given.separator)
        self.refuse(np.array(cells.is_valid()) & ~(values >= 0), f"a number under {role} that cannot be read")
        return values


def _resources(text: str) -> tuple[float, float, str | None]:
    """GPUs, nodes and the GPUs' commonest type. What it does not name is left to the next column."""
    counts = gpus_by_type(text)
    commonest = max(counts, key=counts.__getitem__, default="")
    return sum(counts.values()) or np.nan, nodes_in(text) or np.nan, commonest or None


def _unix_seconds(values: Floats) -> tuple[Floats, bool]:
    """From seconds, finer units or a spreadsheet's days, and whether it was days."""
    known = values[values > 0]
    usual = np.median(known) if len(known) else 0
    if len(known) and SERIAL_DAYS[0] < known.min() <= known.max() < SERIAL_DAYS[1] and (known % 1).any():
        return np.round((values - _SERIAL_1970) * DAY_S), True
    return values / next((unit for unit in (1e9, 1e6, 1e3) if usual > 1e8 * unit), 1), False


def from_local(seconds: Floats, timezone: str) -> Floats:
    """Unix seconds, from local times that were read as UTC. An hour that repeats is taken as the first."""
    local = pd.DatetimeIndex(pd.to_datetime(np.floor(seconds), unit="s", errors="coerce"))
    zoned = local.tz_localize(timezone, ambiguous=np.ones(len(local), bool), nonexistent="shift_forward")
    return seconds + np.array((zoned.tz_convert(None) - local).total_seconds(), np.float64)
