"""vLLM's metrics, as ``vllm/v1/metrics/loggers.py`` names them, gathered by server and cut into windows."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from gpucast_data.readers.cluster.job_columns import Floats
from gpucast_data.readers.cluster.metrics import Metrics, Series, is_gap, usual_spacing_s
from gpucast_data.readers.cluster.prometheus import Exporter

# Each has its names, today's first.
_COUNTERS = {
    "requests": ("request_prompt_tokens_count", "request_success_total"),
    "input_tokens": ("request_prompt_tokens_sum", "prompt_tokens_total"),
    "output_tokens": ("request_generation_tokens_sum", "generation_tokens_total"),
    "generated_tokens": ("generation_tokens_total", "request_generation_tokens_sum"),
    "first_tokens": ("time_to_first_token_seconds_count",),
    "ttft_s": ("time_to_first_token_seconds_sum",),
    "decode_s": ("inter_token_latency_seconds_sum", "time_per_output_token_seconds_sum"),
    "queue_s": ("request_queue_time_seconds_sum",),
    "looked_up_tokens": ("prefix_cache_queries_total", "gpu_prefix_cache_queries_total"),
    "hit_tokens": ("prefix_cache_hits_total", "gpu_prefix_cache_hits_total"),
    "fetched_tokens": ("external_prefix_cache_hits_total",),
    "drafts": ("spec_decode_num_drafts_total",),
    "drafted_tokens": ("spec_decode_num_draft_tokens_total",),
    "accepted_tokens": ("spec_decode_num_accepted_tokens_total",),
}
_GAUGES = {
    "running": ("num_requests_running",),
    "waiting": ("num_requests_waiting",),
    "cache_share": ("kv_cache_usage_perc", "gpu_cache_usage_perc"),
}
_COARSE = {
    "input_buckets": ("request_prompt_tokens_bucket",),
    "output_buckets": ("request_generation_tokens_bucket",),
    "ttft_buckets": ("time_to_first_token_seconds_bucket",),
    "tpot_buckets": ("request_time_per_output_token_seconds_bucket",),
    "created": ("request_prompt_tokens_created",),
}
_CONFIG = "vllm:cache_config_info"
_NAMES = {
    column: [f"vllm:{name}" for name in names] for column, names in (_COUNTERS | _GAUGES | _COARSE).items()
}
VLLM_EXPORTER = Exporter(
    signs=(*_NAMES["running"], *_NAMES["requests"][:1]),
    samples=150_000,
    counters=tuple(dict.fromkeys(name for column in (*_COUNTERS, *_GAUGES) for name in _NAMES[column])),
    coarse=(_CONFIG, *(name for column in _COARSE for name in _NAMES[column])),
)
_NEEDED = {"requests", "input_tokens", "output_tokens"}
_WITHIN_A_SERVER = ("engine", "le", "finished_reason")
# A window is five minutes, or longer to hold so many requests that chance makes no peak.
_WINDOW_S, _LONGEST_WINDOW_S, _WINDOW_REQUESTS, _FEWEST_WINDOWS = 300, 3600, 500, 8
_MOST_WINDOWS = 100_000
_FULL_CACHE, _FEWEST_SIGHTINGS = 0.85, 3


@dataclass(frozen=True, eq=False)
class VllmServer:
    labels: Mapping[str, str]
    series: Mapping[str, list[Series]]
    """By column. Each data-parallel engine has its own."""
    cache_config: Mapping[str, str]
    is_snapshot: bool
    """The metrics are of one moment, so the counters are totals since the server started."""

    @property
    def engines(self) -> int:
        return len({one.labels.get("engine") for one in self.series["requests"]})

    @property
    def cache_tokens(self) -> float:
        """Of one engine, or NaN. vLLM adds up the blocks of all its engines."""
        blocks, size = (self.cache_config.get(name, "") for name in ("num_gpu_blocks", "block_size"))
        is_told = all(it.isdecimal() and len(it) < 12 and int(it) for it in (blocks, size))
        return int(blocks) * int(size) / self.engines if is_told else math.nan

    @cached_property
    def restarts_s(self) -> Floats:
        """The first sample after each. A counter may have grown past its old value by then."""
        counters = [one for column in _COUNTERS for one in self.series.get(column, ())]
        return np.unique(np.concatenate([one.times_s[1:][np.diff(one.values) < 0] for one in counters]))

    @cached_property
    def totals(self) -> dict[str, float]:
        return {name: sum(self._growth(one)[-1] for one in self.series.get(name, ())) for name in _COUNTERS}

    def buckets(self, column: str) -> Iterator[tuple[float, float]]:
        """Each upper bound, with the requests that were within it."""
        for one in self.series.get(column, ()):
            bound = float(pd.to_numeric(one.labels.get("le", ""), errors="coerce"))
            if bound > 0:
                yield bound, one.values[-1] if len(one.values) == 1 else self._growth(one)[-1]

    def windows(self, edges_s: Floats, spacing_s: float) -> pd.DataFrame:
        """What each counter gained between the edges, the seconds that it was ``up`` and those ``seen``.

        A counter runs on through a gap in the samples, so what it gained is spread evenly over the gap.
        """
        times_s = self.series["requests"][0].times_s
        first = max(int(np.searchsorted(edges_s, times_s[0], "right")) - 1, 0)
        edges_s = edges_s[first : np.searchsorted(edges_s, times_s[-1]) + 1]

        def gains(at_s: Floats, growth: Floats) -> Floats:
            return np.diff(np.interp(edges_s, at_s, growth))

        columns = {
            name: sum(gains(one.times_s, self._growth(one)) for one in self.series.get(name, ()))
            for name in _COUNTERS
        }
        steps_s, restarted = np.diff(times_s), np.isin(times_s[1:], self.restarts_s)
        gap = is_gap(steps_s, spacing_s)
        for name, counted in (("up_s", ~(gap & restarted)), ("seen_s", ~(gap | restarted))):
            columns[name] = gains(times_s, np.append(0, np.cumsum(steps_s * counted)))
        return pd.DataFrame(columns | {"window": first + np.arange(len(edges_s) - 1)})

    def batch_limit(self) -> int | None:
        """``max_num_seqs`` shows as the most that ever ran, whenever others waited beside a free cache."""
        gauges = [self.series.get(name) for name in _GAUGES]
        if not all(gauges) or self.is_snapshot:
            return None
        first = [min(one or (), key=lambda it: it.labels.get("engine", "")) for one in gauges]
        running, waiting, cache = (np.interp(first[0].times_s, it.times_s, it.values) for it in first)
        held_back = (waiting >= 1) & (cache < _FULL_CACHE)
        at_most = int((running[held_back] == running.max()).sum())
        return int(running.max()) or None if at_most >= max(_FEWEST_SIGHTINGS, held_back.sum() / 2) else None

    def _growth(self, series: Series) -> Floats:
        if self.is_snapshot:
            return series.values
        restarted = np.diff(np.searchsorted(self.restarts_s, series.times_s, "right")) > 0
        return np.append(0, np.cumsum(np.where(restarted, series.values[1:], series.increases())))


def vllm_servers(metrics: Metrics) -> list[VllmServer]:
    """Those of the models that had a request."""
    found: dict[frozenset[tuple[str, str]], dict[str, list[Series]]] = defaultdict(dict)
    for column, names in _NAMES.items():
        for name in reversed(names):  # Servers of several releases may run side by side.
            own = defaultdict(list)
            for one in (it for it in metrics.named(name) if it.values.min() >= 0):
                own[frozenset(it for it in one.labels.items() if it[0] not in _WITHIN_A_SERVER)].append(one)
            for labels, of_server in own.items():
                found[labels][column] = of_server
    found = {labels: it for labels, it in found.items() if it.keys() >= _NEEDED}
    is_snapshot = math.isnan(usual_spacing_s(it["requests"][0] for it in found.values()))
    configs = defaultdict(list)
    for one in sorted(metrics.named(_CONFIG), key=lambda it: np.nan_to_num(it.times_s[-1]), reverse=True):
        configs[one.labels.get("instance"), one.labels.get("pod")].append(one.labels)
    servers: dict[object, VllmServer] = {}
    for labels, series in sorted(found.items(), key=lambda it: it[1]["requests"][0].values[-1]):
        if not is_snapshot and np.isnan(series["requests"][0].times_s[0]):
            continue
        named = dict(labels)
        config = next(iter(configs[named.get("instance"), named.get("pod")]), {})
        # Two pages that were saved from one server tell the same time of its start. The later one counts.
        same = series["created"][0].values[0] if is_snapshot and "created" in series else labels
        servers[same, named.get("model_name")] = VllmServer(named, series, config, is_snapshot)
    is_used = {server.labels.get("model_name") for server in servers.values() if server.totals["requests"]}
    return [server for server in servers.values() if server.labels.get("model_name") in is_used]


def windows_of(servers: Sequence[VllmServer]) -> tuple[pd.DataFrame, Floats]:
    """A row for each server in each window, and the windows' edges. The servers' metrics must be timed."""
    counters = [server.series["requests"][0] for server in servers]
    start_s, end_s = min(it.times_s[0] for it in counters), max(it.times_s[-1] for it in counters)
    span_s, spacing_s = end_s - start_s, usual_spacing_s(counters)
    busy_s = _WINDOW_REQUESTS * span_s / sum(server.totals["requests"] for server in servers)
    window_s = min(max(busy_s, min(_WINDOW_S, span_s / _FEWEST_WINDOWS)), _LONGEST_WINDOW_S)
    count = int(np.clip(span_s / max(window_s, spacing_s), 1, _MOST_WINDOWS))
    edges_s = np.linspace(start_s, end_s, count + 1)
    return pd.concat([server.windows(edges_s, spacing_s) for server in servers], ignore_index=True), edges_s
