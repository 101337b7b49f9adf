"""Prometheus's time series, and the files that hold them: the text format, OpenMetrics and the API's JSON."""

import math
import re
from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import msgspec
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from gpucast_data.io.json_text import parse_json_sequence
from gpucast_data.io.record_batches import OPENS_JSON, whole_text
from gpucast_data.readers.cluster.bad_rows import BadRows
from gpucast_data.readers.cluster.exports import how_to_export
from gpucast_data.readers.cluster.job_columns import Floats
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.notices import Notice

MAX_SAMPLES = 50_000_000
_WANTED = ("DCGM_FI_", "vllm:", "vllm_")
_SAMPLE = re.compile(
    r'([\w:]+\s*(?:\{(?:[^"}]++|"(?:[^"\\]++|\\.)*+")*+\})?)\s+(\S+)(?:\s+([^\s#]+))?(?:\s+\d+)?\s*(?:#.*)?'
)
# Later than the year 5000, in seconds.
_MILLISECONDS = 1e11
_GAP_SPACINGS = 3

_Key = tuple[str, tuple[tuple[str, str], ...]]


class Series(NamedTuple):
    labels: Mapping[str, str]
    times_s: Floats
    """Rising, or NaN where an exporter's page was saved with no time."""
    values: Floats

    def increases(self) -> Floats:
        """A counter's, from each sample to the next. One that falls has started again from 0."""
        steps = np.diff(self.values)
        return np.where(steps < 0, self.values[1:], steps)


def usual_spacing_s(series: Iterable[Series]) -> float:
    """NaN if no series has two timed samples."""
    medians = [np.median(np.diff(one.times_s)) for one in series if np.isfinite(one.times_s[1:]).any()]
    return float(np.median(medians)) if medians else math.nan


def is_gap(steps_s: Floats, spacing_s: float) -> np.typing.NDArray[np.bool_]:
    """Which times between two samples are too long to say what happened in them."""
    return steps_s > _GAP_SPACINGS * spacing_s


@dataclass(frozen=True)
class Metrics:
    series: Mapping[str, list[Series]]
    notices: tuple[Notice, ...] = ()

    def named(self, *names: str) -> list[Series]:
        """Those of the first name that has any, as metrics are renamed between releases."""
        return next(filter(None, map(self.series.get, names)), [])


class _Result(msgspec.Struct):
    metric: dict[str, str]
    values: list[tuple[float, str]] = []
    value: tuple[float, str] | None = None


class _Results(msgspec.Struct):
    result: list[_Result]


class QueryAnswer(msgspec.Struct):
    """What ``/api/v1/query`` and ``/api/v1/query_range`` answer."""

    status: str
    data: _Results | None = None
    error: str = ""
    warnings: list[str] = []

    def samples(self) -> Iterator[tuple[dict[str, str], Floats]]:
        """Each series' labels, and its rows of time and value."""
        for result in self.data.result if self.data else ():
            pairs = [result.value] if result.value else result.values
            yield result.metric, np.array([(time_s, float(value)) for time_s, value in pairs]).reshape(-1, 2)


class SampleStore:
    """Gathers the samples of several files and queries."""

    def __init__(self) -> None:
        self._samples: dict[_Key, array[float]] = {}
        self._count = 0
        self.notices: list[Notice] = []

    def add(self, name: str, labels: Mapping[str, str], samples: Floats) -> None:
        self._of(name, labels).frombytes(samples.tobytes())
        self._grow(len(samples))

    def add_file(self, blocks: Iterator[str], name: str | None = None) -> None:
        """``name`` tells a file from the others, whose series may have the same labels."""
        first, before = next(blocks, ""), self._count
        if OPENS_JSON.match(first):
            self._add_json(whole_text(chain([first], blocks), "metrics", "Split it, or give prometheus."))
        else:
            self._add_text(chain([first], blocks), name)
        if self._count == before:
            message = (
                "It has no metric of dcgm-exporter or vLLM. A function in a query drops the metric's name."
            )
            raise InputError("metrics", f"{message} {how_to_export('metrics')}", "unreadable_file")

    def metrics(self) -> Metrics:
        series: dict[str, list[Series]] = {}
        while self._samples:
            (name, labels), samples = self._samples.popitem()
            times_s, values = np.frombuffer(samples).reshape(-1, 2).T
            kept = np.flatnonzero(np.isfinite(values))
            if np.isfinite(times_s).any():  # Pages and files may overlap.
                kept = kept[np.isfinite(times_s[kept])]
                kept = kept[np.unique(times_s[kept], return_index=True)[1]]
            if len(kept):
                series.setdefault(name, []).append(Series(dict(labels), times_s[kept], values[kept]))
        return Metrics({name: found[::-1] for name, found in series.items()}, tuple(self.notices))

    def _of(self, name: str, labels: Mapping[str, str]) -> "array[float]":
        # OpenTelemetry's collectors replace the colon. An empty label is the same as none.
        kept = tuple(sorted(item for item in labels.items() if item[1] and item[0] != "__name__"))
        return self._samples.setdefault((name.replace("vllm_", "vllm:", 1), kept), array("d"))

    def _grow(self, count: int) -> None:
        self._count += count
        if self._count > MAX_SAMPLES:
            raise InputError(
                "metrics", f"The metrics have over {MAX_SAMPLES:,} samples. Give fewer.", "too_large"
            )

    def _add_json(self, text: str) -> None:
        try:
            answers = msgspec.json.Decoder(QueryAnswer | list[QueryAnswer]).decode_lines(text)
            for answer in (one for it in answers for one in (it if isinstance(it, list) else [it])):
                if answer.status != "success":
                    raise InputError("metrics", f"It holds an error from Prometheus: {answer.error[:300]}")
                for labels, samples in answer.samples():
                    if labels.get("__name__", "").startswith(_WANTED):
                        self.add(labels["__name__"], labels, samples)
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
            list(parse_json_sequence(text, "metrics"))  # Says where the fault is, if it is not JSON.
            message = f"It is not the answer to a Prometheus query: {error}."
            raise InputError("metrics", message, "unreadable_file") from error

    def _add_text(self, blocks: Iterable[str], file: str | None) -> None:
        """Each series' name and labels are parsed once, however many samples it has."""
        bad, number = BadRows("metrics"), 0
        known: dict[str, array[float]] = {}
        for block in blocks:
            count = 0
            for line in map(str.strip, block.removesuffix("\n").split("\n")):
                number += 1
                if not line.startswith(_WANTED):
                    continue
                try:
                    series, value, time = found.groups() if (found := _SAMPLE.fullmatch(line)) else ()
                    time_s = float(time or "nan")
                    sample = (time_s / 1000 if time_s > _MILLISECONDS else time_s, float(value))
                    if series not in known:
                        (family,) = text_string_to_metric_families(f"{series} 0")
                        name, labels, *_ = family.samples[0]
                        is_own = file and not name.startswith("DCGM")  # DCGM's labels name the GPU.
                        known[series] = self._of(
                            name, ({"instance": file} if is_own and file else {}) | labels
                        )
                except (ValueError, IndexError):
                    bad.add([number], "a sample that cannot be read")
                else:
                    known[series].extend(sample)
                    count += 1
            self._grow(count)
        self.notices += bad.notices()
