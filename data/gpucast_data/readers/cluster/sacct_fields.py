"""What sacct's fields look like, and so which they are in a file with no header."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cmp_to_key

import numpy as np
import pyarrow as pa

from gpucast_data.io.dates import DateColumn
from gpucast_data.readers.cluster.exports import SACCT_FIELDS
from gpucast_data.readers.cluster.job_columns import Floats, duration_s, squeezed, state_of
from gpucast_data.schema.errors import InputError

STEP = r"^\d[\d_+]*\.\S+$"
_JOB = re.compile(r"\d+(?:_\d+|_\[.*|\+\d+)?(?:\.\S+)?")
# SLURM_TIME_FORMAT, or a spreadsheet, may spell a date in any way.
_DATE = r"(?:[A-Z][a-z]{2},? )?(?:\d{1,4}[./-]\d\d?[./-]\d{1,4}|\d\d?[ -][A-Z][a-z]{2}|[A-Z][a-z]{2} +\d\d?)"
_TIME = re.compile(_DATE + r"(?:,?[ -]\d{4})?,?[T _-]\d\d?:\d\d[\w :.+-]{0,20}|1\d{9}|Unknown|None")
_STATE = re.compile(r"[A-Z_]{6,}\+?(?: by \d+)?")
_TRES = re.compile(r"(?:[\w/:.-]+=[\w.]+,?)*")
_NUMBER = re.compile(r"\d*K?")
_LIMIT = re.compile(r"[\d:-]*|UNLIMITED|Partition_Limit|INVALID")
_WORD = re.compile(r"[A-Za-z_][\w.@-]*(?:,[\w.-]+)*")
PATTERNS = {
    **dict.fromkeys(("jobid", "jobidraw"), _JOB),
    **dict.fromkeys(
        ("submit", "eligible", "start", "end"), re.compile(r"\d[\dT:/. +-]{7,}|" + _TIME.pattern)
    ),
    **dict.fromkeys(("alloctres", "reqtres"), _TRES),
    **dict.fromkeys(("nnodes", "elapsedraw", "priority", "cputimeraw", "ncpus", "alloccpus"), _NUMBER),
    **dict.fromkeys(("timelimit", "timelimitraw", "elapsed"), _LIMIT),
    "state": _STATE,
}
_TIME_FIELDS = {2: ("Start", "End"), 3: ("Submit", "Start", "End"), 4: ("Submit", "Eligible", "Start", "End")}


def is_job_row(cells: Sequence[str]) -> bool:
    return any(map(_JOB.fullmatch, cells)) and any(map(_TIME.fullmatch, cells))


def guessed_fields(rows: Sequence[Sequence[str]]) -> list[str]:
    """A field's name for each column, or nothing. A few cells of a column may be bad."""
    ours = SACCT_FIELDS.split(",")
    if len(ours) == len(rows[0]) and all(
        _mostly(PATTERNS[squeezed(name)].fullmatch, cells)
        for name, cells in zip(ours, zip(*rows, strict=True), strict=True)
        if squeezed(name) in PATTERNS
    ):
        return ours
    return _ColumnGuess(rows).fields()


def _mostly(test: Callable[[str], object], cells: Sequence[str]) -> bool:
    return bool(cells) and sum(bool(test(cell)) for cell in cells) >= 0.9 * len(cells)


