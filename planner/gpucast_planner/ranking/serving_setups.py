"""The layout and the replicas with which one kind of GPU serves a whole load for the least cost."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from gpucast_data.fields import fields_of
from gpucast_data.io.formatting import cell_text
from gpucast_data.llm import resolve_model
from gpucast_data.queries.parsing import Asked, parse_as
from gpucast_data.schema.errors import InputError
from gpucast_data.workloads.cluster import MAX_GPUS
from gpucast_data.workloads.llm_inference import LlmInference, LlmPools, LlmServer
from gpucast_models.predictor import Predictor
from gpucast_models.workloads.llm_serving.deployment import Deployment
from gpucast_models.workloads.llm_serving.explain import queue_warnings
from gpucast_models.workloads.llm_serving.images import with_images_as_tokens
from gpucast_models.workloads.llm_serving.loads import engine_count, engine_of_replica, most_running
from gpucast_models.workloads.llm_serving.serving import ServedLoad, serve
from gpucast_planner.ranking.setups import Fitted, Goal, Wanted
from gpucast_planner.simulation.closed_loops import ClosedLoop
from gpucast_planner.simulation.layouts import layouts_for
from gpucast_planner.simulation.pools import fewest
from gpucast_planner.simulation.replica_options import Option
from gpucast_planner.spec.serving import LAYOUT_FIELDS

# A query with one of these says what its deployment is.
_FIXING = {"tp", "prefill", "ffn_gpus"}
_NOT_OF_REQUESTS = {*fields_of(LlmPools), "concurrency", "rate_rps"}
# The closed form has only means, so a rate can take more replicas than it says, but not so many times more.
_MOST_GROWTH = 8
# A setup on more GPUs ends its clients' requests sooner, which can cost less. On twice as many it never does.
_REACH = 2


class _Layout(NamedTuple):
    deployment: Deployment
    least: int
    """The fewest replicas that keep up."""
    guess: int
    """Those that meet the goal by the closed form. 0 if a lone request misses it."""

    @property
    def gpus(self) -> float:
        return self.deployment.gpus * self.guess or math.inf


def serving_setup(predictor: Predictor, wanted: Wanted) -> Fitted:
    asked = parse_as("llm_inference", LlmInference, wanted.query)
    asked = with_images_as_tokens(asked, local=predictor.local)
    given = {name: it for name, it in vars(asked.workload).items() if wanted.query.get(name) is not None}
    served = None if given.keys() & _FIXING else _best(predictor, asked, given, wanted)
    chosen = (*LAYOUT_FIELDS, "replicas") if served else ()
    served = served or serve(Deployment(predictor, asked.gpu, asked.workload), asked.workload)
    layout = {name: count for name in chosen if (count := getattr(served.query, name)) > 1}
    return Fitted(layout, _shortfall(served, wanted.goal), _input_share(served))


def _best(
    predictor: Predictor, asked: Asked[LlmInference], given: Mapping[str, object], wanted: Wanted
) -> ServedLoad | None:
    """Where nothing carries the load, the setup that came nearest. None if the model fits in no layout."""
    query, goal, most_gpus = asked.workload, wanted.goal, int(min(wanted.most_gpus, MAX_GPUS))
    tried: list[ServedLoad] = []

    @cache
    def served(deployment: Deployment, replicas: int) -> ServedLoad:
        split = {name: getattr(deployment.server, name) for name in LAYOUT_FIELDS}
        tried.append(serve(deployment, replace(query, replicas=replicas, **split)))
        return tried[-1]

    def carries(deployment: Deployment, replicas: int) -> bool:
        return not _shortfall(served(deployment, replicas), goal)

    layouts, found = _layouts(predictor, asked, given, wanted), list[ServedLoad]()
    for deployment, least, guess in sorted(layouts, key=lambda layout: layout.gpus):
        room = min([most_gpus, *((1 if query.rate_rps else _REACH) * it.query.all_gpus - 1 for it in found)])
        most = min(room // deployment.gpus, _MOST_GROWTH * guess)
        if "replicas" in given:
            least, most = query.replicas, min(room // deployment.gpus, query.replicas)
        if guess and (guess <= most or not found):
            count = fewest(partial(carries, deployment), guess, min(least, most) or 1, most)
            found += [served(deployment, count)] if count else []
    if found:
        return min(found, key=lambda one: one.query.all_gpus / one.output_tokens_per_s)
    for deployment, least, _ in layouts[-2:] if not tried else ():
        # With replicas to spare, the answer shows the best that this GPU can do.
        ample = (
            query.replicas
            if "replicas" in given
            else _MOST_GROWTH * least
            if query.rate_rps
            else query.concurrency
        )
        served(deployment, max(min(ample, most_gpus // deployment.gpus), 1))
    return min(tried, key=lambda one: _distance(one, goal), default=None)


def _layouts(
    predictor: Predictor, asked: Asked[LlmInference], given: Mapping[str, object], wanted: Wanted
) -> list[_Layout]:
    """Those that fit and could be the cheapest. A pipeline is only for where a node is too small."""
    query, found, widest = asked.workload, list[_Layout](), 0
    server = {name: getattr(query, name) for name in fields_of(LlmServer)}
    splits = layouts_for(resolve_model(query.model, local=predictor.local), asked.gpu, given)
    for split in sorted(splits, key=lambda split: (split.pp, split.gpus)):
        least_gpus = min((it.gpus for it in found), default=math.inf)
        if split.gpus > wanted.most_gpus or split.gpus >= _REACH * least_gpus:
            continue
        adds_stages = split.pp > 1 and "pp" not in given
        if adds_stages and (
            split.tp < widest or split.gpus >= least_gpus or (found and least_gpus == math.inf)
        ):
            continue
        try:
            ways = {name: getattr(split, name) for name in LAYOUT_FIELDS}
            deployment = Deployment(predictor, asked.gpu, LlmServer(**server | ways))
        except InputError:
            continue
        widest, loop = max(widest, split.tp), _closed_loop(deployment, query)
        if loop.held and deployment.accepts(loop.usual.longest_tokens):
            found.append(_counted(loop, query, wanted.goal))
    return found


def _closed_loop(deployment: Deployment, query: LlmInference) -> ClosedLoop:
    option = Option.unpriced(deployment)
    return ClosedLoop(
        option, {name: getattr(query, name) for name in fields_of(LlmInference).keys() - _NOT_OF_REQUESTS}
    )


def _counted(loop: ClosedLoop, query: LlmInference, goal: Goal) -> _Layout:
    deployment = loop.option.deployment
    engine, one = engine_of_replica(deployment), replace(query, replicas=1, dp=deployment.server.dp)
    least = math.ceil(
        query.concurrency * query.samples / most_running(engine, one) / engine_count(engine, one)
    )
    if not (query.rate_rps or goal.ttft_ms or goal.tpot_ms):
        return _Layout(deployment, least, least)
    rows = loop.whole(1)
    needed = query.concurrency / rows.batch
    if query.rate_rps:
        needed = query.rate_rps * query.samples * loop.usual.output_tokens / rows.output_tokens_per_s
        least = math.ceil(needed.min())
    meets = (rows.ttft_ms <= (goal.ttft_ms or math.inf)) & (rows.tpot_ms <= (goal.tpot_ms or math.inf))
    return _Layout(deployment, least, math.ceil(needed[meets].min()) if meets.any() else 0)


def _latencies(served: ServedLoad, goal: Goal) -> list[tuple[str, float, float]]:
    """For each limit: what it is on, the time that was found, and the limit."""
    tails = served.percentiles if served.query.rate_rps else None
    ttft_ms = tails["ttft_ms"]["p95"] if tails else served.ttft_ms
    tpot_ms = tails["tpot_ms"]["p95"] if tails and tails["tpot_ms"] else served.tpot_ms
    found = [
        ("TTFT", ttft_ms, goal.ttft_ms),
        ("TPOT", tpot_ms * (served.usual.output_tokens > 1), goal.tpot_ms),
    ]
    return [(f"{'p95 ' * bool(tails)}{name}", ms, limit_ms) for name, ms, limit_ms in found if limit_ms]


def _queue(served: ServedLoad) -> str | None:
    codes = {notice.code for notice in queue_warnings(served, ())}
    if "overloaded" in codes:
        return f"it cannot keep up with {served.query.rate_rps:g} requests a second"
    if "requests_queue" in codes:
        asked = served.query.concurrency * served.query.samples
        return f"it runs {served.running:,} of the {asked:,} requests at once"
    return None


def _shortfall(served: ServedLoad, goal: Goal) -> str | None:
    late = [
        f"its {name} is {cell_text(ms)} ms against a limit of {limit_ms:,g}"
        for name, ms, limit_ms in _latencies(served, goal)
        if ms > limit_ms
    ]
    return _queue(served) or ", and ".join(late) or None


def _distance(served: ServedLoad, goal: Goal) -> tuple[float, ...]:
    over = max((ms / limit_ms for _, ms, limit_ms in _latencies(served, goal)), default=0)
    return bool(_queue(served)), over, -served.output_tokens_per_s


def _input_share(served: ServedLoad) -> float:
    """What the prompts alone would take of the time in which the GPUs are busy."""
    query, deployment = served.query, served.deployment
    if query.prefill:
        return query.prefill.gpus / query.all_gpus
    if not deployment.model.generates:
        return 1
    each_rps = served.output_tokens_per_s / served.usual.output_tokens / query.samples / query.replicas
    busy = min(each_rps * served.runtime_ms / 1000, 1)
    return min(each_rps / _closed_loop(deployment, query).reading[1] / busy, 1)
