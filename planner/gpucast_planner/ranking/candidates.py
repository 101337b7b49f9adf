"""A request to rank: a workload, and the GPUs or nodes that it could run on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

from gpucast_data.fields import Field, built, checked, declare, fields_of, refuse_unknown, size
from gpucast_data.gpus import SPEC_SHEET_SCHEMA, whole_gpus
from gpucast_data.io.money import price_field
from gpucast_data.readers.cluster.node_labels import described, described_node
from gpucast_data.readers.prices import Prices, requested_prices
from gpucast_data.schema.errors import InputError, shown
from gpucast_planner.answers.rankings import Objective
from gpucast_planner.ranking.setups import Goal, read_goal

MAX_CANDIDATES = 10_000
MAX_DISTINCT_GPUS = 256
OBJECTIVE = Field(
    name="objective",
    type="string",
    help="What to have least of.",
    default="runtime",
    choices=get_args(Objective),
    aliases={"latency": "runtime", "time": "runtime", "price": "cost"},
)
_REQUEST_FIELDS = ("workload", "candidates", "objective", "prices", "slo")


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A GPU, or a node of them."""

    name: str | None = declare("string", "What the answer calls it. By default its GPU.", None, maximum=253)
    gpu: str | Mapping[str, Any] | None = declare(
        "object",
        "A GPU's name or spec sheet.",
        None,
        parse=lambda value: value,
        schema={"oneOf": [{"type": "string"}, SPEC_SHEET_SCHEMA]},
    )
    gpus: int | None = size("GPUs on the node. By default enough.", None, minimum=0)
    usd_per_gpu_hour: float | None = price_field("Its own price.")
    shared_by: int = size("The most workloads that take turns on each GPU.", 1)
    sharing: str = declare(
        "string",
        "How they share. With mps, each has an equal part of the memory.",
        "time_slicing",
        choices=("time_slicing", "mps"),
    )
    unavailable: str | None = declare(
        "string", "Why it takes no work now, if it does not.", None, maximum=500
    )


@dataclass(frozen=True, kw_only=True)
class RankRequest:
    workload: Mapping[str, Any]
    candidates: list[Candidate]
    objective: Objective
    prices: Prices
    goal: Goal = field(default_factory=Goal)
    check_gpu_count: bool = True


def read_request(document: object, prices: Prices, *, local: bool = False) -> RankRequest:
    """``prices`` stand unless the request brings its own, which may be a file if it is ``local``."""
    if not isinstance(document, Mapping):
        raise InputError("body", f"Give an object with workload and candidates, got {shown(document)}.")
    refuse_unknown(document, _REQUEST_FIELDS, "a ranking")
    workload, listed, objective, own_prices, slo = map(document.get, _REQUEST_FIELDS)
    if listed is None:
        listed = list(whole_gpus())
    if isinstance(listed, Mapping) and listed.keys() & {"items", "metadata"}:  # as kubectl prints nodes
        listed = listed.get("items", [listed])
    if not isinstance(listed, list | tuple) or not 0 < len(listed) <= MAX_CANDIDATES:
        raise InputError(
            "candidates", f"candidates must list 1 to {MAX_CANDIDATES:,} GPUs or nodes, got {shown(listed)}."
        )
    workload, candidates = read_workload(workload), _candidates(listed)
    return RankRequest(
        workload=workload,
        candidates=candidates,
        objective=OBJECTIVE.default if objective is None else OBJECTIVE.check(objective),
        prices=requested_prices(own_prices, prices, _sheet_names(candidates), local=local),
        goal=read_goal(slo),
    )


def read_workload(value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError("workload", f"workload must be a query without its gpu, got {shown(value)}.")
    return value


def _candidates(listed: Sequence[object]) -> list[Candidate]:
    candidates, products = [], set()
    for at, item in enumerate(listed):
        try:
            candidates.append(_candidate(item))
        except InputError as error:
            raise error.about(f"Candidate {at + 1}", f"candidates[{at}].{error.field}") from error
        products.add(repr(candidates[-1].gpu))
        if len(products) > MAX_DISTINCT_GPUS:
            raise InputError(
                "candidates", f"candidates may name at most {MAX_DISTINCT_GPUS} different GPUs.", "too_large"
            )
    return candidates


def _sheet_names(candidates: Sequence[Candidate]) -> set[str]:
    return {str(it.gpu["name"]) for it in candidates if isinstance(it.gpu, Mapping) and "name" in it.gpu}


def _candidate(item: object) -> Candidate:
    if isinstance(item, Mapping) and ("like" in item or "peak_tflops" in item):
        return Candidate(gpu=item)
    if isinstance(item, Mapping) and isinstance(item.get("metadata"), Mapping):
        return built(Candidate, described_node(item), "a node")
    given = {"gpu": item} if isinstance(item, str) else item
    if not isinstance(given, Mapping):
        raise InputError("gpu", f"Give a GPU's name, or an object with gpu or labels, got {shown(item)}.")
    fields = fields_of(Candidate)
    refuse_unknown(given, [*fields, "labels"], "a candidate")
    labels = given.get("labels")
    if not isinstance(labels, Mapping) and (labels is not None or given.get("gpu") is None):
        raise InputError("gpu", "Give its gpu, or its Kubernetes labels as an object.")
    stated = {name: value for name, value in given.items() if value is not None}
    return Candidate(**checked(fields, {**(described(labels) if labels else {}), **stated}, "a candidate"))
