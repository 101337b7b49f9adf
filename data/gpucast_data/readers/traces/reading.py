"""Request traces: Azure's, BurstGPT's and Mooncake's as they are, or a user's own table or JSON log.

Cached and reasoning tokens are added to a length only where the provider counts them apart. Up to 1% of rows
at each end are left out if they are far from the rest, and so are rows with no lengths.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucast_data.io.formatting import GIB, cell_text, duration
from gpucast_data.io.text_files import check_size
from gpucast_data.readers.traces.block_hashes import MOST_BLOCKS, block_tokens_of, prefixes_of
from gpucast_data.readers.traces.columns import is_counted_apart, unused_notices
from gpucast_data.readers.traces.prefixes import Prefixes
from gpucast_data.readers.traces.requests import Requests
from gpucast_data.readers.traces.rows import TraceRows
from gpucast_data.readers.traces.times import Clock, Floats
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.notices import Notice
from gpucast_data.workloads.llm_inference import MAX_TOKENS

MAX_TRACE_REQUESTS = 40_000_000
MAX_TRACE_BYTES = 2 * GIB
_LENGTHS_BY_WORD = {"total": "total", "sum": "total", "avg": "each", "average": "each", "mean": "each"}


@dataclass(frozen=True, kw_only=True)
class TraceOptions:
    """What a user can say of a trace. The ``traffic`` keys of the same names describe them."""

    columns: Mapping[str, str | None] = field(default_factory=dict)
    time_unit: str | None = None
    date_order: str | None = None
    lengths: str | None = None
    spread: bool = True
    has_lengths: bool = True
    """If not, only times are read, and every request has one token each way."""
    most_requests: int = MAX_TRACE_REQUESTS
    most_bytes: int = MAX_TRACE_BYTES


@dataclass(frozen=True)
class RecordedTrace:
    requests: Requests
    """From time 0."""
    reading: str
    """The columns, the span and the mean rate, as a sentence."""
    notices: list[Notice]


def read_trace(source: str | Path | bytes, options: TraceOptions | None = None) -> RecordedTrace:
    """Read a file, or its content, gzipped or not."""
    options = options or TraceOptions()
    check_size(source, options.most_bytes, options.most_requests)
    rows = TraceRows(source, options.columns, options.most_requests, options.has_lengths)
    columns, notices = rows.columns, _left_out_notices(rows)
    _check_count(rows.count + bool(rows.count and columns.count), options)
    clock = Clock(columns.time, rows.place, rows.pop("#kept"), options.time_unit)
    seconds = _seconds(rows, clock, options.date_order)
    counts = rows.pop(columns.count).astype(np.int64) if columns.count else None
    ones: list[NDArray[Any]] = [np.ones(rows.count, np.int32)] * 2
    lengths = _lengths(rows, counts, options.lengths, notices) if options.has_lengths else ones
    prefixes, sharing = _prefixes(rows, lengths[0], notices)
    requests = _in_order(clock, Requests(seconds, lengths[0], lengths[1], prefixes), counts, options)
    if not (span_s := float(requests.arrival_s[-1])):
        raise InputError("trace", f"Every request in the trace has the same {clock.name}, so it has no rate.")
    if empty := int(((requests.input_tokens == 0) | (requests.output_tokens == 0)).sum()):
        text = f"{empty:,} requests in the trace have no input or no output, and were given one token."
        notices.append(Notice("lengths_assumed", text))
    inputs, outputs = (
        np.maximum(it, 1, dtype=np.int64) for it in (requests.input_tokens, requests.output_tokens)
    )
    times = [columns.date, columns.time] if columns.date and clock.used_days else [columns.time]
    sides = [
        [first, *(it for it in rest if it in rows.stand_ins)] for first, *rest in columns.lengths.values()
    ]
    used = {*times, *chain(*sides, *columns.parts.values()), columns.count or "", columns.hashes or ""}
    read = f", and its lengths from {' and '.join(map(' or '.join, sides))}" * options.has_lengths
    return RecordedTrace(
        Requests(requests.arrival_s, inputs, outputs, requests.prefixes),
        f"The trace's time was read from {' and '.join(times)} ({clock.form}){read}: "
        f"{len(requests):,} requests over "
        f"{duration(span_s)}, a mean of {cell_text(len(requests) / span_s)} a second.{sharing}",
        [*clock.notices, *notices, *unused_notices(rows.names, columns, used)],
    )


def _check_count(count: int, options: TraceOptions) -> None:
    if not 2 <= count <= options.most_requests:
        raise InputError("trace", f"A trace needs 2 to {options.most_requests:,} requests, got {count:,}.")


def _left_out_notices(rows: TraceRows) -> list[Notice]:
    if not len(left_out := rows.pop("#left out")):
        return []
    first = f"The first is {rows.place.lower()} {left_out[0]}."
    if len(left_out) > rows.count:
        raise InputError("trace", f"Most rows of the trace have no lengths. {first}")
    text = f"Left out {len(left_out):,} of the trace's rows, which have no lengths. {first}"
    return [Notice("rows_left_out", text)]


def _seconds(rows: TraceRows, clock: Clock, date_order: str | None) -> Floats:
    """In the file's order."""
    columns = rows.columns
    read = {name: partial(dates.read, date_order, relative=True) for name, dates in rows.dates.items()}
    days = read.get(columns.date or "")
    if columns.time in read:
        return clock.from_instants(read[columns.time](), days)
    names = (columns.time, *(names[0] for names in columns.lengths.values()))
    is_burst_gpt = names == ("timestamp", "request_tokens", "response_tokens")
    is_like_mooncake = rows.place == "Request" or "hash_ids" in rows.names
    is_mooncake = is_like_mooncake and names == ("timestamp", "input_length", "output_length")
    return clock.from_numbers(
        rows.pop(columns.time), "ms" if is_mooncake else "s" if is_burst_gpt else None, days
    )


