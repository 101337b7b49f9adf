"""The instants that a table's column stands for, whichever way its dates and times are spelled."""

import re
from contextlib import suppress
from datetime import date, datetime, timedelta
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil.parser import parse
from numpy.typing import NDArray

from gpucast_data.io.cells import DATE_ORDERS
from gpucast_data.io.periods import DAY_S, HOUR_S
from gpucast_data.schema.errors import InputError, shown

# The years 2001 to 2049, as a spreadsheet's days.
SERIAL_DAYS = (36_892, 54_789)
_EPOCH, _SPREADSHEET_EPOCH = date(1970, 1, 1), date(1899, 12, 30)
# Stands in for a year that is not written. It has a 29 February.
_NO_YEAR = 1904
_MOST_SPELLINGS = 50_000
_NO_DATE = -1
_COMPACT = r"^((?:19|20)\d{6})[T_ -]?([0-2]\d)([0-5]\d)([0-5]\d)"
# The last part is the monotonic reading that Go prints.
_STAMP = (
    r"(?i)^(?P<before>|.*?\D)(?P<first>\d\d?):(?P<second>[0-5]\d)(?::(?P<third>[0-6]\d))?"
    r"(?:[.,:](?P<fraction>\d+))?[\s\x{202f}\x{a0}]*(?:(?P<half>[ap])\.?m\b\.?)?"
    r"(?P<after>.*?)(?: m=[+-][\d.]+)?$"
)
_MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_WEEKDAY = re.compile(r"\b(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\b[.,]?|\bat\b", re.IGNORECASE)
_NUMERIC = re.compile(r"(\d{4}|\d\d?)([./-]) ?(\d\d?)(?:[./-] ?(\d{4}|\d\d?))?\.?", re.ASCII)
_ZONE = re.compile(
    r"\s*(?:(?:GMT|UTC)?([+-])(\d\d?):?(\d\d)?\b.*?(?=(?: \d{4})?$)"
    rf"|(?!(?i:{_MONTH}))([A-Z]{{1,5}}|z|utc|[A-Z]\w+/[A-Z][\w/]+)\b)"
)
_ZONE_HOURS = {
    **{"Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3},
    **{"EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7},
    **{"MSK": 3, "HKT": 8, "SGT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13},
}


class _Spelling(NamedTuple):
    """All of a cell but its time of day. A column has few of these, however long it is."""

    row: int
    text: str
    clock: str
    days: dict[str, date]
    """Its date under each order that fits. Empty if it has none."""
    is_dotted: bool
    zone: str | float
    """A name, or hours ahead of UTC."""


class Instants(NamedTuple):
    seconds: NDArray[np.float64]
    """Since 1970, or with no dates since midnight."""
    form: str
    """``zoned``, ``local`` or ``yearless`` with dates. Without, ``hh:mm:ss``, ``hh:mm``, ``mm:ss.0``, or
    ``xx:xx`` for two parts that could be either."""


class DateColumn:
    """Takes a column's cells in batches, and reads them once it has seen them all.

    With ``skips_bad``, a cell that is no date is read as NaN and does not refuse the column.
    """

    def __init__(self, name: str, place: str = "Line", *, skips_bad: bool = False) -> None:
        self._name, self._place, self._skips_bad = name, place, skips_bad
        self._spellings: list[_Spelling] = []
        self._codes: dict[str, int] = {}
        self._parts: list[tuple[NDArray[np.float64], NDArray[np.int32]]] = []

    def add(self, cells: pa.Array, rows: NDArray[np.int32]) -> None:
        for zone in () if cells.null_count else (None, "Z"):
            with suppress(pa.ArrowInvalid):
                # A cast that fails is slow, so one cell is tried first.
                cells[:1].cast(kind := pa.timestamp("ns", zone and "UTC"))
                seconds = cells.cast(kind).cast(pa.int64()).to_numpy() / 1e9
                code = self._code(f"{_EPOCH}\nhh:mm:ss\n{zone or ''}", rows[0], cells[0].as_py())
                self._parts.append((seconds, np.broadcast_to(np.int32(code), len(cells))))
                return
        cells = cells.fill_null("")
        seconds, rest = _split(pc.replace_substring_regex(cells, _COMPACT, r"\1 \2:\3:\4"))
        coded = rest.dictionary_encode()
        indices = coded.indices.to_numpy()
        firsts = np.unique(indices, return_index=True)[1].tolist()
        codes = [self._code(rest[at].as_py(), rows[at], cells[at].as_py()) for at in firsts]
        self._parts.append((seconds, np.array(codes, np.int32)[indices]))

    def read(self, order: str | None = None, *, relative: bool = False) -> Instants:
        """With ``relative`` only differences matter, so neither a date nor a year is needed."""
        if not (spellings := self._spellings):
            return Instants(np.full(sum(len(codes) for _, codes in self._parts), np.nan), "zoned")
        first = spellings[0]
        for one in spellings:
            if bool(one.days) != bool(first.days) or not (
                one.days or (relative and one.clock == first.clock)
            ):
                raise self._error(one, f"is not like {shown(first.text)}" if relative else "is not a date")
        starts_s, form = -self._offsets_s(), first.clock
        if first.days:
            days = self._days(order, relative)
            starts_s += [(day - _EPOCH).days * DAY_S for day in _with_years(days)]
            is_zoned = all(one.zone in _ZONE_HOURS or isinstance(one.zone, float) for one in spellings)
            form = "zoned" if is_zoned else "yearless" if days[0].year == _NO_YEAR else "local"
        parts, self._parts, starts_s = self._parts, [], np.append(starts_s, np.nan)
        for seconds, codes in parts:
            seconds += starts_s[codes]
        return Instants(np.concatenate([seconds for seconds, _ in parts]), form)

    def _code(self, rest: str, row: int, text: str) -> int:
        if rest not in self._codes:
            one = _Spelling(row, text, "", {}, False, "")
            if len(self._codes) >= _MOST_SPELLINGS:
                raise self._error(one, "has no time of day that can be read")
            try:
                before, clock, after = rest.split("\n")
                zone, after = _zone(after)
                written = _WEEKDAY.sub("", f"{before.rstrip('T:_-@ ')} {after}").strip("[](), ")
                days = _readings(written) if written or not clock else {}
            except (ValueError, OverflowError) as error:
                if not self._skips_bad:
                    raise self._error(one, "is not a date") from error
                days = {}
            if self._skips_bad and not days:
                return _NO_DATE
            if days and clock == "mm:ss.0":
                raise self._error(one, "has a date, and no hour or no seconds")
            self._codes[rest] = len(self._spellings)
            self._spellings.append(_Spelling(row, text, clock, days, "." in written, zone))
        return self._codes[rest]

    def _offsets_s(self) -> NDArray[np.float64]:
        zones = {one.zone for one in self._spellings}
        # CST is also China's and Cuba's. A time with no zone is UTC only among others that are.
        hours = _ZONE_HOURS | ({"CST": -6} if zones & {"CDT", "EST", "MST", "PST"} else {})
        hours |= {"": 0} if zones <= {"", "Z", "UTC", "GMT", 0} else {}
        offsets = [
            one.zone if isinstance(one.zone, float) else hours.get(one.zone) for one in self._spellings
        ]
        if None in offsets and len(zones) > 1:
            unknown = self._spellings[offsets.index(None)]
            raise self._error(
                unknown, "does not say how its zone stands to the other rows'", "14:30:00-07:00"
            )
        return np.array([HOUR_S * (offset or 0) for offset in offsets], float)

    def _days(self, order: str | None, relative: bool) -> list[date]:
        spellings, fitting = self._spellings, [order] if order else list(DATE_ORDERS)
        hint = ", or set traffic.date_order to ymd, dmy or mdy" * relative
        has_years = not relative or all(day.year != _NO_YEAR for day in spellings[0].days.values())
        for one in spellings:
            if not (fitting := [name for name in fitting if name in one.days]):
                raise self._error(one, "does not have its day and its month where the other rows do")
            if (one.days[fitting[0]].year != _NO_YEAR) != has_years:
                raise self._error(one, "has no year" if has_years else "has a year, and other rows have none")
        if "dmy" in fitting and any(one.is_dotted for one in spellings):
            fitting = ["dmy"]
        elif not relative and any("/" in one.text for one in spellings):
            fitting = [name for name in fitting if name != "ymd"] or fitting
        readings = [[one.days[name] for one in spellings] for name in fitting]
        whole = [_with_years(days) for days in readings]
        for at, one in enumerate(spellings):
            if len({days[at] - (days[0] if relative else _EPOCH) for days in whole}) > 1:
                first = "the year, " * ("ymd" in fitting and has_years)
                raise self._error(one, f"could start with {first}the day or the month", f"14:30:00{hint}")
        return readings[0]

    def _error(self, one: _Spelling, cause: str, time: str = "14:30:00") -> InputError:
        return InputError(
            self._name,
            f"{self._place} {one.row}, column {self._name}: {shown(one.text)} {cause}. "
            f"Write it as 2026-05-13, with the time as {time}.",
        )


def _split(cells: pa.Array) -> tuple[NDArray[np.float64], pa.Array]:
    """Each cell's time of day, and the rest: what is before it, its form and what is after, a line each."""
    found = pc.extract_regex(cells, _STAMP)
    parts = {field.name: part.fill_null("") for field, part in zip(found.type, found.flatten(), strict=True)}

    def joined(*texts: object, between: str = "") -> pa.Array:
        return pc.binary_join_element_wise(*texts, between)

    def has(name: str, text: str = "") -> NDArray[np.bool_]:
        return np.array(
            pc.equal(pc.ascii_lower(parts[name]), text) if text else pc.not_equal(parts[name], "")
        )

    first, second, third = (joined("0", parts[name]).cast("int64").to_numpy() for name in list(parts)[1:4])
    hours = np.where(has("half"), first % 12 + 12 * has("half", "p"), first)
    form = np.select([has("third"), has("fraction"), has("half")], [0, 1, 2], 3)
    whole = np.where(form == 1, 60 * first + second, HOUR_S * hours + 60 * second + third)
    clock = pa.array(["hh:mm:ss", "mm:ss.0", "hh:mm", "xx:xx"]).take(form)
    rest = joined(parts["before"], clock, parts["after"], between="\n")
    return (
        whole + joined("0.", parts["fraction"], "0").cast("float64").to_numpy(),
        pc.if_else(found.is_valid(), rest, joined(cells, "\n\n")),
    )


def _zone(after: str) -> tuple[str | float, str]:
    """The zone that follows a time of day, and what follows that."""
    if not (found := _ZONE.match(after)):
        return "", after
    sign, hours, minutes, name = found.groups()
    zone = name.upper() if name else float(f"{sign}1") * (int(hours) + int(minutes or 0) / 60)
    return zone, after[found.end() :]


def _readings(text: str) -> dict[str, date]:
    """The date under each order that fits. A ValueError if it is none."""
    numeric = _NUMERIC.fullmatch(text)
    if elapsed := re.fullmatch(r"(\d+) days?", text):
        day = _EPOCH + timedelta(int(elapsed[1]))
    elif re.fullmatch(r"[3-6]\d{4}", text):
        day = _SPREADSHEET_EPOCH + timedelta(int(text))
    elif numeric and len(numeric[1]) < 4:
        found = {}
        for order in DATE_ORDERS[not numeric[4] or len(numeric[4]) == 4 :]:
            parts = dict(zip(order, (numeric[1], numeric[3], numeric[4] or str(_NO_YEAR)), strict=True))
            year = int(parts["y"])
            with suppress(ValueError):
                century = 0 if year > 99 else 1900 if year >= 69 else 2000
                found[order] = date(century + year, int(parts["m"]), int(parts["d"]))
        if not found:
            raise ValueError(text)
        return found
    elif numeric:
        day = date(int(numeric[1]), int(numeric[3]), int(numeric[4] or 1))
    elif len(text) < 50 and re.fullmatch(rf"(?i)\d{{8}}|(?=.*\d).*(?:{_MONTH}).*", text):
        day = parse(text, default=datetime(_NO_YEAR, 1, 1), ignoretz=True).date()
    else:
        raise ValueError(text)
    return dict.fromkeys(DATE_ORDERS, day)


def _with_years(days: list[date]) -> list[date]:
    """Dates that have no year are put in the shortest stretch that holds them all."""
    if days[0].year != _NO_YEAR:
        return days
    ordered = sorted(set(days))
    start = max(pairwise([ordered[-1], *ordered]), key=lambda pair: (pair[1] - pair[0]).days % 366)[1]
    leap_day = date(_NO_YEAR, 2, 29)
    year = 2001 if leap_day not in ordered else 2000 - (leap_day < start)
    return [day.replace(year=year + (day < start)) for day in days]
