"""Whole answers side by side, for ``gpucast compare`` and the page. What does not run is kept, unranked."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from gpucast_data.fields import declare, fields_of, read_fields
from gpucast_data.gpus import Gpu, resolve_gpu, whole_gpus
from gpucast_data.io.cells import field_value
from gpucast_data.readers.prices import PRICES_SCHEMA, Prices, requested_prices
from gpucast_data.schema.answers import Answer, scaled
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.notices import notices_in, warned
from gpucast_models.predictor import Predictor
from gpucast_models.workloads.registry import OPS, WORKLOADS
from gpucast_models.workloads.roofline import roofline_of
from gpucast_planner.answers.rankings import Compared, ComparedGpu, ComparedVariant, PredictedGpu
from gpucast_planner.ranking import ranker
from gpucast_planner.ranking.candidates import Candidate, read_workload
from gpucast_planner.ranking.outcomes import Answered, Outcome, Query, Refused
from gpucast_planner.ranking.ranker import MEASURES, Measure, PredictMany
from gpucast_planner.ranking.setups import GOAL_SCHEMA, Goal, SizeMany, read_goal
from gpucast_planner.ranking.sizer import size_many
from gpucast_planner.spec.sections import laid_to, listed, mapping

MAX_COMPARED_GPUS = 128
_TOKEN_COST = Measure("usd_per_million_tokens")


def _typed_workload(value: object) -> Query:
    """The page sends numbers as they were typed."""
    workload = read_workload(value)
    fields = OPS.fields(OPS.op_of(workload))
    return {name: field_value(fields[name], it) if name in fields else it for name, it in workload.items()}


def _spellings(value: object) -> dict[Gpu, str]:
    """Each GPU's name as it was written, so that its answer says what was assumed of it."""
    names = list(map(str, listed(value, "candidates", MAX_COMPARED_GPUS)))
    if [name.strip().lower() for name in names] == ["all"]:
        return {}
    with laid_to("candidates"):
        return {resolve_gpu(name)[0]: name for name in names}


@dataclass(frozen=True, kw_only=True)
class ComparisonRequest:
    workload: Mapping[str, object] = declare(
        "object", "A query without its gpu.", parse=_typed_workload, schema={"type": "object"}
    )
    candidates: Mapping[Gpu, str] | None = declare(
        "object",
        "The GPUs to compare. By default every whole one.",
        None,
        parse=_spellings,
        schema={"type": "array", "items": {"type": "string"}, "minItems": 1, "maxItems": MAX_COMPARED_GPUS},
    )
    prices: object = declare(
        "object", str(PRICES_SCHEMA["description"]), None, parse=lambda value: value, schema=PRICES_SCHEMA
    )
    by: str = declare("string", "What to rank by.", "runtime", choices=tuple(MEASURES))
    slo: Goal | None = declare("object", str(Goal.__doc__), None, parse=read_goal, schema=GOAL_SCHEMA)  # noqa: RUF009


def compare_gpus(
    body: object, table: Prices, predict_many: PredictMany, sizer: SizeMany
) -> list[ComparedGpu]:
    """One workload on many GPUs. The prices in ``table`` stand unless the body brings its own."""
    given = mapping(body, "body", 100, least=0)
    asked = ComparisonRequest(**read_fields(fields_of(ComparisonRequest), given, "a comparison"))
    if asked.workload.get("gpu") is not None:
        raise InputError("gpu", "The workload takes no gpu here. List GPUs in candidates.")
    gpus = asked.candidates or {gpu: name for name, gpu in whole_gpus().items()}
    trials = [(asked.workload, Candidate(name=gpu.name, gpu=written)) for gpu, written in gpus.items()]
    prices = requested_prices(asked.prices, table)
    outcomes = ranker.outcomes_of(trials, prices, predict_many, sizing=(asked.slo or Goal(), sizer))
    return [_gpu_entry(*pair) for pair in _compared(asked.workload, outcomes, asked.by, prices)]


