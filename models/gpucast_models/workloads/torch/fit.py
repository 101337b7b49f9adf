"""Fit the part ``pytorch`` to public runs of whole networks, and score it on held-out families of them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gpucast_models.bundle.family import gpu_key
from gpucast_models.bundle.storage import Part
from gpucast_models.kernels.predictor import KernelPredictor
from gpucast_models.workloads.torch.fit_memory import fit_activity, fit_memory
from gpucast_models.workloads.torch.fit_power import fit_power
from gpucast_models.workloads.torch.fit_timing import fit_timing
from gpucast_models.workloads.torch.learned import LearnedTorch
from gpucast_models.workloads.torch.runs import (
    COMPILED_PROGRAMS,
    PROGRAMS,
    comparable,
    memory_runs,
    timed_runs,
)
from gpucast_models.workloads.torch.timing import StepTimer


def fit(paths: Sequence[Path], predictor: KernelPredictor) -> Part | None:
    timed = timed_runs(paths, predictor)
    weighed = None if timed is None else memory_runs(paths, predictor)
    if timed is None or weighed is None:
        return None
    untraced = {
        str(source): int(rows["key"].nunique())
        for runs in (timed, weighed)
        for source, rows in runs[runs["trace"].isna()].groupby("source")
    }
    refused = timed[timed["trace"].isna() & timed["source"].isin((PROGRAMS, COMPILED_PROGRAMS))]
    timed, weighed = (runs[runs["trace"].notna()].reset_index(drop=True) for runs in (timed, weighed))
    timed, dropped = comparable(timed)

    timing, times = fit_timing(timed, refused)
    power = fit_power(timed.assign(times=np.array(times)))
    memory = fit_memory(weighed)
    watched = weighed[weighed["sm_active"].notna()]
    activity = fit_activity(
        watched.assign(times=np.array(StepTimer(list(watched["costed"])).times(timing.weights)))
    )
    fits = {"runtime": timing, "power": power, "memory": memory, "activity": activity}
    learned = LearnedTorch(
        forests={**memory.forests, **activity.forests},
        timing=timing.weights,
        power=power.weights,
        memory=memory.weights,
        intervals={name: list(ends) for fit in fits.values() for name, ends in fit.intervals.items()},
        measured={
            "runtime": sorted({costed.setup for costed in timed["costed"]}),
            "power": sorted({gpu_key(it.gpu) for it in timed.loc[timed["power_w"].notna(), "costed"]}),
            "memory": sorted({gpu_key(costed.gpu) for costed in weighed["costed"]}),
        },
    )
    scores = {**{name: fit.scores for name, fit in fits.items()}, "untraced": untraced, "dropped": dropped}
    runtime = dict(timing.scores)
    by_gpu = {"by_gpu": {"runtime_ms": runtime.pop("by_gpu")}, "by_gpu_split": "unseen_groups"}
    return learned.to_part({**scores, "runtime": runtime, **by_gpu})
