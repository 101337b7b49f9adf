"""The ranker behind ``rank``, ``compare``, the page, the Kubernetes extender and ``slurm``.

``outcomes_of`` predicts and prices a workload on each candidate, and finds what would stop it running there.
``in_order`` ranks those outcomes by a measure.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpucast_data.gpus import Gpu, resolve_gpu
from gpucast_data.readers.prices import Price, Prices, shipped_prices
from gpucast_data.schema.answers import Answer, ErrorAnswer, Estimate, failed
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.notices import Notice
from gpucast_data.workloads.cluster import host_gpus
from gpucast_models.workloads.registry import OPS
from gpucast_planner.answers.rankings import PossibleRanks
from gpucast_planner.ranking.candidates import Candidate
from gpucast_planner.ranking.outcomes import Answered, Outcome, Query, Refused
from gpucast_planner.ranking.setups import SIZED_OPS, Goal, SizeMany, Wanted

PredictMany = Callable[[Sequence[Query]], Sequence[Answer | ErrorAnswer]]


class Measure(NamedTuple):
    field: str
    higher_is_better: bool = False


MEASURES = {
    "runtime": Measure("runtime_ms"),
    "energy": Measure("energy_j"),
    "memory": Measure("memory_bytes"),
    "throughput": Measure("output_tokens_per_s", higher_is_better=True),
    "ttft": Measure("ttft_ms"),
    "tpot": Measure("tpot_ms"),
    "cost": Measure("cost_usd"),
    "energy_per_token": Measure("joules_per_token"),
}


def outcomes_of(
    trials: Sequence[tuple[Query, Candidate]],
    prices: Prices,
    predict_many: PredictMany,
    *,
    check_gpu_count: bool = True,
    sizing: tuple[Goal, SizeMany] | None = None,
) -> list[Outcome]:
    """Predict each workload on its candidate, at the candidate's own price or else the one in ``prices``.

    Candidates with the same GPU share one prediction, which is made at the price of the first. With
    ``sizing``, an LLM gets the setup that carries its load on each.
    """
    resolved: dict[str, tuple[Gpu, Sequence[Notice]] | InputError] = {}
    queries: dict[object, Wanted] = {}
    goal, op = sizing[0] if sizing else Goal(), OPS.op_of(trials[0][0]) if trials else ""
    goal.check_applies(op)
    size_many = sizing[1] if sizing and op in SIZED_OPS else None
    asked: list[Refused | tuple[Candidate, Gpu, Price | None, object]] = []
    for workload, candidate in trials:
        if (spelling := repr(candidate.gpu)) not in resolved:
            resolved[spelling] = _resolved(candidate.gpu)
        if isinstance(found := resolved[spelling], InputError):
            asked.append(Refused(candidate, None, found))
            continue
        gpu, assumed = found
        price = prices.of(gpu, candidate.usd_per_gpu_hour, "the candidate")
        most_gpus = _most_gpus(candidate, gpu) if size_many else math.inf
        if (key := (id(workload), gpu, most_gpus, *assumed)) not in queries:
            queries[key] = Wanted(_query(workload, candidate, price), goal, most_gpus)
        asked.append((candidate, gpu, price, key))
    wanted = list(queries.values())
    results = (
        size_many(wanted) if size_many else [(None, it) for it in predict_many([it.query for it in wanted])]
    )
    answers = dict(zip(queries, results, strict=True))

    def outcome(candidate: Candidate, gpu: Gpu, price: Price | None, key: object) -> Outcome:
        fitted, answer = answers[key]
        if failed(answer):
            return Refused(candidate, gpu, InputError(**answer["error"]))
        query = {**queries[key].query, **fitted.layout} if fitted else queries[key].query
        return Answered(candidate, gpu, query, answer, price, check_gpu_count, fitted)

    return [one if isinstance(one, Refused) else outcome(*one) for one in asked]


def _most_gpus(candidate: Candidate, gpu: Gpu) -> float:
    """A full node is taken as one of many like it."""
    is_small = candidate.gpus is not None and candidate.gpus < host_gpus(gpu, 0)
    return candidate.gpus or 0 if is_small else math.inf


def _query(workload: Query, candidate: Candidate, price: Price | None) -> Query:
    query = {**workload, "gpu": candidate.gpu}
    if "usd_per_gpu_hour" in OPS.fields(OPS.op_of(workload)):
        query["usd_per_gpu_hour"] = price.usd_per_gpu_hour if price else 0
    return query


def _resolved(value: object) -> tuple[Gpu, Sequence[Notice]] | InputError:
    if value is None:
        return InputError("gpu", "No label names its GPU.", "unknown_gpu")
    try:
        return resolve_gpu(value)
    except InputError as error:
        return error


class Standing(NamedTuple):
    """The last three are None if it lacks the measure, as when it has no price."""

    outcome: Answered
    estimate: Estimate | None = None
    rank: int | None = None
    could_rank: PossibleRanks | None = None

    def overlaps(self, other: "Standing") -> bool:
        own, others = self.estimate, other.estimate
        return bool(own and others and own["low"] <= others["high"] and others["low"] <= own["high"])


def in_order(outcomes: Sequence[Outcome], measure: Measure) -> list[Standing]:
    """Those that run, the best first. Equal values share a rank, and of those the fastest comes first."""
    running = [one for one in outcomes if isinstance(one, Answered) and not one.obstacle]
    running.sort(key=lambda one: one.runtime_ms["value"])
    sign = -1 if measure.higher_is_better else 1
    found = [(one, one.estimate(measure.field)) for one in running]
    measured = [(one, estimate) for one, estimate in found if estimate]
    measured.sort(key=lambda pair: sign * pair[1]["value"])
    values = [sign * estimate["value"] for _, estimate in measured]
    ends = [sorted((sign * estimate["low"], sign * estimate["high"])) for _, estimate in measured]
    bests, worsts = sorted(best for best, _ in ends), sorted(worst for _, worst in ends)
    return [
        Standing(
            one,
            estimate,
            bisect_left(values, value) + 1,
            {"best": bisect_left(worsts, best) + 1, "worst": bisect_right(bests, worst)},
        )
        for (one, estimate), value, (best, worst) in zip(measured, values, ends, strict=True)
    ] + [Standing(one) for one, estimate in found if not estimate]


def price_notices(prices: Prices, about: Sequence[Outcome], among: Sequence[Outcome] = ()) -> list[Notice]:
    """How these outcomes' prices were read, and which prices neither they nor those ``among`` used."""

    def at_listed_price(outcomes: Sequence[Outcome]) -> list[Gpu]:
        return [*{one.gpu: None for one in outcomes if one.gpu and one.candidate.usd_per_gpu_hour is None}]

    return prices.notices_for(at_listed_price(about), at_listed_price(among))


def typical_price_notices(outcomes: Sequence[Answered]) -> list[Notice]:
    """The warning that a ranking by cost rests on the built-in prices, if it does."""
    typical = shipped_prices().by_gpu
    dates = {one.price.date for one in outcomes if one.price and one.price == typical.get(one.gpu.name)}
    text = "Some prices are the built-in ones, typical of {}. Give your own prices."
    return [Notice("typical_prices", text.format(date)) for date in dates]


def passed_over(workload: Query) -> list[Notice]:
    """A warning for each field of the workload that the candidates replace."""
    return [
        Notice("unused_field", f"The workload's {name} was passed over: each candidate has its own.")
        for name in ("gpu", "usd_per_gpu_hour")
        if workload.get(name) is not None
    ]
