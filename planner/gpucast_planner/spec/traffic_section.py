"""A plan's ``traffic``: a steady rate, or a trace and how to read it."""

import base64
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np

from gpucast_data.fields import Field, declare, fields_of, size
from gpucast_data.io.cells import DATE_ORDERS
from gpucast_data.io.formatting import cell_text
from gpucast_data.io.text_files import MAX_FILE_BYTES
from gpucast_data.readers.traces.requests import TIME_UNITS_S, TRACE_ROLES, Requests
from gpucast_data.schema.errors import InputError
from gpucast_data.workloads.llm_inference import MAX_TOKENS, TrafficShape
from gpucast_planner.spec.plan import Plan, Service
from gpucast_planner.spec.sections import declared, laid_to, missing, nested, section
from gpucast_planner.spec.slo import Slo
from gpucast_planner.spec.traffic import SteadyTraffic, TraceTraffic, Traffic, excerpt

if TYPE_CHECKING:
    from gpucast_data.readers.traces.reading import RecordedTrace

_MOST_RPS = 1e7
_FEW_REQUESTS = 100
# Requests with one result settle into their queues within this many of their latencies, or seconds.
_LATENCIES_REPLAYED, _LEAST_S = 50, 20
# A small request to the service can unpack to this much.
_MOST_SERVED_REQUESTS, _MOST_SERVED_BYTES = 5_000_000, 2**29
_SOURCES = ("trace", "trace_text", "trace_base64")
_OF_A_RATE = (
    "input_tokens",
    "output_tokens",
    *(name for name in fields_of(TrafficShape) if name != "samples"),
)
_OF_A_TRACE = ("time_unit", "date_order", "lengths", "spread")
_COLUMN = Field(type="string", help="", maximum=1000)
# A trace that someone still holds, as a sweep does, is not read again.
_held: "WeakValueDictionary[object, RecordedTrace]" = WeakValueDictionary()


@dataclass(frozen=True, kw_only=True)
class TrafficSection(TrafficShape):
    rate_rps: float | None = declare(
        "number",
        "Requests a second. With a trace, the mean rate to resize it to.",
        None,
        minimum=1e-4,
        maximum=_MOST_RPS,
    )
    input_tokens: int | None = size("The mean prompt.", None, maximum=MAX_TOKENS)
    output_tokens: int | None = size("The mean output.", None, maximum=MAX_TOKENS)
    trace: str | None = declare("string", "A trace file.", None, maximum=4096)
    trace_text: str | None = declare("string", "A trace file's content.", None, maximum=MAX_FILE_BYTES)
    trace_base64: str | None = declare("string", "A trace file's bytes.", None, maximum=MAX_FILE_BYTES)
    columns: Any = nested("The trace's columns, by role.")
    time_unit: str | None = declare(
        "string", "Of a trace's times, if numbers.", None, choices=tuple(TIME_UNITS_S)
    )
    date_order: str | None = declare("string", "Of dates like 03/04/26.", None, choices=DATE_ORDERS)
    lengths: str | None = declare(
        "string", "What the lengths of a row of several requests are.", None, choices=("each", "total")
    )
    spread: bool = declare("boolean", "Spread the requests that share a rounded time.", True)
    hold_out: float = declare(
        "number",
        "The last share of a trace, left out of sizing and then replayed.",
        0.0,
        minimum=0,
        maximum=0.9,
    )

    def __post_init__(self) -> None:
        if len(sources := [name for name in _SOURCES if getattr(self, name) is not None]) > 1:
            raise InputError("trace", f"{sources[0]} and {sources[1]} cannot both be given.")
        for name in _OF_A_RATE if sources else (*_OF_A_TRACE, "columns", "hold_out"):
            if getattr(self, name) != fields_of(TrafficSection)[name].default:
                raise InputError(name, f"{name} {'does not go' if sources else 'goes only'} with a trace.")
        if self.input_tokens:
            self.check_shape(self.input_tokens)

    @property
    def is_trace(self) -> bool:
        return any(getattr(self, name) is not None for name in _SOURCES)


def traffic_section(service: Service, generates: bool = True) -> TrafficSection:
    """A model that ``generates`` nothing, such as a classifier, ends each request with its first token."""
    if service.traffic is None:
        raise missing("traffic", "{rate_rps, input_tokens, output_tokens} or {trace}")
    given = declared(TrafficSection, service.traffic, "traffic")
    if given.is_trace:
        return given
    given = given if generates else replace(given, output_tokens=1)
    for name in ("input_tokens", "output_tokens"):
        if getattr(given, name) is None:
            raise missing(f"traffic.{name}", "give it, or a trace")
    return given


