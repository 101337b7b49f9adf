"""What a replay of some pools shows, as plain data for an answer."""

from collections.abc import Sequence

import numpy as np

from gpucast_models.stats.arrays import Floats
from gpucast_planner.answers.plans import Percentiles, ReplayLatencies, ReplayLoad, TimelinePoint
from gpucast_planner.simulation.batching import BatchedOption
from gpucast_planner.simulation.pools import Replayed
from gpucast_planner.spec.site import Site

_TIMELINE_POINTS = 120
# A peak is the highest mean over this long, which is about how often a rack's power is read.
PEAK_WINDOW_S = 2
_MOST_WINDOWS = 50_000

REPLAY_ASSUMPTIONS = (
    "Replicas schedule as their engine does: first come first served, with chunked prefill, a paged cache "
    "that keeps shared prefixes, and preemption when it is full.",
    "Within a pool, a request goes where serving.router sends it: by default to the least loaded replica.",
)


def percentiles(values: Floats, weights: Floats | None = None) -> Percentiles:
    if not len(values):
        return {"p50": None, "p95": None, "p99": None}
    found = np.percentile(values, (50, 95, 99), weights=weights, method="inverted_cdf")
    p50, p95, p99 = (float(value) if np.isfinite(value) else None for value in found)
    return {"p50": p50, "p95": p95, "p99": p99}


def latencies(replays: Sequence[Replayed]) -> ReplayLatencies:
    if not replays:
        none = percentiles(np.zeros(0))
        return {"slo_attainment": 1.0, "requests": 0, "refused": 0, "ttft_ms": none, "tpot_ms": none}
    weights = np.concatenate(
        [
            np.full(len(one.served.requests), one.request_share * one.pool.workload.traffic.rate_rps)
            for one in replays
        ]
    )
    meets = np.concatenate([one.served.meets(one.pool.workload.slo) for one in replays])
    decodes = np.concatenate([one.served.requests.output_tokens > 1 for one in replays])
    ttft_ms = np.concatenate([one.served.ttft_ms for one in replays])
    tpot_ms = np.concatenate([one.served.tpot_ms for one in replays])
    found: ReplayLatencies = {
        "slo_attainment": float(np.average(meets, weights=weights)) if len(meets) else 1.0,
        "requests": len(meets),
        "refused": int(np.isinf(ttft_ms).sum()),
        "ttft_ms": percentiles(ttft_ms, weights),
        "tpot_ms": percentiles(tpot_ms[decodes], weights[decodes]),
    }
    if all(isinstance(one.pool.option, BatchedOption) for one in replays):
        found["latency_ms"] = found["ttft_ms"]
    return found


def _load_over(replays: Sequence[Replayed], site: Site, edges_s: Floats) -> tuple[Floats, Floats]:
    """Between each two times: the busy share of the GPUs, and the watts at the wall."""
    parts = [(part.pool, *part.over(edges_s)) for one in replays for part in one.parts]
    busy = sum(share * pool.gpus for pool, share, _ in parts) / sum(pool.gpus for pool, _, _ in parts)
    return np.minimum(busy, 1), np.sum(
        [site.wall_w(pool.option.gpu, watts, pool.gpus) / pool.option.shared_by for pool, _, watts in parts],
        axis=0,
    )


def load(replays: Sequence[Replayed], site: Site) -> ReplayLoad:
    duration_s = min(one.duration_s for one in replays)
    windows = int(np.clip(duration_s / PEAK_WINDOW_S, 1, _MOST_WINDOWS))
    busy, wall_w = _load_over(replays, site, np.linspace(0, duration_s, windows + 1))
    return {
        "duration_s": duration_s,
        "utilisation": float(busy.mean()),
        "power_w": {"mean": float(wall_w.mean()), "peak": float(wall_w.max())},
    }


def timeline(replays: Sequence[Replayed], site: Site) -> list[TimelinePoint]:
    edges_s = np.linspace(0, min(one.duration_s for one in replays), _TIMELINE_POINTS + 1)
    busy, wall_w = _load_over(replays, site, edges_s)
    arrival_s = np.concatenate([one.served.requests.arrival_s for one in replays])
    order = np.argsort(arrival_s)
    cuts = np.searchsorted(arrival_s[order], edges_s[1:])
    ttft_ms, tpot_ms = (
        np.split(np.concatenate([getattr(one.served, name) for one in replays])[order], cuts)
        for name in ("ttft_ms", "tpot_ms")
    )
    return [
        {
            "time_s": float(edges_s[at]),
            "utilisation": float(busy[at]),
            "power_w": float(wall_w[at]),
            "ttft_p95_ms": percentiles(ttft_ms[at])["p95"],
            "tpot_p95_ms": percentiles(tpot_ms[at])["p95"],
        }
        for at in range(_TIMELINE_POINTS)
    ]