def _gpu_entry(one: Outcome, compared: Compared) -> ComparedGpu:
    assert one.gpu
    entry: ComparedGpu = {"gpu": one.gpu.name, "capacity_bytes": one.gpu.memory_bytes, **compared}
    if isinstance(one, Refused):
        return entry
    is_priced = not (one.fitted and one.obstacle)
    whole: PredictedGpu = {
        **entry,
        "price": one.price.to_json() if one.price and is_priced else None,
        "usd_per_million_runs": scaled(one.cost_usd, 1e6) if one.cost_usd and is_priced else None,
        "speed_of_light_share": one.answer["speed_of_light_ms"] / (one.runtime_ms["value"] or 1),
        "roofline": roofline_of(one.query, one.answer, one.gpu),
    }
    return whole


def compare_variants(
    trials: Sequence[tuple[Query, Candidate]], by: str, goal: Goal, predictor: Predictor
) -> list[ComparedVariant]:
    """Each workload on its candidate, whose name is the label."""
    prices, sizing = predictor.prices, (goal, partial(size_many, predictor))
    outcomes = ranker.outcomes_of(trials, prices, predictor.predict_many, sizing=sizing)
    return [
        {"label": str(one.candidate.name), **compared}
        for one, compared in _compared(trials[0][0], outcomes, by, prices)
    ]


def measure_of(by: str, op: str) -> Measure:
    """Variants of an LLM may serve different loads, so their cost is that of a token."""
    counts_tokens = op in WORKLOADS and _TOKEN_COST.field in WORKLOADS[op].answer.__annotations__
    return _TOKEN_COST if by == "cost" and counts_tokens else MEASURES[by]


def _compared(
    workload: Query, outcomes: Sequence[Outcome], by: str, prices: Prices
) -> Iterator[tuple[Outcome, Compared]]:
    """The best first, then those that do not run, then errors. If all are errors, the commonest is raised."""
    refused = [one for one in outcomes if isinstance(one, Refused)]
    if len(refused) == len(outcomes):
        raise InputError(*Counter(one.error.args for one in refused).most_common(1)[0][0])
    standings = ranker.in_order(outcomes, measure_of(by, OPS.op_of(workload)))

    def answer_of(one: Answered) -> Answer:
        """With the price that it was ranked at, and the comparison's warnings, which a list cannot hold."""
        notices = notices_in(one.answer) + ranker.price_notices(prices, [one], outcomes)
        notices += ranker.passed_over(workload) + ranker.typical_price_notices([one] if by == "cost" else [])
        is_listed = "price" in one.answer and one.candidate.usd_per_gpu_hour is None
        price = {"price": one.price.to_json()} if one.price and is_listed else {}
        unpriced = _without_dollars(one.answer) if one.fitted and one.obstacle else {}
        return cast(Answer, {**one.answer, **price, **unpriced, **warned(notices)})

    for own in standings:
        rivals = [str(it.outcome.candidate.name) for it in standings if it is not own and it.overlaps(own)]
        setup, answer = own.outcome.setup, answer_of(own.outcome)
        yield (
            own.outcome,
            Compared(rank=own.rank, indistinguishable_from=rivals, setup=setup, obstacle=None, answer=answer),
        )
    for one in sorted((one for one in outcomes if one.obstacle), key=lambda one: isinstance(one, Refused)):
        found = answer_of(one) if isinstance(one, Answered) else one.error.to_json()
        reason = one.obstacle and one.obstacle.reason
        yield one, Compared(rank=None, indistinguishable_from=[], setup=None, obstacle=reason, answer=found)


def _without_dollars(answer: Mapping[str, Any]) -> dict[str, object]:
    budget = {"budget": answer["budget"] | {"usd": None}} if answer.get("budget") else {}
    return {"price": None, "usd_per_million_tokens": None, **budget}
