"""``gpucast slurm --jobs``: the forecast of ``backtest`` for a job that is about to be submitted."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

from gpucast_data.io.formatting import duration, percent
from gpucast_data.readers.cluster.history import hit_limit
from gpucast_data.readers.cluster.reading import Cluster
from gpucast_data.schema.answers import Estimate, estimate_of
from gpucast_data.schema.errors import InputError, shown
from gpucast_data.schema.notices import Notice, warned
from gpucast_data.workloads.cluster import USUAL_NODE
from gpucast_planner.cluster.forecast_answers import NextJob, NextJobRequest
from gpucast_planner.cluster.forecast_options import NextJobOptions
from gpucast_planner.cluster.forecasts import forecast
from gpucast_planner.cluster.like_jobs import PastJobs
from gpucast_planner.cluster.replay_nodes import types_meant
from gpucast_planner.ranking.slurm import (
    gres_of,
    gres_type_of,
    limit_in_s,
    partition_arguments,
    partition_limit_s,
    time_text,
)

_OFTEN = 0.25
_FEW_JOBS = 5


def next_job_request(cluster: Cluster, options: NextJobOptions) -> NextJobRequest:
    history = cluster.jobs()
    ended = history.jobs[history.jobs.start_s.notna() & history.jobs.end_s.notna()]
    if options.user is None and ended.user.nunique() > 1:
        raise InputError(
            "user", "The history has several users, so say which one submits the job.", "missing_field"
        )
    is_new = options.user is not None and not (ended.user == options.user).any()
    if is_new and not (options.time and options.gpus):
        message = f"The history has no ended job of {shown(options.user)}. Check it, or give time and gpus."
        raise InputError("user", message)
    like, matches = _like_jobs(ended, options, cluster.options.gpu)
    job = _job(like, options, cluster)
    most_s = partition_limit_s(options.max_time, job["partition"], cluster.inventory)
    if options.time and (job["asked_limit_s"] or 0) > most_s:
        message = f"time is above the partition's limit of {time_text(int(most_s // 60))}."
        raise InputError("time", message, "over_limit")
    if math.isfinite(most_s):
        job["asked_limit_s"] = min(job["asked_limit_s"] or most_s, most_s)

    jobs = _with(history.jobs, job, history.now_s + 1)
    made = forecast(PastJobs(jobs), np.array([len(jobs) - 1])).iloc[0]
    limit_s = made.limit_s if matches else job["asked_limit_s"] or made.limit_s
    minutes = max(math.ceil(limit_s / 60), 1)

    def estimate(outcome: str) -> Estimate:
        return estimate_of(float(made[f"{outcome}{end}_s"]) for end in ("", "_low", "_high"))

    gpu_type = gres_type_of(options.gres_type, cluster.options.gpu or "")
    # The limit holds for this partition, so it is named even if it was not given.
    arguments = partition_arguments(
        options.partition or (job["partition"] if history.source == "sacct" and not is_new else None)
    )
    if job["nodes"] > 1:
        arguments.append(f"--nodes={job['nodes']}")
    if job["gpus"]:
        arguments.append(f"--gres={gres_of(gpu_type, math.ceil(job['gpus'] / job['nodes']))}")
    notices = list(_notices(job, matches, made.chance_timeout, most_s))
    if not gpu_type and ended.gpu[ended.gpus > 0].nunique() > 1:
        text = f"The time is for {job['gpu'] or 'the same GPU'}, but --gres names no type. Give --gres-type."
        notices.append(Notice("gres_type_assumed", text))
    return {
        "arguments": [*arguments, f"--time={time_text(minutes)}"],
        "time": time_text(minutes),
        "time_minutes": minutes,
        "runtime_s": estimate("runtime"),
        "wait_s": estimate("wait") if history.has_waits else None,
        "chance_cut": float(made.chance_cut) if matches else 0.0,
        "job": job,
        "like_jobs": matches,
        **warned([*notices, *cluster.notices]),
    }


def _like_jobs(ended: pd.DataFrame, options: NextJobOptions, gpu: str | None) -> tuple[pd.DataFrame, int]:
    """The jobs that match all that they can of what was given, and how many match all of it."""
    if ended.empty:
        raise InputError("jobs", "No job in the history has ended, so there is nothing to learn from.")
    wanted = {
        "user": [options.user],
        "name": [options.name],
        "account": [options.account],
        "queue": [options.partition],
        "gpu": types_meant(gpu, list(ended.gpu.unique())) if gpu else [None],
        "gpus": [options.gpus],
    }
    like, matches_all = ended, True
    for column, values in wanted.items():
        if values != [None]:
            narrower = like[like[column].isin(values)]
            like, matches_all = (narrower, matches_all) if len(narrower) else (like, False)
    return like, len(like) * matches_all


def _job(like: pd.DataFrame, options: NextJobOptions, cluster: Cluster) -> NextJob:
    last = like.iloc[-1]
    gpus, nodes = options.gpus or int(last.gpus), max(int(last.nodes), 1)
    if gpus != last.gpus:
        sizes = (
            [node.gpus for node in cluster.inventory.nodes if node.gpu == last.gpu]
            if cluster.inventory
            else []
        )
        nodes = math.ceil(gpus / (cluster.options.gpus_per_node or max(sizes, default=USUAL_NODE)))
    # After a timeout, the same limit would only time out again.
    asked_s = float(last.limit_s) * (2 if hit_limit(like).iloc[-1] else 1)
    if options.time:
        asked_s = limit_in_s(options.time, "time")
    return {
        "user": options.user or last.user,
        "account": options.account or last.account,
        "partition": options.partition or last.queue,
        "name": options.name or last["name"],
        "gpu": last.gpu,
        "gpus": gpus,
        "nodes": nodes,
        "asked_limit_s": asked_s if 0 < asked_s < math.inf else None,
    }


def _with(jobs: pd.DataFrame, job: NextJob, submit_s: float) -> pd.DataFrame:
    row = {**job, "queue": job["partition"], "limit_s": job["asked_limit_s"] or np.nan, "state": "pending"}
    added = pd.DataFrame([row | {"submit_s": submit_s}]).filter(jobs.columns)
    return pd.concat([jobs, added], ignore_index=True).astype({"name": "category"})


def _notices(job: NextJob, matches: int, chance_timeout: float, most_s: float) -> Iterator[Notice]:
    if matches < _FEW_JOBS:
        text = f"Only {matches} ended" if matches else "No ended"
        rest = "" if matches else ", and the limit is not shortened"
        yield Notice("few_like_jobs", f"{text} jobs match this one, so the forecast rests on others{rest}.")
    if chance_timeout >= _OFTEN and (asked_s := job["asked_limit_s"]):
        advice = (
            "Give a longer --time"
            if asked_s < most_s
            else "That is the partition's limit, so save checkpoints"
        )
        text = (
            f"About {percent(chance_timeout)} of jobs like it would use all of {duration(asked_s)}. {advice}."
        )
        yield Notice("may_time_out", text)
