"""``plan search`` for training: the parallel plan that fits and is fastest, or cheapest within a deadline."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from gpucast_data.fields import Field, fields_of
from gpucast_data.gpus import Gpu
from gpucast_data.llm.parallelism import SPLIT_KINDS
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.notices import notices_in
from gpucast_data.workloads.llm_training import LlmTraining
from gpucast_models.workloads.llm_training.answer import LlmTrainingAnswer
from gpucast_models.workloads.llm_training.spec import LLM_TRAINING
from gpucast_planner.answers.searches import SearchPlan, TrainingChoice, TrainingFrontPoint, TrainingPoint
from gpucast_planner.plans.search import pareto_front
from gpucast_planner.sizing.costs import Accounts
from gpucast_planner.sizing.training_layouts import fitting_layouts
from gpucast_planner.spec.plan import Plan
from gpucast_planner.spec.sections import missing, searched
from gpucast_planner.spec.slo import rounded_up, with_headroom

MAX_JOBS = 256
_SEARCHED = ("gpus", "dtype", *SPLIT_KINDS, "zero", "recompute", "micro_batch")
_JOB_FIELDS = {
    name: field for name, field in fields_of(LlmTraining).items() if name not in ("model", "usd_per_gpu_hour")
}
_FIELDS = _JOB_FIELDS | {
    "global_batch": replace(_JOB_FIELDS["global_batch"], required=True, help="Sequences in a step."),
    "deadline_days": Field(
        type="number", help="The longest that train_tokens may take.", minimum=1e-3, maximum=1e5
    ),
    "goal": Field(type="string", help="What to choose by.", choices=("cheapest", "fastest")),
}


def search_training(plan: Plan) -> SearchPlan:
    name = plan.model_of(plan.only_service)
    jobs = searched(plan.given.training, "training", _FIELDS, _SEARCHED, MAX_JOBS // len(plan.prices))
    deadline_days, goal = jobs[0].get("deadline_days"), jobs[0].get("goal", "cheapest")
    if deadline_days and not jobs[0].keys() & {"train_tokens", "dataset_size"}:
        raise missing("training.train_tokens", "deadline_days is the time for them")
    if plan.given.objective != "dollars":
        plan.warn("unused_field", "A training search chooses by training.goal, and not by objective.")
    accounts, breaches = Accounts(plan), []
    refusals: list[InputError] = []
    found = []
    for (gpu, price), job in plan.counting("Searching", [*product(plan.prices.items(), jobs)]):
        limit_w = gpu.limit_under(job.get("power_limit_w"))
        wall_w = job["gpus"] * float(plan.site.wall_w(gpu, limit_w))
        if breach := accounts.breach_by({gpu.name: job["gpus"]}, wall_w, "The job"):
            breaches.append(breach)
        else:
            given = {key: value for key, value in job.items() if key in _JOB_FIELDS}
            for fields in fitting_layouts(plan.predictor, gpu, given | {"model": name}, refusals):
                query = {"op": "llm_training", "gpu": gpu.in_a_query, **fields}
                query["usd_per_gpu_hour"] = price.usd_per_gpu_hour
                found.append((query, LLM_TRAINING.ask(plan.predictor, query), gpu))
    if not found and not refusals and breaches:
        raise breaches[0]
    if not found:
        reasons = [one for one in refusals if one.code == "does_not_fit"] or refusals
        message = " ".join(["No parallel plan was found.", *map(str, reasons[:1])])
        message += " Offer more training.gpus." * any(one.code == "does_not_fit" for one in reasons)
        raise InputError("training", message, reasons[0].code if reasons else "invalid_value")
    rows = [_point(plan, *one) for one in found]
    step_ms, usd = np.array([(row["step_ms"], row["usd_per_million_tokens"]) for row in rows]).T
    roomy = np.array([row["fits_with_headroom"] for row in rows])
    if not roomy.any():
        plan.warn(
            "no_headroom",
            "No plan fits with headroom for the error in its memory. Try the choice before you commit.",
        )
        roomy = ~roomy
    in_time = roomy & (
        np.array([row["days_with_headroom"] or 0 for row in rows]) <= (deadline_days or np.inf)
    )
    if not in_time.any():
        fastest = rows[int(np.argmin(np.where(roomy, step_ms, np.inf)))]
        days, with_room = (rounded_up(it or 0, 3) for it in (fastest["days"], fastest["days_with_headroom"]))
        raise InputError(
            "training.deadline_days",
            f"No plan meets {deadline_days:g} days. The fastest, on {fastest['gpus']:,} {fastest['gpu']}, "
            f"takes {days} days, or {with_room} with headroom. Offer more training.gpus.",
        )
    best = int(np.argmin(np.where(in_time, step_ms if goal == "fastest" else usd, np.inf)))
    query, answer, gpu = found[best]
    plan.notices += notices_in(answer)
    plan.assumptions += [
        f"The choice is the {goal}, and has headroom in time and memory for a confidence of "
        f"{plan.given.confidence:g}.",
        *answer["assumptions"],
    ]
    price = plan.prices[gpu].to_json()
    choice: TrainingChoice = {
        **rows[best],
        "basis": answer["basis"]["runtime"],
        "price": price,
        "query": query,
    }
    front: list[TrainingFrontPoint] = [
        {**rows[at], "meets_deadline": bool(in_time[at])} for at in pareto_front(step_ms, usd, roomy)
    ]
    return {
        "plan": "search",
        "configurations": len(rows),
        "choice": choice,
        "front": front,
        "alternatives": [],
        **plan.explanation(),
    }


def _point(plan: Plan, query: Mapping[str, Any], answer: LlmTrainingAnswer, gpu: Gpu) -> TrainingPoint:
    budget, cost, confidence = answer["budget"], answer["usd_per_million_tokens"], plan.given.confidence
    assert cost  # Every candidate has a price.
    return {
        "gpu": gpu.name,
        "gpus": answer["gpus"],
        "dp": answer["dp"],
        "dtype": answer["dtype"],
        "tp": query["tp"],
        "pp": query["pp"],
        "cp": query["cp"],
        "ep": query["ep"],
        "zero": query["zero"],
        "recompute": query["recompute"],
        "micro_batch": query["micro_batch"],
        "step_ms": answer["runtime_ms"]["value"],
        "mfu": answer["mfu"]["value"],
        "memory_bytes": answer["memory_bytes"]["value"],
        "usd_per_million_tokens": cost["value"],
        "fits_with_headroom": with_headroom(answer["memory_bytes"], confidence) <= gpu.memory_bytes,
        "days": budget["days"]["value"] if budget else None,
        "days_with_headroom": with_headroom(budget["days"], confidence) if budget else None,
        "usd": budget["usd"]["value"] if budget and budget["usd"] else None,
    }
