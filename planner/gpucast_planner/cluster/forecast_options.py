"""What ``backtest``, ``whatif`` and ``slurm`` for a history take, beside the cluster itself."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpucast_data.fields import declare, size
from gpucast_data.io.json_text import parse_json
from gpucast_data.schema.errors import InputError, shown

_MOST_PROFILES = 200


@dataclass(frozen=True, kw_only=True)
class BacktestOptions:
    since: str | None = declare(
        "object",
        "Forecast the jobs submitted from this date or Unix time on. By default the last third.",
        None,
        parse=str,
        schema={"type": ["string", "number"]},
    )
    each_job: bool = declare("boolean", "Put each job's forecast in the answer.", False)


@dataclass(frozen=True, kw_only=True)
class NextJobOptions:
    user: str | None = declare("string", "Who submits it.", None, maximum=200)
    name: str | None = declare("string", "The job's name.", None, maximum=1000)
    account: str | None = declare("string", "Its account.", None, maximum=200)
    partition: str | None = declare("string", "Its partition, whose limit is in --nodes.", None, maximum=200)
    gpus: int | None = size("Its GPUs in all.", None, maximum=1_000_000)
    time: str | None = declare("string", "The limit that you would ask for, as in sbatch.", None, maximum=20)
    max_time: str | None = declare("string", "The partition's limit, as in sbatch.", None, maximum=20)
    gres_type: str | None = declare(
        "string", "Your site's name for the GPU. By default gpu as typed.", None, maximum=200
    )


def _profiles(value: object) -> Mapping[str, Any]:
    value = parse_json(value, "profiles") if isinstance(value, str) else value
    if not isinstance(value, Mapping) or len(value) > _MOST_PROFILES:
        message = f"profiles must give a workload for each of up to {_MOST_PROFILES} job names"
        raise InputError("profiles", f"{message}, got {shown(value)}.")
    return value


@dataclass(frozen=True, kw_only=True)
class WhatifOptions:
    add: str = declare("string", "GPUs to add, like '32 h100' or '32 h100, 8 l40s'.", "", maximum=1000)
    added_per_node: int | None = size(
        "GPUs in each added node. By default as in that type's nodes, or 8.", None, maximum=1024
    )
    retire: str = declare("string", "GPUs to retire: 'v100' for all of them, or '8 v100'.", "", maximum=1000)
    demand: float = declare(
        "number", "Times the history's work: 1.2 is a fifth more.", 1.0, minimum=0.05, maximum=10
    )
    power_limit_w: float | None = declare("number", "A cap on each GPU.", None, maximum=10_000)
    speed: str = declare(
        "string",
        "Your own ratio for jobs that move to a type: 'h100=1.8' is 1.8 times as fast.",
        "",
        maximum=1000,
    )
    profiles: Mapping[str, Any] | None = declare(
        "object",
        "By job name, where * is any text: a job profile, or a query without its gpu.",
        None,
        parse=_profiles,
        schema={"type": ["object", "string"]},
    )
    growth_per_quarter: float | None = declare(
        "number", "For plan buy: 0.1 is 10%. By default the history's trend.", None, minimum=-0.9, maximum=2
    )


def listed(text: str) -> list[str]:
    """The parts of ``32 h100, 1,024 l40s``. A comma between thousands splits nothing."""
    parts = re.split(r"[,;+]", re.sub(r"(?<![\w-])(\d{1,3}),(\d{3})\b", r"\1\2", text))
    return [part.strip() for part in parts if part.strip()]
