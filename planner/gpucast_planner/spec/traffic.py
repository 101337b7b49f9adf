"""The load on a fleet: a steady rate or a recorded trace, at any multiple of its size."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from gpucast_data.readers.traces.prefixes import Prefixes
from gpucast_data.readers.traces.requests import MAX_REQUESTS, Requests
from gpucast_data.schema.errors import InputError
from gpucast_data.workloads.llm_inference import TrafficShape
from gpucast_models.workloads.llm_serving.simulator.drawn_traffic import arriving, ramp_s

# Steady traffic is replayed until queues settle, and with enough requests for a 99th percentile.
_LEAST_REQUESTS, _MOST_REQUESTS = 3000, 20_000
_FEWEST_PROMPTS, _MOST_STEADY_REQUESTS = 200, 500_000
_LEAST_DURATION_S = 240
_SECONDS_A_TOKEN = 0.5
# The rate is lower while the first conversations fill up, so a replay lasts this many times as long as that.
_RAMPS = 10
# A resized trace follows the rate over this many requests, which leaves out the chance gaps between them.
_REQUESTS_A_KNOT = 32
# A long trace is replayed as an excerpt of about this many requests, in so many stretches if they are long.
_EXCERPT_REQUESTS, _STRETCHES = 200_000, 128
_SHORT_EXCERPT_REQUESTS = 16_000
_LEAST_EXCERPT_S, _LEAST_STRETCH_S = 600, 30
# A bucket's key is this times the doublings of its input, plus those of its output.
_SIDE = 64


class Traffic(ABC):
    rate_rps: float

    @abstractmethod
    def requests(self, scale: float = 1) -> Requests:
        """Seeded requests at ``scale`` times the rate."""

    @abstractmethod
    def affordable_scale(self) -> float:
        """The largest scale at which a replay is both quick and long enough."""

    def largest_scale(self) -> float:
        """The largest scale that ``requests`` accepts."""
        return math.inf

    def shortened(self, allowed_misses: float) -> "Traffic":
        """Like traffic that is quicker to replay, for a first look at candidates."""
        return self

    def redrawn(self, seed: int) -> "Traffic | None":
        """The same traffic with other chances. None for a trace."""
        return None


@dataclass(frozen=True, kw_only=True)
class SteadyTraffic(TrafficShape, Traffic):
    """Poisson arrivals."""

    rate_rps: float
    input_tokens: int
    output_tokens: int
    generates: bool = True
    seed: int = 0
    least_duration_s: float = _LEAST_DURATION_S

    def requests(self, scale: float = 1) -> Requests:
        rate_rps = self.rate_rps * scale
        fewest, most = (
            max(_LEAST_REQUESTS // self.samples, _FEWEST_PROMPTS),
            _MOST_STEADY_REQUESTS // self.samples,
        )
        count = int(np.clip(rate_rps * self._duration_s(), fewest, most))
        requests = arriving(self, self.input_tokens, self.output_tokens, rate_rps, count, self.seed)
        return (
            requests
            if self.generates
            else replace(requests, output_tokens=np.ones_like(requests.output_tokens))
        )

    def affordable_scale(self) -> float:
        return _MOST_REQUESTS / (self.rate_rps * self.samples * self._duration_s())

    def redrawn(self, seed: int) -> Traffic:
        return replace(self, seed=seed)

    def _duration_s(self) -> float:
        return max(self.least_duration_s, _SECONDS_A_TOKEN * self.output_tokens, _RAMPS * ramp_s(self))


class TraceTraffic(Traffic):
    """``size`` multiplies the recorded rate."""

    def __init__(self, recorded: Requests, size: float = 1) -> None:
        self._recorded, self._size = recorded, size
        self.rate_rps = size * len(recorded) / float(np.ptp(recorded.arrival_s))

    def requests(self, scale: float = 1) -> Requests:
        """A resized trace keeps the shape of the rate over time, and draws lengths from nearby requests."""
        recorded, scale = self._recorded, scale * self._size
        if scale == 1:
            return recorded
        count = max(round(len(recorded) * scale), 2)
        if count > MAX_REQUESTS:
            raise InputError(
                "traffic",
                f"At that rate the trace has over {MAX_REQUESTS:,} requests. Shorten it.",
                "too_large",
            )
        random = np.random.default_rng(0)
        if recorded.prefixes:
            return _by_conversation(recorded, recorded.prefixes, scale, random)
        if scale < 1:
            return recorded.take(np.sort(random.permutation(len(recorded))[:count]))
        last = len(recorded) - 1
        knots = np.append(np.arange(0, last, _REQUESTS_A_KNOT), last)
        places = np.sort(random.uniform(0, last, count))
        nearby = np.abs(places + random.uniform(-_REQUESTS_A_KNOT, _REQUESTS_A_KNOT, count))
        like = recorded.take(np.round(nearby).astype(np.intp) % len(recorded))
        return replace(like, arrival_s=np.interp(places, knots, recorded.arrival_s[knots]))

    def affordable_scale(self) -> float:
        return max(_MOST_REQUESTS / len(self._recorded), 1) / self._size

    def largest_scale(self) -> float:
        return MAX_REQUESTS / len(self._recorded) / self._size

    def shortened(self, allowed_misses: float) -> Traffic:
        recorded = self._recorded
        share = _SHORT_EXCERPT_REQUESTS / min(self._size, 1) / len(recorded)
        kept = _stretches(recorded, share, allowed_misses)
        return self if kept is recorded else TraceTraffic(kept, self._size)


def _by_conversation(
    recorded: Requests, prefixes: Prefixes, scale: float, random: np.random.Generator
) -> Requests:
    """Whole conversations are dropped, or copied a little earlier or later, so that as much is shared."""
    copies, span_s = math.ceil(scale), float(recorded.arrival_s[-1])
    names, family = np.unique(prefixes.families, return_inverse=True)
    copy, request = np.divmod(np.arange(copies * len(recorded)), len(recorded))
    draws, shifts = random.random((2, copies, len(names)))[:, copy, family[request]]
    shift_s = (copy > 0) * (2 * shifts - 1) * min(_REQUESTS_A_KNOT / len(recorded), 1) * span_s
    arrival_s = span_s - np.abs(span_s - np.abs(recorded.arrival_s[request] + shift_s))
    every = replace(recorded.take(request), arrival_s=arrival_s, prefixes=prefixes.repeated(copies))
    # The last of the recorded requests stays, as it says how long the trace is.
    kept = np.flatnonzero((copy + draws < scale) | ((copy == 0) & (request >= len(recorded) - 2)))
    return every.take(kept[np.argsort(arrival_s[kept], kind="stable")])


def excerpt(recorded: Requests, size: float, allowed_misses: float) -> Requests:
    """As much of a long trace as is replayed."""
    span_s = float(recorded.arrival_s[-1])
    wanted = max(_EXCERPT_REQUESTS / min(size, 1), len(recorded) * _LEAST_EXCERPT_S / span_s)
    return _stretches(recorded, min(wanted, MAX_REQUESTS / 2 / min(size, 1)) / len(recorded), allowed_misses)


def _stretches(recorded: Requests, share: float, allowed_misses: float) -> Requests:
    """A share of a trace: stretches in their order, whose loads are spread as those of the whole are."""
    times_s, span_s = recorded.arrival_s, float(recorded.arrival_s[-1])
    if share > 0.5:
        return recorded
    count = int(np.clip(share * span_s / _LEAST_STRETCH_S, 8, _STRETCHES))
    edges_s, stretch_s = np.linspace(0, span_s, round(count / share) + 1, retstep=True)
    edges = np.append(np.searchsorted(times_s, edges_s[:-1]), len(recorded))
    sizes = np.diff(edges)
    loads = sum(
        np.add.reduceat(tokens, edges[:-1]) * (sizes > 0) / tokens.sum()
        for tokens in (recorded.input_tokens, recorded.output_tokens)
    )
    ranked = np.argsort(loads, kind="stable")
    ranks = ((np.arange(count) + 0.5) * len(ranked) / count).astype(int)
    # A strict SLO turns on rarer peaks than the last of these stands for.
    ranks[-1] = max(
        ranks[-1], np.searchsorted(np.cumsum(sizes[ranked]), (1 - allowed_misses / 2) * len(recorded))
    )
    chosen = np.sort(ranked[ranks])
    kept = recorded.take(np.concatenate([np.arange(edges[at], edges[at + 1]) for at in chosen]))
    arrival_s = kept.arrival_s - np.repeat((chosen - np.arange(count)) * stretch_s, sizes[chosen])
    return replace(kept, arrival_s=arrival_s)


@dataclass(frozen=True)
class Buckets:
    """Requests grouped by input and output length, each side by doublings."""

    keys: NDArray[np.int64]
    shares: NDArray[np.float64]
    input_tokens: NDArray[np.float64]
    """Each bucket's mean."""
    output_tokens: NDArray[np.float64]
    reusable_tokens: NDArray[np.float64]
    samples: int

    @classmethod
    def of(cls, requests: Requests) -> "Buckets":
        keys, bucket, counts = np.unique(_keys(requests), return_inverse=True, return_counts=True)
        columns = requests.input_tokens, requests.output_tokens, requests.reusable_tokens()
        inputs, outputs, reusable = (np.bincount(bucket, tokens) / counts for tokens in columns)
        return cls(keys, counts / len(requests), inputs, outputs, reusable, requests.samples)

    def index(self, requests: Requests) -> NDArray[np.intp]:
        """Each request's bucket. One that has none takes the nearest."""
        keys, back = np.unique(_keys(requests), return_inverse=True)
        inputs, outputs = (
            np.abs(asked[:, None] - known)
            for asked, known in zip(np.divmod(keys, _SIDE), np.divmod(self.keys, _SIDE), strict=True)
        )
        nearest: NDArray[np.intp] = (2 * inputs + outputs).argmin(axis=1)[back]
        return nearest

    def longest_tokens(self, bucket: int) -> tuple[int, int]:
        """The longest input and output that a bucket holds."""
        inputs, outputs = divmod(int(self.keys[bucket]), _SIDE)
        return 2**inputs, 2**outputs


def _keys(requests: Requests) -> NDArray[np.int64]:
    inputs = np.ceil(np.log2(np.maximum(requests.input_tokens, 128)))
    outputs = np.ceil(np.log2(np.maximum(requests.output_tokens, 16)))
    keys: NDArray[np.int64] = (inputs * _SIDE + outputs).astype(np.int64)
    return keys