def read_arrivals(
    plan: Plan, service: Service, slo: Slo, *, holds_out: bool
) -> tuple[Traffic, Traffic | None]:
    """As ``read_traffic``, for a traced model, whose requests are all alike."""
    if service.traffic is None:
        raise missing("traffic", "{rate_rps} or {trace}")
    given = declared(TrafficSection, service.traffic, "traffic")
    for name in (*_OF_A_RATE, "samples", "lengths"):
        if getattr(given, name) != fields_of(TrafficSection)[name].default:
            message = f"traffic.{name} is for an LLM. A traced model's requests have its inputs' shapes."
            raise InputError(f"traffic.{name}", message)
    if given.is_trace:
        return read_traffic(plan, given, slo, generates=False, holds_out=holds_out, has_lengths=False)
    if given.rate_rps is None:
        raise missing("traffic.rate_rps", "give it, or a trace")
    steady = SteadyTraffic(rate_rps=given.rate_rps, input_tokens=1, output_tokens=1, generates=False)
    if slo.ttft_ms:
        steady = replace(steady, least_duration_s=max(_LATENCIES_REPLAYED * slo.ttft_ms / 1000, _LEAST_S))
    return steady, None


def read_traffic(
    plan: Plan, given: TrafficSection, slo: Slo, *, generates: bool, holds_out: bool, has_lengths: bool = True
) -> tuple[Traffic, Traffic | None]:
    """The traffic to size for, and any that is held out, if this kind of plan ``holds_out``."""
    if not given.is_trace:
        if given.rate_rps is None:
            raise missing("traffic.rate_rps", "give it, or a trace")
        lengths = {name: getattr(given, name) for name in (*_OF_A_RATE, "samples")}
        return SteadyTraffic(rate_rps=given.rate_rps, generates=generates, **lengths), None
    requests = replace(recorded_trace(plan, given, has_lengths=has_lengths).requests, samples=given.samples)
    if not generates:
        requests = replace(requests, output_tokens=np.ones_like(requests.output_tokens))
    resized = given.rate_rps / TraceTraffic(requests).rate_rps if given.rate_rps else 1

    def replayed(part: Requests) -> TraceTraffic:
        if len(part) < 2 or not np.ptp(part.arrival_s):
            raise InputError("traffic.hold_out", "traffic.hold_out leaves too few requests on one side.")
        part = replace(part, arrival_s=part.arrival_s - part.arrival_s[0]) if part.arrival_s[0] else part
        kept = excerpt(part, resized, slo.allowed_misses)
        if kept is not part:
            plan.warn(
                "trace_excerpt",
                f"{len(part):,} requests are too many to replay, so {len(kept):,} were: stretches from the "
                f"trace's quietest to its busiest, joined, at {cell_text(TraceTraffic(kept).rate_rps)} a "
                "second. Hours of overload would queue for longer than they show.",
            )
        return TraceTraffic(kept, resized)

    if given.hold_out and not holds_out:
        plan.warn(
            "unused_field",
            "The whole trace was planned for: only fleet, replay, power and sweep use traffic.hold_out.",
        )
    if not (given.hold_out and holds_out):
        return replayed(requests), None
    cut = int(np.searchsorted(requests.arrival_s, requests.arrival_s[-1] * (1 - given.hold_out)))
    return replayed(requests.take(slice(cut))), replayed(requests.take(slice(cut, None)))


def recorded_trace(plan: Plan, given: TrafficSection, *, has_lengths: bool = True) -> "RecordedTrace":
    """Read the trace, and add how it was read to the plan's assumptions."""
    from gpucast_data.readers.traces.reading import TraceOptions, read_trace

    said = {name: getattr(given, name) for name in _OF_A_TRACE}
    options = TraceOptions(columns=_columns(given.columns), has_lengths=has_lengths, **said)
    if not plan.predictor.local:
        options = replace(options, most_requests=_MOST_SERVED_REQUESTS, most_bytes=_MOST_SERVED_BYTES)
    with laid_to("traffic.trace"):
        source, changed = _source(plan, given), None
        with suppress(OSError, ValueError):
            changed = isinstance(source, Path) and source.stat().st_mtime_ns
        key = source, changed, repr(options)
        trace = _held[key] = _held.get(key) or read_trace(source, options)
    if TraceTraffic(trace.requests).rate_rps > _MOST_RPS:
        raise InputError(
            "traffic.time_unit",
            f"The trace has over {_MOST_RPS:,.0f} requests a second. Check its times and traffic.time_unit.",
        )
    plan.assumptions.append(trace.reading)
    plan.notices += trace.notices
    if len(trace.requests) < _FEW_REQUESTS:
        plan.warn(
            "short_trace",
            f"The trace has only {len(trace.requests)} requests, too few to show how queues build.",
        )
    return trace


def _source(plan: Plan, given: TrafficSection) -> Path | bytes:
    if given.trace is not None:
        return plan.path(given.trace, "traffic.trace")
    if given.trace_base64 is None:
        return (given.trace_text or "").encode(errors="replace")
    try:
        return base64.b64decode("".join(given.trace_base64.split()), validate=True)
    except ValueError as error:
        raise InputError("trace", "trace_base64 is not base64. Give text as trace_text.") from error


def _columns(given: Any) -> dict[str, str | None]:
    """A role that is given as null has no column."""
    names = section(given, "traffic.columns", dict.fromkeys(TRACE_ROLES, _COLUMN))
    return {role: name for role, name in names.items() if name is not None or role in (given or ())}
