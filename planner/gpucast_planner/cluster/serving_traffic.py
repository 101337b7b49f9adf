"""vLLM's servers as deployments, with the traffic that each had and the loads that a calibration learns."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtr

from gpucast_data.io.formatting import iso_time
from gpucast_data.readers.cluster.exports import how_to_export
from gpucast_data.readers.cluster.gpu_types import short_host
from gpucast_data.readers.cluster.reading import Cluster
from gpucast_data.readers.cluster.vllm import VllmServer, vllm_servers, windows_of
from gpucast_data.schema.errors import InputError
from gpucast_models.stats.arrays import Floats
from gpucast_planner.cluster.serving_types import ObservedLoad, ObservedTraffic, PeakLoad

LENGTH_CVS = np.arange(0, 301) / 100
_PLACE_LABELS = ("cluster", "namespace", "job")
# Like servers differ by less than this in their caches.
_CACHE_RATIO = 1.15
_FEWEST_REQUESTS, _MOST_LOADS = 20, 16
_QUEUEING_SHARE = 0.25


class ServerKind(NamedTuple):
    """What the servers of one deployment have in common."""

    served_as: str
    place: str
    phase: str
    """``prefill`` or ``decode`` for one half of a split deployment, and otherwise empty."""
    gpu: str
    gpus: int
    """Of one server, or 0 if DCGM does not say."""
    engines: int


@dataclass(frozen=True, eq=False)
class Observed:
    name: str
    kind: ServerKind
    servers: list[VllmServer]

    @cached_property
    def totals(self) -> dict[str, float]:
        return {name: sum(it.totals[name] for it in self.servers) for name in self.servers[0].totals}

    @cached_property
    def traffic(self) -> ObservedTraffic:
        load, rows, edges_s = _load(self.totals, None), *self._windows
        if len(rows):
            # While every server was down or unseen, nobody knows what was asked for.
            up = rows.groupby("window").agg({"up_s": "max", "requests": "sum"})
            load["rate_rps"] = float(up.requests[up.up_s > 0].sum() / up.up_s.sum())
        return {
            **load,
            "input_length_cv": self._length_cv("input_buckets", load["input_tokens"]),
            "output_length_cv": self._length_cv("output_buckets", load["output_tokens"]),
            "period_start": iso_time(edges_s[0]) if len(rows) else None,
            "period_end": iso_time(edges_s[-1]) if len(rows) else None,
            "restarts": sum(len(server.restarts_s) for server in self.servers),
            "seen_share": float(rows.seen_s.sum() / rows.up_s.sum()) if len(rows) else None,
        }

    @cached_property
    def peak(self) -> PeakLoad | None:
        """The window with the most work, of which prompts and outputs each count for half."""
        if self._busiest.empty:
            return None
        edges_s = self._windows[1]
        window_s, start_s = float(edges_s[1] - edges_s[0]), edges_s[self._busiest.window.iloc[0]]
        return {**_load(self._busiest.sum(), window_s), "start": iso_time(start_s), "duration_s": window_s}

    @property
    def replicas(self) -> int:
        """One that replaces another in the window counts once."""
        if not self.peak:
            return len(self.servers)
        return max(round(self._busiest.up_s.sum() / self._busiest.up_s.max()), 1)

    def loads(self) -> Iterator[tuple[dict[str, Any], dict[str, float]]]:
        """One server's like windows together, as a query's fields and readings, from the lightest up."""
        rows, edges_s = self._windows
        if rows.empty:
            return
        rows = rows[rows.seen_s > 0.99 * (edges_s[1] - edges_s[0])]
        rows = rows[(rows.requests > 0) & (rows.first_tokens > 0) & (rows.ttft_s > 0)]
        # Little's law. A request that arrives at random meets so many others, and itself.
        rows = rows.assign(busy_s=(rows.decode_s + rows.ttft_s - rows.queue_s).clip(lower=0))
        level = np.round(2 * np.log2(rows.busy_s / rows.seen_s + self.kind.engines))
        length = np.round(np.log2((rows.input_tokens + rows.output_tokens / 2) / rows.requests + 512))
        alike = rows.groupby([level, length]).sum()
        alike = alike[alike.requests >= _FEWEST_REQUESTS]
        for _, sums in alike.iloc[:: -math.ceil(len(alike) / _MOST_LOADS) or -1].iloc[::-1].iterrows():
            load = _load(sums, None)
            # A long queue comes of bursts or a limit, and says nothing of how fast a step is.
            ttft_ms = load["ttft_ms"] if sums.queue_s < _QUEUEING_SHARE * sums.ttft_s else None
            readings = {name: ms for name, ms in (("ttft_ms", ttft_ms), ("tpot_ms", load["tpot_ms"])) if ms}
            if readings:
                concurrency = round(sums.busy_s / sums.seen_s + self.kind.engines)
                yield lengths_of(load) | {"concurrency": concurrency}, readings

    def most_within(self, column: str, limit_s: float) -> float:
        """The share of the requests that the histogram allows to have been within a limit."""
        bounds, shares = self._histogram(column)
        return float(shares[bounds >= limit_s].min(initial=1))

    @cached_property
    def _windows(self) -> tuple[pd.DataFrame, Floats]:
        if self.servers[0].is_snapshot:
            return pd.DataFrame(), np.zeros(0)
        rows, edges_s = windows_of(self.servers)
        return rows if rows.up_s.any() else rows[:0], edges_s

    @cached_property
    def _busiest(self) -> pd.DataFrame:
        if (rows := self._windows[0]).empty:
            return rows
        sums = rows.groupby("window").sum()
        work = sum(sums[name] / max(self.totals[name], 1) for name in ("input_tokens", "output_tokens"))
        return rows[rows.window == (work * (sums.up_s > 0)).idxmax()]

    def _histogram(self, column: str) -> tuple[Floats, Floats]:
        """The bounds that every server has, with the share of the requests within each."""
        within: dict[float, float] = defaultdict(float)
        having: Counter[float] = Counter()
        for bound, count in (it for server in self.servers for it in server.buckets(column)):
            within[bound] += count
            having[bound] += 1
        bounds = sorted(it for it in within if within.get(math.inf) and having[it] == having[math.inf])
        shares = [within[bound] / within[math.inf] for bound in bounds]
        return np.array(bounds[:-1]), np.array(shares[:-1])

    def _length_cv(self, column: str, mean: float) -> float | None:
        """Distance is counted in tokens, so long requests weigh as they do in the work."""
        bounds, shares = self._histogram(column)
        if not (len(bounds) and mean):
            return None
        distance = np.abs(shares_within(bounds + 0.5, mean) - shares) @ bounds
        return float(LENGTH_CVS[np.argmax(distance <= distance.min() + mean / 1000)])


def shares_within(tokens: Floats, mean: float) -> Floats:
    """Of log-normal lengths, with a row for each of ``LENGTH_CVS``."""
    sigma = np.sqrt(np.log1p(LENGTH_CVS**2))[:, None] + 1e-9
    return np.asarray(ndtr(np.log(tokens / mean) / sigma + sigma / 2))


def lengths_of(load: ObservedLoad) -> dict[str, Any]:
    """As a query has them."""
    return {
        "input_tokens": max(round(load["input_tokens"]), 1),
        "output_tokens": max(round(load["output_tokens"]), 1),
        "prefix_cache_hit_rate": round(load["prefix_cache_hit_rate"], 2),
    }


def _load(sums: "Mapping[str, float] | pd.Series[float]", seconds: float | None) -> ObservedLoad:
    def ratio(above: float, below: float) -> float:
        return float(above / below) if below > 0 else 0.0

    later_tokens = sums["generated_tokens"] - sums["first_tokens"]
    cached = ratio(sums["hit_tokens"] + sums["fetched_tokens"], sums["looked_up_tokens"])
    return {
        "requests": round(sums["requests"]),
        "rate_rps": seconds and ratio(sums["requests"], seconds),
        "input_tokens": ratio(sums["input_tokens"], sums["requests"]),
        "output_tokens": ratio(sums["output_tokens"], sums["requests"]),
        "prefix_cache_hit_rate": min(cached, 1),
        "ttft_ms": ratio(1000 * sums["ttft_s"], sums["first_tokens"]) or None,
        "tpot_ms": ratio(1000 * sums["decode_s"], later_tokens) or None,
    }


def observed_deployments(cluster: Cluster) -> list[Observed]:
    """Like servers of one model, in one namespace and scrape job. The busiest deployment comes first."""
    servers = vllm_servers(cluster.metrics) if cluster.metrics else []
    by_kind: dict[ServerKind, list[VllmServer]] = defaultdict(list)
    hardware = _Hardware(cluster)
    for server in sorted(servers, key=lambda it: np.nan_to_num(it.cache_tokens)):
        labels = server.labels
        place = "/".join(filter(None, map(labels.get, _PLACE_LABELS)))
        kind = labels.get("model_name", ""), place, _phase(server), *hardware.of(labels), server.engines
        by_kind[ServerKind(*kind)].append(server)
    groups = []
    for kind, own in by_kind.items():
        caches = np.array([server.cache_tokens for server in own])
        for part in np.split(
            np.arange(len(own)), np.flatnonzero(caches[1:] > _CACHE_RATIO * caches[:-1]) + 1
        ):
            if requests := sum(own[at].totals["requests"] for at in part):
                groups.append((requests, kind, [own[at] for at in part]))
    if not groups:
        message = (
            f"This needs the metrics of vLLM servers that have ended requests. {how_to_export('metrics')}"
        )
        raise InputError("metrics", message, "no_metrics" if cluster.metrics else "missing_field")
    found, models, taken = [], Counter(kind.served_as for _, kind, _ in groups), Counter[str]()
    for number, (_, kind, own) in enumerate(sorted(groups, key=lambda it: -it[0]), 1):
        name = kind.served_as or "unnamed"
        name += f"@{kind.place}" * bool(models[kind.served_as] > 1 and kind.place)
        taken[name] += 1
        name += f"#{taken[name]}" * (taken[name] > 1)
        found.append(Observed(f"deployment-{number}" if cluster.options.hide_names else name, kind, own))
    return found


def _phase(server: VllmServer) -> str:
    totals = server.totals
    if totals["fetched_tokens"] > totals["input_tokens"] / 2:
        return "decode"
    return "prefill" if 0 < totals["output_tokens"] < 1.05 * totals["requests"] else ""


class _Hardware:
    """vLLM's metrics name no GPU. DCGM's may name the pod that holds one, and the nodes have their types."""

    def __init__(self, cluster: Cluster) -> None:
        self._held: dict[str, list[str]] = defaultdict(list)
        self._on_host: dict[str, set[str]] = defaultdict(set)
        for node in cluster.inventory.nodes if cluster.inventory else ():
            self._on_host[short_host(node.name)].add(node.gpu)
        if samples := cluster.gpu_samples:
            for device in samples.devices:
                self._on_host[short_host(device.host)].add(device.gpu)
            # A pod that keeps its name may have moved, so its last GPUs count.
            rows = samples.rows[samples.rows.tick == samples.rows.groupby("holder").tick.transform("max")]
            for holder, device in zip(rows.holder, rows.device, strict=True):
                self._held[samples.holders[holder]].append(samples.devices[device].gpu)
        self._anywhere = set().union(*self._on_host.values())

    def of(self, labels: Mapping[str, str]) -> tuple[str, int]:
        """The GPU and how many a server has, or nothing and 0."""
        held = self._held.get(f"{labels.get('namespace', 'default')}/{labels.get('pod')}", [])
        host = short_host(labels.get("node") or labels.get("instance", "").rpartition(":")[0])
        # A server whose labels say where it runs may well be on a node that the other files lack.
        is_placed = ("pod" in labels and self._held.keys() - {""}) or "node" in labels
        gpus = set(held) or self._on_host.get(host) or (set() if is_placed else self._anywhere)
        return next(iter(gpus)) if len(gpus) == 1 else "", len(held)
