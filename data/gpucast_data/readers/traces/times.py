"""From a trace's column of times to seconds: units, clocks that wrap or change, strays and coarse steps."""

from calendar import SUNDAY
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timedelta

import numpy as np
from numpy.typing import NDArray

from gpucast_data.io.dates import SERIAL_DAYS, Instants
from gpucast_data.io.formatting import duration, first_few
from gpucast_data.io.periods import DAY_S, HOUR_S
from gpucast_data.readers.traces.columns import could_be_durations, unit_in
from gpucast_data.readers.traces.requests import TIME_UNITS_S
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.notices import Notice

Floats = NDArray[np.float64]
ReadDays = Callable[[], Instants]
"""Reads a column of dates, which may be in doubt where it is not needed."""
_NEAR_S = 600
# The years 2001 to 2049, as seconds since 1970.
_EPOCH_S = (1e9, 2.5e9)
# Fewer rows show no pattern.
_ENOUGH_ROWS = 20
# Numbers this far apart, on average, are more often milliseconds than seconds.
_DOUBTFUL_GAP = 10
_WRITTEN_STEPS_S = (60, 1, 0.1)


@dataclass
class Clock:
    """Reads one column. ``form`` says what it was taken as, and ``notices`` what had to be assumed."""

    name: str
    place: str
    rows: NDArray[np.int32]
    unit: str | None
    """The user's, for numbers."""
    form: str = "dates and times"
    used_days: bool = False
    notices: list[Notice] = field(default_factory=list)

    def from_numbers(self, values: Floats, usual_unit: str | None, days: ReadDays | None) -> Floats:
        """``usual_unit`` is that of the trace's format, if it is a known one."""
        named, since_1970 = unit_in(self.name), _unit_since_1970(values)
        if not self.unit and named and since_1970 and named != since_1970:
            raise self._doubt(f"is named as {named}, and is as large as {since_1970} since 1970")
        unit = self.unit or named or since_1970 or usual_unit
        starts_again = not since_1970 and _lag(values).max() > np.ptp(values) / 4
        if days and not since_1970:
            size_s = TIME_UNITS_S[unit or ("d" if values.max() < 1 else "s")]
            is_of_day = size_s > 1 or (starts_again and np.mean(values[1:] >= values[:-1]) > 0.75)
            if is_of_day and values.max() * size_s <= DAY_S:
                return self.from_instants(Instants(values * size_s, "hh:mm:ss"), days)
        if starts_again and len(values) >= _ENOUGH_ROWS and not self.unit:
            doubt = "goes up and down, so it may be how long requests took, or a clock that starts again"
            if could_be_durations(self.name):
                raise self._doubt(
                    doubt,
                    "Name the arrivals in traffic.columns.time, or if these are they, set traffic.time_unit.",
                )
            self._assume(f"{doubt}. It was taken as arrivals, and sorted.")
        unit = unit or self._unnamed_unit(values)
        self.form = f"numbers, in {unit}" + " since 1970" * (unit == since_1970)
        seconds = (values - np.median(values)) * TIME_UNITS_S[unit]
        # A spreadsheet keeps milliseconds.
        return np.round(seconds - seconds.min(), 3) if unit == "d" else seconds

    def from_instants(self, times: Instants, days: ReadDays | None) -> Floats:
        seconds, form = times
        if ":" in form and days is not None:
            if form == "mm:ss.0":
                raise self._doubt("has minutes and seconds but no hour", "Save it as hh:mm:ss.000.")
            starts_s, form = days()
            seconds, self.used_days = seconds + starts_s, True
        if ":" not in form:
            return seconds if form == "zoned" else self._across_clock_changes(seconds, form == "yearless")
        if form == "xx:xx":
            if self.unit not in ("min", "s") and seconds.max() < DAY_S:
                raise self._doubt(
                    "could be hours and minutes, or minutes and seconds",
                    "Set traffic.time_unit to the unit of its last part, min or s.",
                )
            seconds, form = (seconds, "hh:mm") if self.unit == "min" else (seconds / 60, "mm:ss")
        self.form = form
        if form.startswith("mm"):
            self._assume(
                "was read as minutes and seconds, which is all that a spreadsheet "
                "shows of a time. Any whole hour between two rows is lost."
            )
        return self._unwrapped(seconds, *((HOUR_S, "hour") if form.startswith("mm") else (DAY_S, "day")))

    def without_strays(self, ordered: Floats, order: NDArray[np.intp] | None) -> slice:
        """The part of the sorted times to keep. ``order`` has each one's place in the file."""

        def row(at: int) -> str:
            return f"{self.place.lower()} {self.rows[at if order is None else order[at]]}"

        count, start, stop = len(ordered), 0, len(ordered)
        if count > 2:
            low, high = ordered[edge := max(count // 100, 1)], ordered[-1 - edge]
            margin = max(2 * (high - low), 120 if count >= _ENOUGH_ROWS else 30 * DAY_S)
            start, stop = np.searchsorted(ordered, (low - margin, high + margin)).tolist()
        if strays := [*range(start), *range(stop, count)]:
            named = first_few(map(row, strays), 5)
            away_s = max(ordered[start] - ordered[0], ordered[-1] - ordered[stop - 1])
            away = "up to " * (len(strays) > 1) + duration(away_s)
            text = f"Left out {named} of the trace, whose {self.name} is {away} from the rest."
            self.notices.append(Notice("rows_left_out", text))
        at = start + int(np.argmax(np.diff(ordered[start:stop]))) if stop - start > 1 else start - 1
        gap_s, span_s = ordered[at + 1] - ordered[at], ordered[stop - 1] - ordered[start]
        between = f"between {row(at)} and {row(at + 1)}"
        if gap_s > max(span_s / 2, 300 * DAY_S):
            raise self._doubt(f"jumps by {duration(gap_s)} {between}", "Mend or remove those rows.")
        if gap_s > max(span_s / 2, 120) and count >= _ENOUGH_ROWS:
            text = f"The trace has no request for {duration(gap_s)}, {between}."
            self.notices.append(Notice("trace_gap", f"{text} That lowers its mean rate and power."))
        return slice(start, stop)

    def step_s(self, ordered: Floats, is_counted: bool) -> float:
        """What the times, from 0, were rounded to, if requests share them. Otherwise 0."""
        is_new = ordered[1:] > ordered[:-1]
        if (is_new.all() and not is_counted) or not is_new.any():
            return 0
        stamps = ordered[1:][is_new]
        least_s = round(float(np.diff(stamps, prepend=0).min()), 3)
        is_regular = least_s >= 0.1 and (len(stamps) >= 4 or is_counted or least_s in (300, HOUR_S, DAY_S))
        for step_s in [least_s] * is_regular + [step for step in _WRITTEN_STEPS_S if step <= least_s]:
            if np.abs(stamps - np.round(stamps / step_s) * step_s).max() < 2e-3:
                break
        else:
            return 0
        if step_s >= DAY_S:
            raise self._doubt("has whole days only, so the day's peak is unknown", "Add the time of day.")
        self._assume(
            f"moves in steps of {duration(step_s)}, so each step's requests "
            "were spread over it at random, and shorter bursts are not seen. If they truly came at once, set "
            "traffic.spread to false."
        )
        return step_s

    def _unnamed_unit(self, values: Floats) -> str:
        low, high = np.quantile(values, (0.01, 0.99), method="nearest")
        is_serial = SERIAL_DAYS[0] <= np.median(values) <= SERIAL_DAYS[1] and high - low < 366
        if is_serial and 0 < high - low < 1:
            self._assume("was read as a spreadsheet's dates, in days.")
            return "d"
        if is_serial or (high < 1 and len(values) >= _ENOUGH_ROWS):
            raise self._doubt("could be seconds, or a spreadsheet's days", "Set traffic.time_unit to s or d.")
        if len(values) >= _ENOUGH_ROWS and (gap := (high - low) / len(values)) > _DOUBTFUL_GAP:
            raise self._doubt(f"has no unit, and in seconds there is one request in {duration(gap)}")
        self._assume(
            f"was read in s, so it lasts {np.ptp(values) / 60:,.1f} minutes. "
            "Set traffic.time_unit if that is wrong."
        )
        return "s"

    def _unwrapped(self, seconds: Floats, period_s: int, period: str) -> Floats:
        if (seconds[1:] >= seconds[:-1]).all() or seconds.max() >= period_s:
            return seconds
        whole = np.unwrap(seconds, period=period_s)
        # Logs are written as requests end, so a little out of order.
        lag = _lag(whole)
        if lag.max() > min(np.ptp(whole) / 4, period_s / 12):
            raise self._doubt(
                f"names no {period}, and is out of order at {self.place.lower()} {self.rows[lag.argmax()]}, "
                f"which may be in another {period}",
                "Give full dates and times, or sort the rows.",
            )
        if len(wraps := np.flatnonzero(np.abs(whole - seconds) > 1)):
            self._assume(
                f"names no {period}, so each time that it starts again was taken as "
                f"the next {period}. The first is at {self.place.lower()} {self.rows[wraps[0]]}."
            )
        return whole

    def _across_clock_changes(self, seconds: Floats, is_yearless: bool) -> Floats:
        """Local times repeat or skip an hour, early on a Sunday in spring and in autumn."""
        steps_s = np.diff(seconds)
        jumps = np.flatnonzero(np.abs(np.abs(steps_s) - HOUR_S) < _NEAR_S)
        if len(jumps) > _ENOUGH_ROWS:
            return seconds
        for at in jumps.tolist():
            early, late = (datetime(1970, 1, 1) + timedelta(0, s) for s in sorted(seconds[at : at + 2]))
            skips = early.minute >= 50 and late.minute < 10 and late.hour - early.hour == 2
            repeats = early.minute < 10 and late.minute >= 50 and late.hour == early.hour
            is_the_day = early.month in (3, 4, 9, 10, 11) and (is_yearless or early.weekday() == SUNDAY)
            if is_the_day and early.hour < 4 and (skips or repeats):
                mended = seconds.copy()
                mended[at + 1 :] -= np.sign(steps_s[at]) * HOUR_S
                if _lag(mended[max(at - 100, 0) : at + 100]).max() < _NEAR_S:
                    seconds = mended
                    self._assume(
                        f"{'skips' if skips else 'repeats'} an hour at "
                        f"{self.place.lower()} {self.rows[at + 1]}, which was taken as a change of daylight "
                        "saving time and undone. Times with a zone are read as they are."
                    )
        return seconds

    def _assume(self, how: str) -> None:
        self.notices.append(Notice("time_assumed", f"The trace's {self.name} {how}"))

    def _doubt(self, doubt: str, fix: str = "") -> InputError:
        fix = fix or f"Set traffic.time_unit to its unit: {', '.join(TIME_UNITS_S)}."
        return InputError("trace", f"The trace's {self.name} {doubt}. {fix}", "ambiguous_time")


def _unit_since_1970(values: Floats) -> str | None:
    low, middle, high = np.quantile(values, (0.25, 0.5, 0.75), method="nearest")
    units = (
        unit
        for unit, size in TIME_UNITS_S.items()
        if size <= 1 and _EPOCH_S[0] <= middle * size < _EPOCH_S[1]
    )
    return next(units, None) if min(middle - low, high - middle) < middle / 100 else None


def _lag(seconds: Floats) -> Floats:
    """How far each row is out of order, in a file that runs forwards or backwards."""
    return min((np.maximum.accumulate(way) - way for way in (seconds, -seconds)), key=np.max)
