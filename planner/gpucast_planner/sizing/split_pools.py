"""Pairs of a prefill pool and a decode pool that could serve a workload."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from gpucast_data.workloads.prefill_pool import Phase
from gpucast_planner.simulation.pools import Pool, PrefillReplicas
from gpucast_planner.simulation.replica_options import Option, Splitting
from gpucast_planner.sizing.pool_sizes import Candidate, PoolSizes

# For each phase and kind of GPU, the options that the queueing formulas like best are replayed.
_FINALISTS = 2
# The shares of the allowed misses that prefill may take. Decode has the rest.
_PREFILL_MISSES = (0.9, 0.5, 0.1)
# Replay seldom finds that a pair takes less than this share of what the formulas say.
_FORMULAS_AT_BEST = 0.8


def split_candidates(
    sizes: PoolSizes, splitting: Splitting, decodes: Iterable[Option], ceiling: float
) -> list[Candidate]:
    """The most promising first."""
    decodes = [one for one in decodes if any(splitting.pairs(it, one) for it in splitting.options)]
    pairs = [
        (prefill, decode)
        for decode in _finalists(sizes, decodes, "decode", ceiling)
        for prefill in _finalists(
            sizes,
            [one for one in splitting.options if splitting.pairs(one, decode.option)],
            "prefill",
            ceiling,
        )
    ]
    return [partial(_sized, sizes, *pair) for pair in sorted(pairs, key=sizes.cost)]


def _finalists(sizes: PoolSizes, options: Iterable[Option], phase: Phase, ceiling: float) -> list[Pool]:
    by_type = defaultdict(list)
    for option in options:
        if sizes.replica_cost(option) < ceiling and _holds_alone(sizes, option, phase):
            by_type[option.gpu].append(option)
    return [
        sizes.whole(option, phase)
        for group in sizes.plan.counting(f"Estimating {phase}", by_type.values())
        for option in sizes.by_promise(group, phase)[:_FINALISTS]
    ]


def _holds_alone(sizes: PoolSizes, option: Option, phase: Phase) -> bool:
    slo, at = sizes.workload.slo, phase == "decode"
    return bool(np.mean(sizes.alone_ms(option)[at] < slo.limits_ms[at]) >= slo.attainment)


def _sized(sizes: PoolSizes, prefill: Pool, decode: Pool, ceiling: float, proven: bool) -> list[Pool] | None:
    """A Candidate. Prefill is sized alone, and then decode behind it."""
    allowed, fewest = sizes.workload.slo.allowed_misses, sizes.least(decode)
    hoped = sum(sizes.replica_cost(part.option) * sizes.load(part) for part in (prefill, decode))
    if _FORMULAS_AT_BEST * hoped >= ceiling:
        return None
    best = None
    for share in _PREFILL_MISSES:
        most = sizes.most(prefill, ceiling - fewest * sizes.replica_cost(decode.option))
        reading = sizes.sizer.sized(prefill, share * allowed, sizes.least(prefill), most, proven=proven)
        if reading is None:
            break
        pool = replace(decode, phase="both", prefill=PrefillReplicas(reading.option, reading.replicas))
        most = sizes.most(decode, ceiling - sizes.cost([reading]))
        if sized := sizes.sizer.sized(pool, allowed, fewest, most, proven=proven):
            best, ceiling = [sized], sizes.cost([sized])
    return best
