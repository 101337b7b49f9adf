"""Answers as tables for people."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from gpucast.cli.output import print_table, print_warning, print_warnings
from gpucast_data.io.formatting import (
    BYTES,
    MIB,
    TIME_MS,
    Units,
    figure,
    first_few,
    interval_text,
    quantity,
    unit_for,
)
from gpucast_data.schema.answers import Answer, ErrorAnswer, failed

_Answer = TypeVar("_Answer", bound=Answer)

# For each estimate: its label, the target whose basis it shares, and its units by size.
_ESTIMATES = {
    "runtime_ms": ("runtime", "runtime", TIME_MS),
    "power_w": ("power", "power", ((1, "W"),)),
    "energy_j": ("energy", None, ((1e-6, "uJ"), (1e-3, "mJ"), (1, "J"), (1e3, "kJ"))),
    "memory_bytes": ("memory", "memory", BYTES),
}
_FLOP_UNITS = ((1, "FLOP"), (1e6, "MFLOP"), (1e9, "GFLOP"), (1e12, "TFLOP"), (1e15, "PFLOP"))
_PLACES_NAMED = 3


def print_answer(
    answer: _Answer,
    estimates: Mapping[str, tuple[str, str | None, Units]] | None = None,
    facts: Iterable[tuple[str, str]] = (),
    details: Callable[[_Answer], None] | None = None,
) -> None:
    """One answer in full, then its warnings on stderr.

    A whole workload adds ``estimates`` above the common ones (or relabels those), rows of ``facts``, and
    ``details`` such as a breakdown.
    """
    labelled = {**(estimates or {}), **_ESTIMATES, **(estimates or {})}
    fields: Mapping[str, Any] = answer
    too_long = (fields.get("overflow") or {}).get("part") == "context"
    backend = f", {answer['backend']}" if answer.get("backend") else ""
    print_table([(f"{answer['op']} on {answer['gpu']} ({answer['dtype']}{backend})",)])
    print()
    rows = [("", "estimate", "90% interval", "basis")]
    for key, (label, target, units) in labelled.items():
        estimate = fields[key]
        size, unit = unit_for(estimate["value"], units)
        interval = f"{figure(estimate['low'] / size)} to {figure(estimate['high'] / size)} {unit}"
        rows.append((label, quantity(estimate["value"], units), interval, fields["basis"].get(target, "")))
    print_table(rows)
    print()
    print_table(
        [
            *facts,
            ("work", quantity(answer["flops"], _FLOP_UNITS)),
            ("speed of light", quantity(answer["speed_of_light_ms"], TIME_MS)),
            ("bound", answer["bound"]),
            ("fits in the context" if too_long else "fits in memory", _yes_or_no(answer["fits"])),
            ("model version", answer["model_version"]),
        ]
    )
    if details:
        print()
        details(answer)
    print_warnings(answer["warnings"])


def print_answers(answers: Iterable[tuple[str, Answer | ErrorAnswer]]) -> None:
    """A row for each answer, in fixed units so that rows compare. Each warning is printed once."""
    figures = ("runtime ms", "90% interval", "power W", "memory MiB")
    rows: list[tuple[str, ...]] = [("", "op", "gpu", "dtype", *figures, "fits", "bound", "runtime basis")]
    places_by_warning = defaultdict(list)
    for place, answer in answers:
        if failed(answer):
            rows.append((place, f"error: {answer['error']['message']}"))
        else:
            rows.append((place, *_summary(answer)))
            for warning in answer["warnings"]:
                places_by_warning[warning].append(place)
    print_table(rows, right_aligned=range(4, 8))
    for warning, places in places_by_warning.items():
        print_warning(f"{first_few(places, _PLACES_NAMED)}: {warning}")


def _summary(answer: Answer) -> tuple[str, ...]:
    runtime_ms = answer["runtime_ms"]
    return (
        answer["op"],
        answer["gpu"],
        answer["dtype"],
        figure(runtime_ms["value"]),
        interval_text(runtime_ms, figure),
        figure(answer["power_w"]["value"]),
        figure(answer["memory_bytes"]["value"] / MIB),
        _yes_or_no(answer["fits"]),
        answer["bound"],
        answer["basis"]["runtime"],
    )


def _yes_or_no(value: bool) -> str:
    return "yes" if value else "NO"
