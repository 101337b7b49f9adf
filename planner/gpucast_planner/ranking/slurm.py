"""What to ask Slurm for: GPUs, nodes, and a time limit that the job is unlikely to reach."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from operator import mul
from typing import Any, cast

from gpucast_data.fields import MAX_TOTAL, declare, size
from gpucast_data.gpus import split_count
from gpucast_data.io.formatting import first_few
from gpucast_data.queries.parsing import parse_gpu
from gpucast_data.readers.cluster.inventory import Inventory
from gpucast_data.readers.prices import Prices
from gpucast_data.schema.answers import scaled
from gpucast_data.schema.errors import InputError, shown
from gpucast_data.schema.notices import Notice, notices_in, warned
from gpucast_data.workloads.cluster import spans_a_rack
from gpucast_models.workloads.llm_training.answer import TrainingBudget
from gpucast_models.workloads.registry import OPS
from gpucast_planner.answers.rankings import SlurmRequest
from gpucast_planner.ranking.candidates import Candidate
from gpucast_planner.ranking.outcomes import Refused
from gpucast_planner.ranking.ranker import PredictMany, outcomes_of
from gpucast_planner.spec.slo import with_headroom

_WORD = re.compile(r"[\w.+-]{1,200}", re.ASCII)
_TIME = re.compile(r"(?:(?P<days>\d{1,4})-)?(?P<clock>\d{1,7}(?::\d{1,2}){0,2})", re.ASCII)
_MINUTES_PER_DAY = 24 * 60
_MS_PER_MINUTE = 60_000
_LONGEST_DAYS = 3650
_ONE_RUN_IS = {"llm_training": "one step", "llm_inference": "one request"}


@dataclass(frozen=True, kw_only=True)
class SlurmOptions:
    steps: int | None = size(
        "Steps or repeats of the workload. By default a profile's own, or 1.", None, maximum=MAX_TOTAL
    )
    percentile: float = declare(
        "number", "The chance, in percent, that the job ends in time.", 99.0, minimum=50, maximum=99.99
    )
    startup_minutes: float = declare(
        "number", "Added for starting up and loading.", 5.0, minimum=0, maximum=_MINUTES_PER_DAY
    )
    gpus_per_node: int | None = size(
        "GPUs in each of your nodes. By default the workload's, or 8.", None, maximum=1024
    )
    gres_type: str | None = declare(
        "string", "Your site's name for the GPU, or '' for any. By default --gpu as typed.", None, maximum=200
    )
    partition: str | None = declare("string", "The partition. --nodes may tell its limit.", None, maximum=200)
    max_time: str | None = declare("string", "The partition's limit, as in sbatch.", None, maximum=20)


def slurm_request(
    workload: Mapping[str, Any],
    gpu: Any,
    options: SlurmOptions,
    prices: Prices,
    predict_many: PredictMany,
    inventory: Inventory | None = None,
) -> SlurmRequest:
    op, query = OPS.op_of(workload), dict(workload)
    found, _ = parse_gpu(gpu)
    fields, repeats = OPS.fields(op), options.steps or 1
    if options.gpus_per_node and "gpus_per_node" in fields and not spans_a_rack(found):
        query["gpus_per_node"] = options.gpus_per_node
    if options.steps and "steps" in fields:
        query["steps"], repeats = options.steps, 1
    (job,) = outcomes_of([(query, Candidate(gpu=gpu))], prices, predict_many)
    if isinstance(job, Refused):
        raise job.error
    if job.obstacle:
        advice = f"Choose another --gpu than {found.name}, or change the workload."
        code = "does_not_fit" if job.obstacle.cause == "memory" else "unsupported"
        raise InputError("gpu", f"{job.obstacle.reason} {advice}", code)

    answer, runtime_ms = job.answer, scaled(job.runtime_ms, repeats)
    notices = [notice for notice in notices_in(answer) if notice.code != "no_price"]
    is_one_step = answer.get("profile") == "traced" and query.get("steps") is None
    if budget := cast(TrainingBudget | None, answer.get("budget")):
        if options.steps:
            raise InputError("steps", "Give --steps or the workload's train_tokens, not both.")
        runtime_ms = scaled(budget["days"], _MINUTES_PER_DAY * _MS_PER_MINUTE)
    elif not options.steps and (unit := "one step" if is_one_step else _ONE_RUN_IS.get(op)):
        notices.append(
            Notice("one_run_only", f"The time is for {unit} alone. Give --steps for the whole job.")
        )
    allowed_ms = with_headroom(runtime_ms, options.percentile / 100)
    # Slurm reads 0 as no limit.
    minutes = max(math.ceil(allowed_ms / _MS_PER_MINUTE + options.startup_minutes), 1)
    if minutes > _LONGEST_DAYS * _MINUTES_PER_DAY:
        raise InputError(
            "steps", f"The job would need more than {_LONGEST_DAYS:,} days. Check its steps.", "too_large"
        )
    most_s = partition_limit_s(options.max_time, options.partition, inventory)
    if minutes * 60 > most_s:
        minutes = int(most_s // 60)
        over = f"the partition's limit of {time_text(minutes)}"
        if runtime_ms["value"] / _MS_PER_MINUTE + options.startup_minutes > minutes:
            advice = "Use another partition, or split the job with checkpoints."
            raise InputError("partition", f"The job should take longer than {over}. {advice}", "over_limit")
        notices.append(Notice("may_time_out", f"The time is cut to {over}, which the job may reach."))

    on_each_node = min(job.gpus, options.gpus_per_node or job.gpus_on_each_node)
    nodes = math.ceil(job.gpus / on_each_node)
    if nodes > 1 and op == "job":
        raise InputError("gpus_per_node", f"The job was watched on {job.gpus} GPUs of one node.")
    if idle := nodes * on_each_node - job.gpus:
        notices.append(
            Notice("idle_gpus", f"--gres is the same on each node, so {idle} of the GPUs will be idle.")
        )
    if options.gres_type is None:
        text = "The type in --gres is --gpu as typed. If `sinfo -o %G` has another, give --gres-type."
        notices.append(Notice("gres_type_assumed", text))
    gres = gres_of(gres_type_of(options.gres_type, gpu if isinstance(gpu, str) else found.name), on_each_node)
    return {
        "arguments": [
            *partition_arguments(options.partition),
            *[f"--nodes={nodes}"] * (nodes > 1),
            f"--gres={gres}",
            f"--time={time_text(minutes)}",
        ],
        "gres": gres,
        "nodes": nodes,
        "time": time_text(minutes),
        "time_minutes": minutes,
        "gpu": found.name,
        "runtime_ms": runtime_ms,
        "percentile": options.percentile,
        "runtime_at_percentile_ms": allowed_ms,
        "startup_minutes": options.startup_minutes,
        "basis": answer["basis"]["runtime"],
        "model_version": answer["model_version"],
        **warned(notices),
    }


def gres_type_of(given: str | None, gpu: str) -> str:
    """By default the GPU as typed: Slurm refuses a wrong type at once, but with none gives any GPU."""
    text = "_".join(split_count(gpu)[1].lower().removeprefix("gpu:").split()) if given is None else given
    if text and not _WORD.fullmatch(text):
        raise InputError("gres_type", f"{shown(text)} cannot be a Slurm type. Give one with --gres-type.")
    return text


def gres_of(gres_type: str, gpus_on_each_node: int) -> str:
    return ":".join(filter(None, ("gpu", gres_type, str(gpus_on_each_node))))


def partition_arguments(partition: str | None) -> list[str]:
    if partition and not _WORD.fullmatch(partition):
        raise InputError("partition", f"{shown(partition)} cannot be the name of one Slurm partition.")
    return [f"--partition={partition}"] if partition else []


def partition_limit_s(max_time: str | None, partition: str | None, inventory: Inventory | None) -> float:
    """Infinite if neither ``max_time`` nor the nodes' file tells it."""
    if max_time:
        return limit_in_s(max_time, "max_time")
    if not inventory or not partition:
        return math.inf
    known = sorted({*inventory.queue_limits_s, *(queue for node in inventory.nodes for queue in node.queues)})
    if known and partition not in known:
        raise InputError(
            "partition", f"The nodes have no partition {shown(partition)}, but {first_few(known)}."
        )
    return inventory.queue_limits_s.get(partition, math.inf)


def limit_in_s(text: str, field: str) -> float:
    """As sbatch reads --time: a bare number is minutes, 0 is no limit, and seconds round up."""
    if (text := text.strip()).lower() in ("infinite", "unlimited"):
        return math.inf
    if not (found := _TIME.fullmatch(text)):
        message = f"{field} must be minutes, or like 12:00:00 or 2-00:00:00, got {shown(text)}."
        raise InputError(field, message)
    parts = [int(part) for part in found["clock"].split(":")]
    units_s = (3600, 60, 1) if found["days"] or len(parts) == 3 else (60, 1)
    seconds = int(found["days"] or 0) * 86_400 + sum(map(mul, parts, units_s))
    return 60.0 * math.ceil(seconds / 60) or math.inf


def time_text(minutes: int) -> str:
    days, rest = divmod(minutes, _MINUTES_PER_DAY)
    return f"{f'{days}-' if days else ''}{rest // 60:02}:{rest % 60:02}:00"