class _ColumnGuess:
    """Steps tell much: they repeat their job's account and nodes, and have no user, partition or limit."""

    def __init__(self, rows: Sequence[Sequence[str]]) -> None:
        self._names = [""] * len(rows[0])
        whole = list(zip(*rows, strict=True))
        ids = [at for at, cells in enumerate(whole) if _mostly(_JOB.fullmatch, cells)]
        ids = [at for at in ids if not _mostly(_TIME.fullmatch, whole[at])]
        job = max(ids, key=lambda at: len(set(whole[at])), default=0)
        self._names[job] = "JobID"
        steps = [row for row in rows if re.match(STEP, row[job])]
        jobs = [row for row in rows if not re.match(STEP, row[job])] or rows
        self._jobs = [[row[at] for row in jobs] for at in range(len(whole))]
        self._steps = [{row[at] for row in steps} - {""} for at in range(len(whole))]
        self._has_steps = bool(steps)
        self._dates_s: dict[int, Floats] = {}

    def fields(self) -> list[str]:
        self._name(self._holding(lambda cell: _STATE.fullmatch(cell) and state_of(cell)), "State")
        self._read_dates(times := self._holding(_TIME.fullmatch))
        times = sorted(times, key=cmp_to_key(self._earlier))
        times = [at for at in times if self._steps[at] != {"Unknown"} or len(times) <= 3]
        self._name(times, *_TIME_FIELDS.get(len(times), ()))
        tres = [at for at in self._holding(_TRES.fullmatch) if any("cpu=" in cell for cell in self._jobs[at])]
        # What was asked for is there before a job starts, and is not repeated for its steps.
        tres.sort(
            key=lambda at: (not self._steps[at], -self._jobs[at].count(""), -len("".join(self._jobs[at])))
        )
        self._name(tres, "AllocTRES", "ReqTRES")
        if {"Start", "End"} <= {*self._names}:
            self._name_durations()
        self._name_words()
        return self._names

    def _holding(self, test: Callable[[str], object]) -> list[int]:
        return [at for at, name in enumerate(self._names) if not name and _mostly(test, self._jobs[at])]

    def _name(self, columns: Sequence[int], *names: str) -> None:
        for at, name in zip(columns, names, strict=False):
            self._names[at] = name

    def _seconds(self, at: int) -> Floats:
        """Of numbers, dates or durations."""
        plain_s = np.array([float(cell) if cell.isdecimal() else duration_s(cell) for cell in self._jobs[at]])
        return np.asarray(np.fmax(plain_s, self._dates_s.get(at, np.nan)))

    def _read_dates(self, columns: Sequence[int]) -> None:
        """Only their order matters here, so a day that could be a month is left for the rows' reader."""
        cells = [None if cell.isdecimal() else cell for at in columns for cell in self._jobs[at]]
        for order in (None, "dmy") if cells else ():
            dates = DateColumn("submit, start or end", skips_bad=True)
            with suppress(InputError):
                dates.add(pa.array(cells, pa.string()), np.ones(len(cells), np.int32))
                seconds = dates.read(order).seconds.reshape(len(columns), -1)
                self._dates_s = dict(zip(columns, seconds, strict=True))
                return

    def _earlier(self, first: int, second: int) -> int:
        one, other = (
            np.where(np.array(self._jobs[at]) == "Unknown", np.inf, self._seconds(at))
            for at in (first, second)
        )
        return int((one > other).sum() - (one < other).sum())

    def _name_durations(self) -> None:
        ran_s = self._seconds(self._names.index("End")) - self._seconds(self._names.index("Start"))
        has_run, limits = ran_s > 0, []
        for at in self._holding(_LIMIT.fullmatch):
            values, is_raw = self._seconds(at), not any(":" in cell for cell in self._jobs[at])
            if has_run.any() and np.mean(values[has_run] == ran_s[has_run]) > 0.9:
                self._names[at] = "ElapsedRaw" if is_raw else "Elapsed"
                continue
            minutes = values if is_raw else values / 60
            minutes, ran_minutes = minutes[minutes > 0], ran_s[minutes > 0] / 60
            if len(minutes) and not self._steps[at] and np.mean(ran_minutes > minutes + 10) < 0.02:
                # People ask for round times, and a priority is seldom round.
                roundness = np.mean(minutes % 5 == 0) if is_raw else 2 * np.mean(minutes % 1 == 0) - 1
                limits.append((roundness, at, "TimelimitRaw" if is_raw else "Timelimit"))
        if limits and (best := max(limits))[0] >= 0.5:
            self._names[best[1]] = best[2]

    def _name_words(self) -> None:
        free = [at for at, name in enumerate(self._names) if not name]
        self._name(
            [
                at
                for at in free
                if self._steps[at] & {"batch", "extern"} and not _JOB.match(self._jobs[at][0])
            ],
            "JobName",
        )
        hosts = [
            at
            for at in free
            if any(re.fullmatch(r"None assigned|[a-z].*\[\d.*\].*", it) for it in self._jobs[at])
        ]
        self._name([at for at in hosts if not self._names[at]], "NodeList")
        words = self._holding(_WORD.fullmatch)
        if self._has_steps:
            repeated = [at for at in words if self._steps[at] and self._steps[at] <= {*self._jobs[at]}]
            self._name(repeated, *(name for name in ("Account", "NodeList") if name not in self._names))
            own = [at for at in words if not self._steps[at]]
            # There are more users than partitions.
            self._name(sorted(own, key=lambda at: -len({*self._jobs[at]}))[:1], "User")
            self._name([at for at in own if not self._names[at]], "Partition", "QOS")
        else:
            self._name(words, "User", *(("Account", "Partition") if len(words) > 2 else ("Partition",)))
