"""``plan search``: every way to serve one model, the Pareto front of cost against latency, and the choice."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from gpucast_data.schema.errors import InputError
from gpucast_data.schema.notices import notices_in
from gpucast_models.predictor import Predictor
from gpucast_models.stats.arrays import Floats, Mask
from gpucast_models.workloads.llm_serving.answer import LlmInferenceAnswer
from gpucast_planner.answers.plans import Alternative
from gpucast_planner.answers.searches import SearchPlan, ServingChoice, ServingFrontPoint, ServingPoint
from gpucast_planner.export.pools import SPLIT_ASSUMPTION
from gpucast_planner.plans.alternatives import untried_settings, worth_saying
from gpucast_planner.simulation.closed_loops import ClosedLoop, Room, Rows
from gpucast_planner.simulation.replica_options import (
    Option,
    Splitting,
    doubt_among,
    options_for,
    serving_of,
    splitting_for,
)
from gpucast_planner.simulation.served_model import usual_load
from gpucast_planner.sizing.costs import Accounts
from gpucast_planner.spec.plan import Plan
from gpucast_planner.spec.sections import declared
from gpucast_planner.spec.serving import LAYOUT_FIELDS, Settings
from gpucast_planner.spec.slo import Slo, rounded_up

_PREFILL_FINALISTS = 2
# Where the simulator disagrees with a row, the batches down to this share of it go too, and more each time.
_SUSPECT_SHARE = 0.9
_SHARED_ERROR = 1.1
_JUDGED = ("ttft_ms", "tpot_ms", "output_tokens_per_s", "usd_per_million_tokens", "joules_per_token")


class _Kind(NamedTuple):
    """What the rows of one group have in common."""

    option: Option
    prefill: Option | None = None

    @property
    def options(self) -> list[Option]:
        return [self.option, self.prefill] if self.prefill else [self.option]


def plan_search(plan: Plan, wide: bool = True) -> SearchPlan:
    """For serving. Unless it is ``wide``, the options are only those that a fleet is made of."""
    service = plan.only_service
    slo, load = declared(Slo, service.slo, "slo"), usual_load(plan, service)
    options = options_for(plan, service, plan.prices, wide=wide)
    splitting = splitting_for(plan, service, options, wide=wide)
    groups = {kind: rows for kind, rows in _screened(plan, slo, load, options, splitting) if len(rows.batch)}
    if not groups:
        raise InputError("serving.prefill", "No pair of pools keeps up within the limits.", "over_limit")
    table = _Table(plan, slo, load, groups)
    best, answer = table.choice()
    kind = table.kind(best)
    plan.notices += notices_in(answer)
    for option in kind.options:
        plan.cite_price(option.gpu)
    plan.assumptions += [
        f"A replica is kept full: batch requests of {load['input_tokens']:,} tokens in and "
        f"{load['output_tokens']:,} out, in a steady state. Latencies are means. `gpucast plan fleet` sizes "
        "for arrivals and percentiles.",
        f"The choice meets the SLO with headroom, for a confidence of {plan.given.confidence:g}.",
        *[SPLIT_ASSUMPTION] * bool(kind.prefill),
    ]
    choice: ServingChoice = {
        **table.point(best),
        "basis": answer["basis"]["runtime"],
        "price": kind.option.price.to_json(),
        "query": table.query(best),
        "command": None,
    }
    tokens, deployment = ClosedLoop(kind.option, load).usual.longest_tokens, kind.option.deployment
    sequences = table.rows.clients[best] * load.get("samples", 1) / choice["replicas"] / deployment.server.dp
    batch = min(math.ceil(sequences), kind.option.max_batch)
    choice["command"] = deployment.command(batch, tokens, "decode" if kind.prefill else "both")
    if kind.prefill:
        choice["prefill"]["command"] = kind.prefill.deployment.command(
            kind.prefill.max_batch, tokens, "prefill"
        )
    return {
        "plan": "search",
        "configurations": len(table.cost),
        "choice": choice,
        "front": table.front(),
        "alternatives": worth_saying(_alternatives(plan, slo, load, kind.option)) if wide else [],
        **plan.explanation(),
    }


def _alternatives(plan: Plan, slo: Slo, load: Mapping[str, int], chosen: Option) -> Iterator[Alternative]:
    """By the closed form, for one replica of the choice: as it is, and on half the GPUs if it shrinks."""
    server, model = chosen.deployment.server, chosen.deployment.model
    # Another engine's kernels would take as long to load as the whole search takes.
    given = {"backend": server.backend, **serving_of(plan, plan.only_service).settings[-1]}

    def cost(settings: Settings) -> tuple[float, int]:
        with suppress(InputError):
            option = chosen.with_settings(**settings) if settings else chosen
            loop = ClosedLoop(option, load)
            if loop.held and not option.deployment.profile.unsupported(option.gpu):
                rows = loop.whole(1)
                meets = slo.met_by(rows.ttft_ms * chosen.headroom, rows.tpot_ms * chosen.headroom)
                return float(_cost(plan, rows).min(where=meets, initial=np.inf)), option.gpus
        return math.inf, 0

    before, _ = cost({})
    halved = {"tp": server.tp // 2, "ep": max(server.ep // 2, 1)}
    for words, change in untried_settings(chosen, given) if math.isfinite(before) else ():
        may_halve = "dtype" in change and server.tp > 1 and "tp" not in given
        after, gpus = min(map(cost, [change, {**change, **halved}] if may_halve else [change]))
        if (saving := 1 - after / before) > doubt_among([chosen]):
            name = model.name or model.model_type
            yield Alternative(model=name, change=words, serving=dict(change), gpus=gpus, saving=saving)


def _cost(plan: Plan, rows: Rows) -> Floats:
    return rows.usd_per_million_tokens if plan.given.objective == "dollars" else rows.joules_per_token


def _screened(
    plan: Plan, slo: Slo, load: Mapping[str, int], options: Sequence[Option], splitting: Splitting
) -> Iterator[tuple[_Kind, Rows]]:
    serving = serving_of(plan, plan.only_service)
    replicas, every = serving.replicas or 1, dict.fromkeys((*options, *splitting.options))
    loops = {option: loop for option in every if (loop := ClosedLoop(option, load)).held}
    if not (options := [option for option in options if option in loops]):
        message = "No candidate has the cache for one request of these lengths."
        raise InputError("traffic", message, "does_not_fit")
    replica_w = {option: option.provisioned_w(plan.site) for option in loops}
    room = Room(plan.available, plan.given.power_budget_w or math.inf, replica_w)
    if not (within := [option for option in options if room.holds((option, replicas))]):
        least = min(options, key=lambda option: option.limit_w)
        taken = {least.gpu.name: replicas * least.gpus}, replicas * replica_w[least]
        raise cast(InputError, Accounts(plan).breach_by(*taken, "That many" if replicas > 1 else "A replica"))
    prefills = [loops[one] for one in splitting.options if one in loops and room.holds((one, 1))]

    def promise(prefill: ClosedLoop) -> float:
        alone_ms, most_rps, _ = prefill.reading
        spare_ms = slo.limits_ms[0] / prefill.option.headroom - alone_ms
        return (
            prefill.option.usd_per_hour / most_rps / prefill.busiest(spare_ms) * (1 if spare_ms > 0 else 1e6)
        )

    prefills.sort(key=promise)
    counts = (serving.prefill.replicas if serving.prefill else None, serving.replicas)
    for option in plan.counting("Searching", within):
        if not splitting.is_required:
            yield _Kind(option), loops[option].whole(replicas)
        paired = [one for one in prefills if splitting.pairs(one.option, option)]
        for prefill in paired[:_PREFILL_FINALISTS]:
            limit_ms = slo.limits_ms[0] / max(option.headroom, prefill.option.headroom)
            yield _Kind(option, prefill.option), loops[option].behind(prefill, limit_ms, room, counts)


class _Table:
    """Every configuration. A row that is judged takes the figures that its query is answered with."""

    def __init__(self, plan: Plan, slo: Slo, load: Mapping[str, int], groups: Mapping[_Kind, Rows]) -> None:
        self._plan, self._slo, self._load, self._kinds = plan, slo, load, list(groups)
        self.rows = rows = Rows(*map(np.concatenate, zip(*groups.values(), strict=True)))
        self._group = np.repeat(np.arange(len(groups)), [len(one.batch) for one in groups.values()])
        self._headroom = np.array([max(it.headroom for it in kind.options) for kind in groups])[self._group]
        self._doubt = np.array([doubt_among(kind.options) for kind in groups])[self._group]
        self._generates = self._kinds[0].option.deployment.model.generates
        self._is_kept = np.ones(len(self._group), dtype=bool)
        self.cost = _cost(plan, rows)

    def kind(self, at: int) -> _Kind:
        return self._kinds[int(self._group[at])]

    def choice(self) -> tuple[int, LlmInferenceAnswer]:
        """The cheapest row that meets the SLO, once it has been judged."""
        answers: dict[int, LlmInferenceAnswer] = {}
        upsets: Counter[int] = Counter()
        while True:
            meets = self._meeting()[1]
            if not meets.any() and (self._headroom > 1).any():
                self._headroom = np.ones_like(self._headroom)
                text = "The SLO is met only if the GPUs are as fast as predicted, with no headroom."
                self._plan.warn("no_headroom", text)
                continue
            best = int(np.argmin(np.where(meets, self.cost, np.inf))) if meets.any() else self._nearest()
            if best in answers:
                if not meets.any():
                    raise self._refusal(best)
                return best, answers[best]
            self._plan.tell_progress()
            answers[best] = cast(LlmInferenceAnswer, self._plan.predictor.predict(self.query(best)))
            error, group = self._corrected(best, answers), self._group[best]
            is_late = self.rows.ttft_ms[best] * self._headroom[best] > self._slo.limits_ms[0]
            if is_late or error > (_SHARED_ERROR if self.kind(best).prefill else 1 + 1e-6):
                upsets[group] += 1
                suspect = self.rows.batch > self.rows.batch[best] * _SUSPECT_SHARE ** upsets[group] ** 2
                self._is_kept &= ~(suspect & (self._group == group))
                self._is_kept[list(answers)] = True

    def _corrected(self, at: int, answers: Mapping[int, LlmInferenceAnswer]) -> float:
        """Give a row its answer's figures, and return the factor by which its cost or TPOT rose."""
        rows, before = self.rows, (self.cost[at], self.rows.tpot_ms[at])
        for name in _JUDGED:
            if estimate := cast(Mapping[str, float] | None, answers[at].get(name)):
                getattr(rows, name)[at] = estimate["value"]
        errors = self.cost[at] / before[0], rows.tpot_ms[at] / (before[1] or 1)
        if rows.prefill_replicas[at]:
            # The closed form errs alike for all splits, and the simulator is slow to ask about each.
            dearer, slower = np.clip(errors, 1, _SHARED_ERROR)
            alike = np.setdiff1d(np.flatnonzero(rows.prefill_replicas), list(answers))
            rows.usd_per_million_tokens[alike] *= dearer
            rows.joules_per_token[alike] *= dearer
            rows.output_tokens_per_s[alike] /= dearer
            rows.tpot_ms[alike] *= slower
        return float(max(errors))

    def front(self) -> list[ServingFrontPoint]:
        in_time, meets = self._meeting()
        latency_ms = self.rows.tpot_ms if self._generates else self.rows.ttft_ms
        front = pareto_front(latency_ms, self.cost, in_time)
        return [{**self.point(at), "meets_slo": bool(meets[at])} for at in front]

    def point(self, at: int) -> ServingPoint:
        rows, (option, prefill) = self.rows, self.kind(at)
        point: ServingPoint = {
            **option.to_json(),  # type: ignore[typeddict-item]
            "replicas": int(rows.replicas[at]),
            "batch": int(rows.batch[at]),
            "ttft_ms": float(rows.ttft_ms[at]),
            "tpot_ms": float(rows.tpot_ms[at]) if self._generates else None,
            "output_tokens_per_s": float(rows.output_tokens_per_s[at]),
            "usd_per_million_tokens": float(rows.usd_per_million_tokens[at]),
            "joules_per_token": float(rows.joules_per_token[at]),
        }
        if prefill:
            point["prefill"] = {**prefill.to_json(), "replicas": int(rows.prefill_replicas[at])}  # type: ignore[typeddict-item]
        return point

    def query(self, at: int) -> dict[str, object]:
        option, prefill = self.kind(at)
        server = option.deployment.server
        defaults = vars(type(server)(model=""))
        query = {
            "op": "llm_inference",
            **_priced(option),
            **{name: value for name, value in vars(server).items() if value != defaults[name]},
            **self._load,
            "concurrency": int(self.rows.clients[at]),
        }
        if self.rows.replicas[at] > 1:
            query["replicas"] = int(self.rows.replicas[at])
        if prefill:
            own = prefill.deployment.server
            query["prefill"] = {
                "replicas": int(self.rows.prefill_replicas[at]),
                **{name: getattr(own, name) for name in LAYOUT_FIELDS},
                **({"max_batched_tokens": own.max_batched_tokens} if own.max_batched_tokens else {}),
                **(_priced(prefill) if prefill.gpu != option.gpu else {}),
            }
        return query

    def _meeting(self) -> tuple[Mask, Mask]:
        """Which rows meet the limit on TTFT, and which meet both limits.

        A split that was not asked for counts only if it beats by more than its doubt all that keeps the
        phases together, and is as fast or also meets the SLO.
        """
        rows, (ttft_limit_ms, tpot_limit_ms) = self.rows, self._slo.limits_ms
        in_time = self._is_kept & (rows.ttft_ms * self._headroom <= ttft_limit_ms)
        meets = in_time & (rows.tpot_ms * self._headroom <= tpot_limit_ms)
        is_whole = rows.prefill_replicas == 0
        latency_ms = np.where(meets, 0, rows.tpot_ms)
        rivals = pareto_front(latency_ms, self.cost, in_time & is_whole)
        rival_cost = np.append(np.inf, self.cost[rivals])[
            np.searchsorted(latency_ms[rivals], latency_ms, "right")
        ]
        counts = is_whole | (self.cost < (1 - self._doubt) * rival_cost)
        return in_time & counts, meets & counts

    def _nearest(self) -> int:
        """Where no row meets the SLO, the one that comes nearest."""
        in_time, rows = self._meeting()[0], self.rows
        latency_ms, among = (rows.tpot_ms, in_time) if in_time.any() else (rows.ttft_ms, self._is_kept)
        return int(np.argmin(np.where(among, latency_ms, np.inf)))

    def _refusal(self, best: int) -> InputError:
        found_ms = zip(("ttft_ms", "tpot_ms"), self._slo.limits_ms, strict=True)
        missed = {
            name: f"The best {name} is {rounded_up(ms)}; the SLO asks {limit_ms:g}."
            for name, limit_ms in found_ms
            if (ms := getattr(self.rows, name)[best]) > limit_ms
        }
        message = f"No configuration meets the SLO. {' '.join(missed.values())}"
        given = serving_of(self._plan, self._plan.only_service).settings[-1]
        if {"dtype": "fp8"} in (change for _, change in untried_settings(self.kind(best).option, given)):
            message += " FP8 weights were not tried: add `dtype: fp8` under serving."
        return InputError(f"slo.{next(iter(missed))}", message, "slo_unreachable")


def _priced(option: Option) -> dict[str, object]:
    return {"gpu": option.gpu.in_a_query, "usd_per_gpu_hour": option.price.usd_per_gpu_hour}


def pareto_front(latency: Floats, cost: Floats, allowed: Mask) -> list[int]:
    """The allowed positions that no other beats on both, from the fastest to the cheapest."""
    order = np.lexsort((cost, latency))
    order = order[allowed[order]]
    cheapest_before = np.minimum.accumulate(np.append(np.inf, cost[order]))[:-1]
    return [int(at) for at in order[cost[order] < cheapest_before]]


def front_beside(
    answer: Mapping[str, object], document: object, predictor: Predictor, folder: Path = Path()
) -> Sequence[Mapping[str, object]]:
    """For the report of a plan with pools. One of several models, or of measured throughputs, has none."""
    with suppress(InputError):
        if "pools" in answer:
            return plan_search(Plan(document, predictor, folder), wide=False)["front"]
    return []
