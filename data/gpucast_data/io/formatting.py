"""Numbers, units, counts, lists and tables as text for people, safe for a terminal."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from itertools import zip_longest

from gpucast_data.schema.answers import Estimate, PriceUsed

KIB, MIB, GIB = 2**10, 2**20, 2**30

Units = tuple[tuple[float, str], ...]
"""The size and the name of each unit, smallest first."""

TIME_MS: Units = ((1e-3, "us"), (1, "ms"), (1e3, "s"))
BYTES: Units = ((1, "B"), (KIB, "KiB"), (MIB, "MiB"), (GIB, "GiB"))


def figure(value: float) -> str:
    """Three significant digits, without an exponent."""
    decimals = max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0
    return f"{value:.{decimals}f}"


def unit_for(value: float, units: Units) -> tuple[float, str]:
    """The largest unit that the value fills."""
    return max((unit for unit in units if unit[0] <= value), default=units[0])


def quantity(value: float, units: Units) -> str:
    """``quantity(1536, BYTES)`` is ``1.50 KiB``."""
    size, unit = unit_for(value, units)
    return f"{figure(value / size)} {unit}"


def gib(size_bytes: float) -> str:
    """Always in GiB, so that the sizes in one sentence compare: ``79.6 GiB``."""
    return f"{size_bytes / GIB:,.1f} GiB"


def size_limit(size_bytes: int) -> str:
    """A round size, such as a limit: ``64 MiB``."""
    size, unit = unit_for(size_bytes, BYTES)
    return f"{size_bytes / size:.4g} {unit}"


def duration(seconds: float) -> str:
    """``45 s``, ``2.5 minutes``, ``3.0 hours`` or ``12.0 days``."""
    for unit, size_s in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size_s:
            return f"{seconds / size_s:,.1f} {unit}"
    return f"{seconds:.3g} s"


def iso_time(unix_s: float) -> str:
    """``2026-05-13T14:30:00Z``."""
    instant = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=min(max(unix_s, 0), 2**37))
    return f"{instant:%Y-%m-%dT%H:%M:%SZ}"


def dollars(usd: float) -> str:
    """``$0.042``, ``$11.96`` or ``$8,731``."""
    if 0 < usd < 0.1:
        return f"${figure(usd)[:-1]}"
    return f"${usd:,.0f}" if usd >= 100 else f"${usd:.2f}"


def interval_text(estimate: Estimate, text: Callable[[float], str]) -> str:
    """``1.20 to 1.50``, with each end written by ``text``."""
    return f"{text(estimate['low'])} to {text(estimate['high'])}"


def price_origin(price: PriceUsed) -> str:
    return ", ".join(filter(None, (price["source"], price["date"])))


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def counted(number: int, noun: str) -> str:
    """``1 row`` or ``1,200 rows``."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def first_few(names: Iterable[object], most: int = 12) -> str:
    """A list that is short enough for a sentence, each name once: ``a, b, c and 9 more``."""
    texts = list(dict.fromkeys(map(str, names)))
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


def cell_text(value: object) -> str:
    """Any value in a table. A number has four significant digits, and an exponent only if it is extreme."""
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, float):
        return f"{value:,}" if isinstance(value, int) else str(value)
    if not 1e-5 < abs(value) < 1e15:
        return f"{value:.4g}"
    text = f"{value:,.{max(0, 3 - math.floor(math.log10(abs(value))))}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def printable(text: str) -> str:
    """One line, with control codes shown and not obeyed."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def table_text(rows: Sequence[Sequence[str]], right_aligned: Collection[int] = ()) -> str:
    """Rows in aligned columns. Lines are never wrapped or cut, so that grep finds whole rows.

    The last cell of a row shorter than the first runs on across the remaining columns.
    """
    rows = [[printable(cell) for cell in row] for row in rows]
    sized = [row if len(row) == len(rows[0]) else row[:-1] for row in rows]
    widths = [max(map(len, column)) for column in zip_longest(*sized, fillvalue="")]
    pads = [str.rjust if at in right_aligned else str.ljust for at in range(len(widths))]
    return "\n".join(
        "  ".join(pads[at](cell, widths[at]) for at, cell in enumerate(row)).rstrip() for row in rows
    )
