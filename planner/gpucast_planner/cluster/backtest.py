"""``cluster backtest``: forecast each job as if it had just been submitted, and score that."""

import math

import numpy as np
import pandas as pd

from gpucast_data.io.formatting import counted, iso_time
from gpucast_data.readers.cluster.reading import Cluster, instant_s
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.notices import Notice, warned
from gpucast_data.schema.progress import Progress, silent
from gpucast_models.stats.arrays import Floats, Ints
from gpucast_planner.cluster.forecast_answers import (
    Backtest,
    JobForecast,
    LimitScores,
    OutcomeScores,
    RuleScore,
)
from gpucast_planner.cluster.forecast_options import BacktestOptions
from gpucast_planner.cluster.forecasts import LEAST_JOBS, forecast
from gpucast_planner.cluster.like_jobs import LIKE, SHORTEST_S, Outcome, PastJobs, closeness

_RECENT_JOBS = 20


def backtest(cluster: Cluster, options: BacktestOptions, progress: Progress = silent) -> Backtest:
    history = cluster.jobs()
    # Whether a job is forecast must not turn on what became of it.
    bare = history.bare_requests[~history.bare_requests.job.isin(history.jobs.job)]
    jobs = pd.concat([history.jobs, bare]).sort_values(["submit_s", "line"], ignore_index=True)
    if cluster.inventory:  # A job that names no limit has its partition's.
        most_s = jobs.queue.astype(str).map(dict(cluster.inventory.queue_limits_s)).astype(float)
        jobs = jobs.assign(limit_s=jobs.limit_s.where(jobs.limit_s > 0, most_s))
    past = PastJobs(jobs)
    since_s = past.submit_s[len(jobs) * 2 // 3]
    if options.since is not None:
        since_s = instant_s(options.since, "since", cluster.options)
    rows = np.flatnonzero(past.submit_s >= since_s)
    if not len(rows):
        message = f"The last job was submitted at {iso_time(past.submit_s[-1])}. Give an earlier since."
        raise InputError("since", message)
    forecasts = forecast(past, rows, progress)
    scored = rows[np.isfinite(past.real_s["runtime"][rows])]
    notices = list(cluster.notices)
    if early := int((past.known[rows] < LEAST_JOBS).sum()):
        text = (
            f"Fewer than {LEAST_JOBS} jobs had ended before {counted(early, 'job')}, which keep their limits."
        )
        notices.append(Notice("short_history", text))
    if not history.has_waits:
        notices.append(Notice("no_waits", "The history has no waits, so none is forecast."))
    answer: Backtest = {
        "since": iso_time(since_s),
        "jobs": len(rows),
        "scored_jobs": len(scored),
        "timed_out_jobs": int(past.timed_out[scored].sum()),
        "runtime": None,
        "limits": None,
        "wait": None,
        "forecasts": _each_job(jobs.loc[rows], forecasts, history.has_waits) if options.each_job else [],
        **warned(notices),
    }
    if len(scored):
        made = forecasts.loc[scored]
        answer["runtime"] = _scores(past, made, "runtime", _runtime_rules(past, scored))
        answer["limits"] = _limit_scores(past, made, jobs.nodes.clip(lower=1).to_numpy(float)[scored])
        if history.has_waits:
            answer["wait"] = _scores(past, made, "wait", _wait_rules(past, scored))
    return answer


def _recent(past: PastJobs, rows: Ints, outcome: Outcome, columns: tuple[str, ...], count: int) -> Floats:
    """The median of the last jobs to end that share these columns, else the first of them, else none."""
    others = past.circle(columns).latest(rows, count)
    medians = pd.DataFrame(np.where(others >= 0, past.real_s[outcome][others], np.nan)).median(axis=1)
    if columns and medians.hasnans:
        wider = columns[:1] if len(columns) > 1 else ()
        medians = medians.fillna(pd.Series(_recent(past, rows, outcome, wider, count)))
    return medians.to_numpy(float)


def _runtime_rules(past: PastJobs, rows: Ints) -> dict[str, Floats]:
    limit_s = past.limit_s[rows]
    rules = {"the limit asked for": limit_s} if np.isfinite(limit_s).all() else {}
    for rule, columns, count in (
        ("the user's last like job", LIKE, 1),
        ("the median of the last 5 like jobs", LIKE, 5),
        ("the mean of the user's last 2 jobs", ("user", "account"), 2),
        (f"the median of the last {_RECENT_JOBS} of that size", ("gpus",), _RECENT_JOBS),
    ):
        seconds = np.fmin(_recent(past, rows, "runtime", columns, count), limit_s)
        rules[rule] = np.where(np.isfinite(seconds), seconds, SHORTEST_S["runtime"])
    return rules


def _wait_rules(past: PastJobs, rows: Ints) -> dict[str, Floats]:
    rules = {
        f"the median of the last {_RECENT_JOBS} of that size": _recent(
            past, rows, "wait", ("gpus",), _RECENT_JOBS
        ),
        "the last of that size": _recent(past, rows, "wait", ("gpus",), 1),
        "no wait": np.zeros(len(rows)),
    }
    return {rule: np.fmax(seconds, SHORTEST_S["wait"]) for rule, seconds in rules.items()}


def _scores(past: PastJobs, made: pd.DataFrame, outcome: Outcome, rules: dict[str, Floats]) -> OutcomeScores:
    real_s = past.real_s[outcome][made.index]

    def score(rule: str, seconds: Floats) -> RuleScore:
        near = closeness(seconds, real_s)
        return {
            "rule": rule,
            "accuracy": float(near.mean()),
            "within_2x": float((near >= 0.5).mean()),
            "mean_error_s": float(np.abs(seconds - real_s).mean()),
        }

    # A job is ended a few seconds after its limit.
    held_s = np.minimum(real_s, past.limit_s[made.index]) if outcome == "runtime" else real_s
    holds = (made[f"{outcome}_low_s"] <= held_s) & (held_s <= made[f"{outcome}_high_s"])
    ours = {"gpucast": made[f"{outcome}_s"].to_numpy(float)}
    return {"rules": [score(*item) for item in (ours | rules).items()], "interval_holds": float(holds.mean())}


def _limit_scores(past: PastJobs, made: pd.DataFrame, nodes: Floats) -> LimitScores:
    real_s, asked_s = past.real_s["runtime"][made.index], past.limit_s[made.index]
    limit_s, timed_out = made.limit_s.to_numpy(float), past.timed_out[made.index]
    is_cut, has_limit = limit_s < np.minimum(real_s, asked_s), np.isfinite(asked_s)

    def of_asked(seconds: Floats) -> float | None:
        asked = (asked_s * nodes)[has_limit].sum()
        return float((seconds * nodes)[has_limit].sum() / asked) if asked else None

    return {
        "newly_cut": float((is_cut & ~timed_out).mean()),
        "newly_cut_node_hours": float(np.average(is_cut & ~timed_out, weights=real_s * nodes)),
        "timed_out_sooner": float((is_cut & timed_out).mean()),
        "reserved": of_asked(limit_s),
        "used": of_asked(real_s),
    }


def _each_job(jobs: pd.DataFrame, forecasts: pd.DataFrame, has_waits: bool) -> list[JobForecast]:
    def known(seconds: float) -> float | None:
        return round(seconds, 1) if math.isfinite(seconds) else None

    waits = 1 if has_waits else np.nan
    columns = (
        jobs.job,
        forecasts.runtime_s,
        forecasts.limit_s,
        forecasts.wait_s * waits,
        forecasts.chance_cut,
        jobs.end_s - jobs.start_s,
        (jobs.start_s - jobs.submit_s) * waits,
        jobs.limit_s,
    )
    return [
        {
            "job": job,
            "runtime_s": round(runtime_s, 1),
            "limit_s": math.ceil(limit_s),
            "wait_s": known(wait_s),
            "chance_cut": round(chance_cut, 4),
            "real_runtime_s": known(ran_s),
            "real_wait_s": known(waited_s),
            "asked_limit_s": known(asked_s),
        }
        for job, runtime_s, limit_s, wait_s, chance_cut, ran_s, waited_s, asked_s in zip(
            *columns, strict=True
        )
    ]
