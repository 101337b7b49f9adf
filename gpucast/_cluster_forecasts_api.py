"""``gpucast.cluster_backtest``, ``gpucast.cluster_whatif`` and ``gpucast.cluster_slurm``."""

from __future__ import annotations

import os
from collections.abc import Mapping
from datetime import date
from typing import TYPE_CHECKING, TypeVar, Unpack

from gpucast._api import Model, _shipped
from gpucast._cluster_api import ClusterArguments, cluster_from
from gpucast._display import displayed

if TYPE_CHECKING:
    from gpucast_planner.cluster.forecast_answers import Backtest, NextJobRequest, Whatif

_Options = TypeVar("_Options")


def cluster_backtest(
    *, since: str | float | date | None = None, each_job: bool = False, **cluster: Unpack[ClusterArguments]
) -> Backtest:
    """Forecast each job's runtime, safe limit and wait, and score that, as ``gpucast cluster backtest`` does.

    Parameters
    ----------
    since
        A date or Unix seconds. By default the last third of the jobs is forecast.
    each_job
        Whether ``forecasts`` has a row for each job.
    **cluster
        ``jobs``, a path or a file's bytes, and the other options of ``docs/cluster.md``.
    """
    from gpucast_planner.cluster.backtest import backtest
    from gpucast_planner.cluster.forecast_options import BacktestOptions

    options = _checked(BacktestOptions, since=since, each_job=each_job)
    return displayed(backtest(cluster_from(**cluster), options))


def cluster_whatif(
    *,
    add: str | None = None,
    added_per_node: int | None = None,
    retire: str | None = None,
    demand: float = 1.0,
    power_limit_w: float | None = None,
    speed: str | None = None,
    profiles: Mapping[str, Mapping[str, object] | str | os.PathLike[str]] | None = None,
    growth_per_quarter: float | None = None,
    model: Model | None = None,
    **cluster: Unpack[ClusterArguments],
) -> Whatif:
    """Replay a history on a changed cluster, as ``gpucast cluster whatif`` does.

    The options are those of ``docs/cluster-forecasts.md``: ``add="32 h100", retire="v100", demand=1.2``.
    ``profiles`` has a workload, or its file's path, for each job name. The answer's ``fidelity`` says how
    near the replay of the unchanged cluster comes to the real waits, and :func:`plan` takes its ``buy_plan``.
    """
    from gpucast_data.io.documents import read_document
    from gpucast_planner.cluster.forecast_options import WhatifOptions
    from gpucast_planner.cluster.whatif import whatif

    if isinstance(profiles, Mapping):
        profiles = {
            name: read_document(os.fspath(it), "profiles") if isinstance(it, str | os.PathLike) else it
            for name, it in profiles.items()
        }
    options = _checked(
        WhatifOptions,
        add=add,
        added_per_node=added_per_node,
        retire=retire,
        demand=demand,
        power_limit_w=power_limit_w,
        speed=speed,
        profiles=profiles,
        growth_per_quarter=growth_per_quarter,
    )
    return displayed(whatif(cluster_from(**cluster), options, (model or _shipped())._predictor))


def cluster_slurm(
    *,
    user: str | None = None,
    name: str | None = None,
    account: str | None = None,
    partition: str | None = None,
    gpus: int | None = None,
    time: str | None = None,
    max_time: str | None = None,
    gres_type: str | None = None,
    **cluster: Unpack[ClusterArguments],
) -> NextJobRequest:
    """What to ask Slurm for, going by the jobs like this one, as ``gpucast slurm --jobs`` says.

    What is not given is as in the last job that matches the rest. ``time`` and ``max_time``, the partition's
    limit, are written as for sbatch.
    """
    from gpucast_planner.cluster.forecast_options import NextJobOptions
    from gpucast_planner.cluster.next_job import next_job_request

    options = _checked(
        NextJobOptions,
        user=user,
        name=name,
        account=account,
        partition=partition,
        gpus=gpus,
        time=time,
        max_time=max_time,
        gres_type=gres_type,
    )
    return displayed(next_job_request(cluster_from(**cluster), options))


def _checked(kind: type[_Options], **given: object) -> _Options:
    from gpucast_data.fields import built

    return built(kind, given, "a cluster")