def _prefixes(
    rows: TraceRows, input_tokens: NDArray[Any], notices: list[Notice]
) -> tuple[Prefixes | None, str]:
    """What the prompts share, and a sentence that says so."""
    if not rows.blocks:
        return None, ""
    name, counts = rows.columns.hashes, rows.pop("#blocks")
    if rows.blocks > MOST_BLOCKS:
        reason = f"it has over {MOST_BLOCKS:,} ids. Shorten the trace"
    elif (block_tokens := block_tokens_of(counts, input_tokens)) is None:
        reason = "no size of block gives the prompts so many ids. Give one for each 512 tokens"
    else:
        prefixes = prefixes_of(rows.pop("#hashes"), counts, input_tokens, block_tokens)
        share = prefixes.seen_tokens.sum() / max(input_tokens.sum(), 1)
        said = (
            f" By its {name}, in blocks of {block_tokens:,}, {share:.0%} of the prompts' tokens are repeats."
        )
        return prefixes if share else None, said
    text = f"The trace's {name} was not used, as {reason}, or set serving.prefix_cache_hit_rate."
    notices.append(Notice("unused_column", text))
    return None, ""


def _in_order(
    clock: Clock, rows: Requests, counts: NDArray[np.int64] | None, options: TraceOptions
) -> Requests:
    """One for each request, from time 0, without the strays."""
    is_sorted = (rows.arrival_s[1:] >= rows.arrival_s[:-1]).all()
    order = None if is_sorted else np.argsort(rows.arrival_s, kind="stable")
    kept = clock.without_strays(rows.arrival_s if order is None else rows.arrival_s[order], order)
    rows = rows.take(chosen := kept if order is None else order[kept])
    seconds = rows.arrival_s
    seconds -= seconds[0]
    if seconds[-1] > 1e-3:  # Times since 1970 are exact to a microsecond.
        seconds.round(6, out=seconds)
    step_s = clock.step_s(seconds, counts is not None) if options.spread else 0
    if counts is not None:
        _check_count(int(counts[chosen].sum()), options)
        rows = rows.take(np.repeat(np.arange(len(rows)), counts[chosen]))
    if step_s:
        seconds = rows.arrival_s
        seconds += np.random.default_rng(0).uniform(0, step_s, len(seconds))
        seconds.sort()
        seconds -= seconds[0]
    return rows


def _lengths(
    rows: TraceRows, counts: NDArray[np.int64] | None, said: str | None, notices: list[Notice]
) -> list[NDArray[Any]]:
    """Each side's tokens for one request."""
    lengths = [_with_parts(rows, side, notices) for side in rows.columns.lengths]
    if counts is not None and (counts != 1).any():
        words = rows.columns.lengths["input_tokens"][0].split("_")
        named = next(filter(None, map(_LENGTHS_BY_WORD.get, words)), None)
        # Totals grow with the count, and means do not.
        logs = np.log(np.maximum(lengths[0], 1))
        grows = np.std(logs - np.log(counts)) < np.std(logs) - 1e-6
        are_totals = (said or named) == "total" if said or named else grows
        lengths = [tokens / counts for tokens in lengths] if are_totals else lengths
        taken, other = ("their total", "each") if are_totals else ("those of each one", "total")
        text = f"The trace's {rows.columns.count} was taken as the requests in each row"
        advice = "" if said else f" If they are not, set traffic.lengths to {other}."
        notices.append(Notice("lengths_assumed", f"{text}, and the row's lengths as {taken}.{advice}"))
    return [np.minimum(tokens.round(), MAX_TOKENS).astype(np.int32) for tokens in lengths]


def _with_parts(rows: TraceRows, side: str, notices: list[Notice]) -> NDArray[Any]:
    """With the cached or reasoning tokens that its column leaves out."""
    length = rows.columns.lengths[side][0]
    tokens, parts = rows.pop(length), {name: rows.pop(name) for name in rows.columns.parts[side]}
    apart = [name for name in parts if is_counted_apart(side, length, name) or (parts[name] > tokens).any()]
    # A gateway may give one figure under two providers' names.
    for part in {parts[name].tobytes(): parts[name] for name in apart}.values():
        tokens += part
    for name, part in parts.items():
        share = float(part.sum(dtype=float) / max(tokens.sum(dtype=float), 1))
        is_hit = side == "input_tokens" and share >= 0.01 and not re.search("creation|write", name)
        advice = f" To plan for that, set serving.prefix_cache_hit_rate to {share:.2f}." if is_hit else ""
        taken = "added to" if name in apart else "taken as part of"
        text = f"The trace's {name} was {taken} {length}, and is {share:.0%} of it.{advice}"
        notices.append(Notice("lengths_assumed", text))
    return tokens
