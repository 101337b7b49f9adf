"""``cluster whatif``: replay a history on the cluster as it is, and then on a changed one."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from gpucast_data.io.formatting import counted, first_few
from gpucast_data.io.periods import HOUR_S, HOURS_A_YEAR
from gpucast_data.readers.cluster.exports import how_to_export
from gpucast_data.readers.cluster.history import JobHistory, hit_limit
from gpucast_data.readers.cluster.inventory import known_gpu
from gpucast_data.readers.cluster.reading import Cluster
from gpucast_data.schema.answers import ENDS, estimate_of
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.notices import Notice, warned
from gpucast_data.schema.progress import Progress, silent
from gpucast_models.predictor import Predictor
from gpucast_planner.cluster.demand import batch_demand, buy_plan, with_demand
from gpucast_planner.cluster.forecast_answers import BatchDemand, Fidelity, Replayed, Whatif
from gpucast_planner.cluster.forecast_options import WhatifOptions
from gpucast_planner.cluster.history_replay import End, HistoryReplay
from gpucast_planner.cluster.job_speeds import JobKind, JobSpeeds, job_kinds, product
from gpucast_planner.cluster.replay_nodes import ReplayNodes, changed, nodes_at_peak
from gpucast_planner.cluster.replay_summary import (
    fidelity_of,
    size_changes,
    speeds_used,
    summary_of,
    wait_closeness,
)
from gpucast_planner.cluster.usage import job_usage

_NEAR = 1.5
_FULL = 0.95
_ASSUMPTIONS = (
    "Jobs start in order, with backfill by their limits, as in Slurm. Only GPUs are counted: not CPUs, "
    "memory, reservations, quotas, preemption or downtime. A wait runs from when the job was eligible.",
    "Users submit the same jobs at the same times, whatever the waits.",
)
_MOVING = (
    "A job prefers its own type, and takes added GPUs when that is busy, or any type if its own was retired. "
    "On a slower GPU its limit is raised in proportion. One that timed out still uses all of its limit."
)


def whatif(
    cluster: Cluster, options: WhatifOptions, predictor: Predictor, progress: Progress = silent
) -> Whatif:
    def run(replay: HistoryReplay, by_priority: bool, step: str, end: End = "value") -> pd.DataFrame:
        return replay.run(by_priority, end, lambda done: progress(step, done, len(replay)))

    history = cluster.jobs()
    jobs = _jobs_that_ran(history)
    jobs["kind"] = pd.Series(
        job_kinds(jobs, job_usage(cluster).loc[jobs.index], options.profiles or ()), jobs.index, object
    )
    today = ReplayNodes(
        cluster.inventory.nodes if cluster.inventory else nodes_at_peak(jobs, cluster.options.gpus_per_node)
    )
    future = changed(today, options)
    uncapped = _of_uncapped(future) if options.power_limit_w else []
    speeds = JobSpeeds(predictor, options, future.gpus_by_type())
    as_it_is = _replay(jobs, today, None, "nodes")
    as_changed = _replay(with_demand(jobs, options.demand), future, speeds, "retire")

    before, by_priority = run(as_it_is, False, "Replaying the cluster as it is"), False
    if history.has_waits and jobs.priority.nunique() > 1:
        ranked = run(as_it_is, True, "Replaying it by the jobs' priorities")
        if wait_closeness(ranked).mean() > wait_closeness(before).mean():
            before, by_priority = ranked, True
    ends = ENDS if as_changed.is_uncertain else ENDS[:1]
    steps = {"value": "the changed cluster", "low": "it with faster jobs", "high": "it with slower jobs"}
    after = [run(as_changed, by_priority, f"Replaying {steps[end]}", end) for end in ends]

    fidelity = fidelity_of(before) if history.has_waits else None
    was = summary_of([before], today, as_it_is.unplaced_jobs, None)
    will_be = summary_of(after, future, as_changed.unplaced_jobs, options.power_limit_w)
    demand, plan = _demand_and_plan(jobs, today, future, speeds, options, predictor)
    return {
        "fidelity": fidelity,
        "order": "priority" if by_priority else "submission",
        "before": was,
        "after": will_be,
        "sizes": size_changes(before, after[0]),
        "speeds": speeds_used(after[0]),
        "demand": demand,
        "buy_plan": plan,
        "assumptions": list(_assumptions(options, future)),
        **warned(
            [
                *_of_fidelity(fidelity),
                *_of_history(cluster, today, was),
                *_of_change(will_be, after[0]),
                *_of_unknown_types(today, future, speeds),
                *uncapped,
                *cluster.notices,
            ]
        ),
    }


def _jobs_that_ran(history: JobHistory) -> pd.DataFrame:
    jobs = history.gpu_runs()
    if jobs.empty:
        raise InputError("jobs", f"No job in the history has run on a GPU. {how_to_export('jobs')}")
    return jobs.assign(
        arrival_s=np.fmin(jobs.eligible_s.fillna(jobs.submit_s), jobs.start_s),
        runtime_s=(jobs.end_s.fillna(history.now_s) - jobs.start_s).clip(lower=0),
        nodes=jobs.nodes.clip(1, jobs.gpus),
        timed_out=hit_limit(jobs),
    )


def _replay(jobs: pd.DataFrame, nodes: ReplayNodes, speeds: JobSpeeds | None, field: str) -> HistoryReplay:
    replay = HistoryReplay(jobs, nodes, speeds)
    if not len(replay):
        raise InputError(field, "No job of the history fits on those nodes.", "does_not_fit")
    return replay


def _demand_and_plan(
    jobs: pd.DataFrame,
    today: ReplayNodes,
    future: ReplayNodes,
    speeds: JobSpeeds,
    options: WhatifOptions,
    predictor: Predictor,
) -> tuple[BatchDemand, dict[str, object] | None]:
    """Demand is counted in hours of the type that did the most."""
    hours = (jobs.gpus * jobs.gpu_share * jobs.runtime_s / HOUR_S).to_numpy(float)
    main = str(pd.Series(hours).groupby(jobs.gpu.to_numpy()).sum().idxmax())
    if not all(map(known_gpu, {*jobs.gpu.unique(), *future.gpus_by_type()})):
        return batch_demand(jobs, main, hours, options), None
    by_kind = pd.Series(hours).groupby(jobs.kind.to_numpy(), sort=False).sum()
    kinds: Sequence[JobKind] = list(by_kind.index)
    on_main = {kind: speeds.move(kind, main).slowdown["value"] for kind in kinds}
    demand = batch_demand(jobs, main, hours * [on_main[kind] for kind in jobs.kind], options)
    mix, added = (
        dict(zip(kinds, by_kind, strict=True)),
        {node.gpu for node in future.nodes[::-1][: future.added]},
    )
    main_gpus = sum(
        gpus / speeds.of_all(mix, main, gpu)["value"] for gpu, gpus in today.gpus_by_type().items()
    )
    busy_share = demand["gpu_hours_per_quarter"] / options.demand / (HOURS_A_YEAR / 4) / main_gpus
    slowdowns = {}
    for gpu in future.gpus_by_type():
        slowdown = speeds.of_all(mix, main, gpu)
        # A type that only stays goes on with its own jobs, whose hours are known whatever its speed.
        if gpu not in added:
            slowdown = estimate_of([slowdown["value"]] * 3)
        slowdowns[gpu] = product(slowdown, speeds.all_capped(mix, gpu))
    return demand, buy_plan(demand, future, slowdowns, busy_share, predictor.prices)


def _assumptions(options: WhatifOptions, future: ReplayNodes) -> Iterator[str]:
    yield from _ASSUMPTIONS
    if future.added or future.reduced:
        yield _MOVING
    if options.demand != 1:
        yield "Demand changes by users' whole days of jobs, which are dropped or copied to other weeks."
    if options.power_limit_w:
        yield (
            "A cap slows a job by anything from nothing to what it does to a large GEMM. The job's measured "
            "power places it in that range, and without a reading it is halfway."
        )


def _of_uncapped(future: ReplayNodes) -> list[Notice]:
    types = future.gpus_by_type()
    unknown = sum(count for gpu, count in types.items() if not known_gpu(gpu))
    if unknown == types.total():
        raise InputError("gpu", "A power cap needs the type of the GPUs. Give gpu.", "unknown_gpu")
    text = f"The cap leaves out {counted(unknown, 'GPU')} of unknown type. Give gpu."
    return [Notice("unknown_gpu", text)] * bool(unknown)


def _of_fidelity(fidelity: Fidelity | None) -> Iterator[Notice]:
    if fidelity is None:
        yield Notice("no_waits", "The history has no waits, so the replay cannot be checked against them.")
    elif not 1 / _NEAR <= (ratio := fidelity["mean_wait_ratio"]) <= _NEAR:
        yield Notice(
            "replay_differs",
            f"The replay of the unchanged cluster waits {ratio:.2g} times as long as the real one did, on "
            "average, so the history lacks something that matters, such as reservations or quotas. Take the "
            "direction of the change from it, and not the waits themselves.",
        )


def _of_history(cluster: Cluster, today: ReplayNodes, was: Replayed) -> Iterator[Notice]:
    jobs = cluster.jobs().jobs.query("gpus > 0")
    if not cluster.inventory:
        sizes = first_few(f"{gpus:,} {gpu or 'GPUs'}" for gpu, gpus in today.gpus_by_type().items())
        text = f"With no nodes given, the cluster is taken to be the most that was ever in use: {sizes}."
        yield Notice("nodes_assumed", text)
    if never := int(jobs.start_s.isna().sum()):
        yield Notice("jobs_left_out", f"The replay leaves out {counted(never, 'job')} that never started.")
    if running := int((jobs.start_s.notna() & jobs.end_s.isna()).sum()):
        yield Notice(
            "jobs_running", f"The replay ends {counted(running, 'running job')} where the history ends."
        )
    if was["unplaced_jobs"]:
        text = f"The nodes given cannot hold {counted(was['unplaced_jobs'], 'job')} that really ran."
        yield Notice("jobs_left_out", f"{text} Check that they are all the cluster's nodes.")


def _of_change(will_be: Replayed, after: pd.DataFrame) -> Iterator[Notice]:
    if will_be["unplaced_jobs"]:
        jobs = counted(will_be["unplaced_jobs"], "job")
        text = f"The changed cluster has too few GPUs, or too little memory, for {jobs}."
        yield Notice("does_not_fit", f"{text} Its waits leave them out, and so look better than they are.")
    if unsure := sum(way.move.fits is None for way in after.way):
        text = f"GPUs with less memory take {counted(unsure, 'job')} of unknown need. Give metrics to tell."
        yield Notice("may_not_fit", text)
    if full := [it["gpu"] or "The cluster" for it in will_be["types"] if it["utilisation"] >= _FULL]:
        text = f"{first_few(full)} is always full, so waits would keep growing beyond those of this history."
        yield Notice("overloaded", text)


def _of_unknown_types(today: ReplayNodes, future: ReplayNodes, speeds: JobSpeeds) -> Iterator[Notice]:
    others = future.gpus_by_type() if future.added or future.reduced else ()
    unknown = [gpu for gpu in today.gpus_by_type() if not any(speeds.can_tell(gpu, to) for to in others)]
    if others and unknown:
        names = first_few(gpu or "GPUs of no type" for gpu in unknown)
        yield Notice(
            "unknown_gpu", f"No job moves to or from {names}, whose speed is unknown. Name it in gpu."
        )
