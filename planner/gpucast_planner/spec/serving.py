"""A plan's ``serving``: the settings that it fixes or lists, and whether prefill has a pool of its own."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from gpucast_data.fields import Field, fields_of
from gpucast_data.llm.parallelism import SPLIT_KINDS
from gpucast_data.schema.errors import InputError
from gpucast_data.workloads.llm_inference import LlmPools, LlmServer
from gpucast_data.workloads.prefill_pool import PREFILL_FIELDS, prefill_pairs
from gpucast_planner.spec.sections import laid_to, searched

Settings = Mapping[str, object]
"""Checked values for some of a server's fields."""

MAX_REPLICAS = 1_000_000
_SET_ELSEWHERE = ("model", "usd_per_gpu_hour", "batching")
SERVER_FIELDS = {name: field for name, field in fields_of(LlmServer).items() if name not in _SET_ELSEWHERE}
LAYOUT_FIELDS = tuple(kind for kind in SPLIT_KINDS if kind in SERVER_FIELDS)
AS_GIVEN = Field(type="object", help="", parse=lambda value: value)
_REPLICAS = replace(fields_of(LlmPools)["replicas"], maximum=MAX_REPLICAS)
SERVING_FIELDS = SERVER_FIELDS | {"replicas": _REPLICAS, "prefill": AS_GIVEN}
_PREFILL_FIELDS = {name: field for name, field in PREFILL_FIELDS.items() if name not in _SET_ELSEWHERE}
_MAY_LIST = (
    *LAYOUT_FIELDS,
    *("dtype", "kv_dtype", "backend", "power_limit_w", "max_batched_tokens"),
    *("speculative_tokens", "balanced_experts", "router"),
)
_DRAFT_DEPTHS = (0, 1, 2, 3)


@dataclass(frozen=True, kw_only=True)
class Prefill:
    """What a plan says of its prefill pool. What it leaves out is searched."""

    settings: list[Settings]
    gpu: object = None
    replicas: int | None = None


@dataclass(frozen=True, kw_only=True)
class Serving:
    settings: list[Settings]
    """One for each combination of the values that are listed."""
    searches_depth: bool
    """It gives an acceptance rate, and leaves open how many tokens are drafted."""
    replicas: int | None
    prefill: Prefill | None
    """None unless the plan asks for a prefill pool."""
    may_split: bool
    """Whether it leaves the layout open, so that a prefill pool is tried unasked."""


def read_serving(value: object, most: int) -> Serving:
    """``most`` limits the combinations."""
    combinations = searched(value, "serving", SERVING_FIELDS, _MAY_LIST, most)
    replicas, prefill = (combinations[0].get(name) for name in ("replicas", "prefill"))
    own = [{name: it for name, it in one.items() if name in SERVER_FIELDS} for one in combinations]
    searches_depth = "acceptance_rate" in own[0] and "speculative_tokens" not in own[0]
    if searches_depth:
        own = [one | {"speculative_tokens": depth} for one in own for depth in _DRAFT_DEPTHS]
    return Serving(
        settings=[*map(_without_idle_drafter, own)],
        searches_depth=searches_depth,
        replicas=replicas,
        prefill=None if prefill is None or prefill is False else _prefill(prefill, most // len(own)),
        may_split=prefill is None and not own[0].keys() & LAYOUT_FIELDS,
    )


def _without_idle_drafter(settings: Settings) -> Settings:
    idle = ("acceptance_rate", "draft_model") if settings.get("speculative_tokens") == 0 else ()
    return {name: value for name, value in settings.items() if name not in idle}


def _prefill(value: object, most: int) -> Prefill:
    place = "serving.prefill"
    with laid_to(place):
        value = {} if value is True else prefill_pairs(value) if isinstance(value, str) else value
    if not isinstance(value, Mapping):
        raise InputError(place, f"{place} must be true, false, or an object like {{tp: 4}}.")
    fields = _PREFILL_FIELDS | {"gpu": AS_GIVEN, "replicas": _REPLICAS}
    combinations = searched(value, place, fields, _MAY_LIST, max(most, 1))
    return Prefill(
        settings=[{name: it for name, it in one.items() if name in SERVER_FIELDS} for one in combinations],
        gpu=combinations[0].get("gpu"),
        replicas=combinations[0].get("replicas"),
    )
