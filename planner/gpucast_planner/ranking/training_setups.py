"""The count and the parallel plan with which one kind of GPU trains a model for the least cost."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from gpucast_data.io.formatting import cell_text
from gpucast_data.queries.parsing import parse_as, parse_gpu
from gpucast_data.schema.errors import InputError
from gpucast_data.workloads.llm_training import LlmTraining
from gpucast_models.predictor import Predictor
from gpucast_models.workloads.llm_training.spec import LLM_TRAINING
from gpucast_planner.ranking.setups import Fitted, Wanted
from gpucast_planner.sizing.training_layouts import TRAINING_LAYOUT, fitting_layouts
from gpucast_planner.spec.slo import with_headroom

# Sequences in a step, where the query gives neither that nor its GPUs.
_USUAL_BATCH = 256
_MOST_GPUS = 2**14
# Without a deadline, twice the GPUs must be this much cheaper.
_WORTH_A_DOUBLING = 0.03
# Counts that would be this many times late, even if the job scaled perfectly, are passed over.
_HOPELESS = 2
# The wanted chance that the job fits, as in a plan.
_CONFIDENCE = 0.8


class _Trial(NamedTuple):
    layout: Mapping[str, Any]
    gpu_ms: float
    """Of all the GPUs, for a step."""
    days: float
    """0 without a budget."""
    has_room: bool


def training_setup(predictor: Predictor, wanted: Wanted) -> Fitted:
    """A query that gives its GPUs and any part of their layout is taken as it is."""
    query = {name: it for name, it in wanted.query.items() if it is not None}
    is_fixed = "gpus" in query and query.keys() & TRAINING_LAYOUT
    best = _trial(predictor, query, {}) if is_fixed else _searched(predictor, query, wanted)
    if not (deadline_days := wanted.goal.deadline_days):
        return Fitted(best.layout)
    if not best.days:
        raise InputError("train_tokens", "train_tokens is required with deadline_days.", "missing_field")
    late = f"it takes {cell_text(best.days)} days against a deadline of {deadline_days:g}"
    if "gpus" in best.layout and (batch := best.layout.get("global_batch")):
        late += f", with a global_batch of {batch:,}. A larger one lets more GPUs work"
    return Fitted(best.layout, late if best.days > deadline_days else None)


def _searched(predictor: Predictor, query: Mapping[str, Any], wanted: Wanted) -> _Trial:
    """The GPUs are doubled until the job fits and meets its deadline, and then while that saves."""
    least = math.prod(ways for name in ("tp", "pp", "cp") if type(ways := query.get(name)) is int)
    asked = parse_as("llm_training", LlmTraining, {"gpus": least, **query})
    job, deadline_days = asked.workload, wanted.goal.deadline_days or math.inf
    given = {name: value for name, value in vars(job).items() if name in query}
    batch = job.global_batch or (job.gpus if "gpus" in query else _USUAL_BATCH)
    most = job.gpus if "gpus" in query else min(wanted.most_gpus, _MOST_GPUS)
    gpus, trials, best = job.gpus, list[_Trial](), None
    while gpus <= most:
        layouts = fitting_layouts(
            predictor, asked.gpu, given | {"gpus": gpus, "global_batch": batch}, [], quick=True
        )
        own = [
            _trial(predictor, query, {name: it[name] for name in it if name not in given}) for it in layouts
        ]
        trials += own
        able = (it for it in own if it.has_room and it.days <= deadline_days)
        cheapest = min(able, key=lambda it: it.gpu_ms, default=None)
        if best and not (cheapest and cheapest.gpu_ms < (1 - _WORTH_A_DOUBLING) * best.gpu_ms):
            break
        best, gpus, late = cheapest, 2 * gpus, min((it.days for it in own), default=0) / deadline_days / 2
        while late > _HOPELESS and 2 * gpus <= min(most, batch):
            gpus, late = 2 * gpus, late / 2
    nearest = min(trials, key=lambda it: (max(it.days / deadline_days, 1), it.gpu_ms), default=None)
    return best or nearest or _trial(predictor, query, {"gpus": job.gpus})


def _trial(predictor: Predictor, query: Mapping[str, Any], layout: Mapping[str, Any]) -> _Trial:
    answer = LLM_TRAINING.ask(predictor, {**query, **layout})
    return _Trial(
        layout,
        answer["gpus"] * answer["runtime_ms"]["value"],
        answer["budget"]["days"]["value"] if answer["budget"] else 0,
        with_headroom(answer["memory_bytes"], _CONFIDENCE) <= parse_gpu(query["gpu"])[0].memory_bytes,
    )
