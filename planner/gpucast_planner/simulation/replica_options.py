"""The kinds of replica that could serve a model: a GPU, a precision and a way to split the model."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

from gpucast_data.fields import fields_of
from gpucast_data.gpus import Gpu
from gpucast_data.llm import Architecture, resolve_model
from gpucast_data.llm.architecture import PLAIN_DTYPES
from gpucast_data.llm.parallelism import SPLIT_KINDS, Parallelism
from gpucast_data.readers.prices import Price
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.notices import Notice
from gpucast_data.workloads.cluster import linked_gpus
from gpucast_data.workloads.llm_inference import LlmServer
from gpucast_models.workloads.llm_serving.deployment import Deployment
from gpucast_models.workloads.llm_serving.simulator.step_table import StepTable
from gpucast_planner.answers.plans import ReplicaSettings
from gpucast_planner.spec.plan import Plan, Service
from gpucast_planner.spec.sections import searched
from gpucast_planner.spec.site import Site
from gpucast_planner.spec.slo import headroom

MAX_OPTIONS = 2000
_SET_ELSEWHERE = ("model", "usd_per_gpu_hour", "batching")
SERVING_FIELDS = {name: field for name, field in fields_of(LlmServer).items() if name not in _SET_ELSEWHERE}
_SPLIT_KINDS = [kind for kind in SPLIT_KINDS if kind in SERVING_FIELDS and kind != "dp"]
_SEARCHED = ("dtype", "kv_dtype", "backend", *_SPLIT_KINDS, "power_limit_w", "max_batched_tokens")
_TENSOR_WAYS = (1, 2, 4, 8, 16)
_STAGES = (1, 2, 4, 8)
# An engine with less cache than this is not worth a look.
_LEAST_CACHE_TOKENS = 256


@dataclass(frozen=True, kw_only=True, eq=False)
class Option:
    """One kind of replica, with its price and the confidence that it is sized for."""

    deployment: Deployment
    price: Price
    confidence: float

    @property
    def gpu(self) -> Gpu:
        return self.deployment.gpu

    @property
    def gpus(self) -> int:
        return self.deployment.gpus

    @property
    def usd_per_hour(self) -> float:
        return self.gpus * self.price.usd_per_gpu_hour

    @property
    def limit_w(self) -> float:
        """The power limit of all its GPUs together."""
        return self.gpus * min(self.deployment.server.power_limit_w or math.inf, self.gpu.limit_w)

    def provisioned_w(self, site: Site) -> float:
        """At the wall, with every GPU at its power limit."""
        return float(site.wall_w(self.gpu, self.limit_w, self.gpus))

    @cached_property
    def headroom(self) -> float:
        """Steps are this many times slower than predicted, at the plan's confidence."""
        low, high = self.deployment.interval
        return headroom(high if self.confidence > 0.5 else low, self.confidence)

    @property
    def max_step_tokens(self) -> int:
        return self.deployment.max_batched_tokens * self.deployment.server.pp

    @property
    def max_batch(self) -> int:
        return self.deployment.planned_batch

    @cached_property
    def steps(self) -> StepTable:
        return StepTable(self.deployment)

    def with_settings(self, **settings: Any) -> "Option":
        key, old = tuple(settings.items()), self.deployment
        if key not in self._variants:
            deployment = Deployment(old.predictor, old.gpu, replace(old.server, **settings))
            self._variants[key] = replace(self, deployment=deployment)
        return self._variants[key]

    def capped(self, share: float) -> "Option":
        """The same option, capped at a share of its power limit."""
        cap_w = max(round(share * self.limit_w / self.gpus), self.gpu.idle_w + 1)
        return self if share == 1 else self.with_settings(power_limit_w=cap_w)

    @cached_property
    def _variants(self) -> dict[object, "Option"]:
        return {}

    def to_json(self) -> ReplicaSettings:
        server, layout = self.deployment.server, self.deployment.layout
        return {
            "gpu": self.gpu.name,
            "gpus_per_replica": self.gpus,
            "tp": server.tp,
            "pp": server.pp,
            "ep": server.ep,
            "backend": server.backend,
            "power_limit_w": server.power_limit_w,
            "dtype": layout.dtype,
            "kv_dtype": layout.cache_dtype,
            "max_batched_tokens": self.deployment.max_batched_tokens,
        }


def options_for(
    plan: Plan, service: Service, prices: Mapping[Gpu, Price], *, wide: bool = False
) -> list[Option]:
    """Every option that starts. A ``wide`` search also tries FP8 and every pipeline."""
    name = plan.model_of(service)
    model = resolve_model(name, local=plan.predictor.local)
    given = searched(service.serving, "serving", SERVING_FIELDS, _SEARCHED, MAX_OPTIONS // len(prices))
    options: list[Option] = []
    refusals: list[InputError] = []
    for (gpu, price), settings in plan.counting("Listing options", [*product(prices.items(), given)]):
        for dtype in _dtypes(model, gpu, wide) if settings.get("dtype") is None else [settings["dtype"]]:
            fitting: list[Option] = []
            for split in _splits(model, gpu, settings):
                if fitting and not wide and split.pp > fitting[0].deployment.server.pp:
                    break
                chosen = settings | {"dtype": dtype} | {kind: getattr(split, kind) for kind in _SPLIT_KINDS}
                try:
                    deployment = Deployment(plan.predictor, gpu, LlmServer(model=name, **chosen))
                    _check_runs(deployment)
                except InputError as error:
                    refusals.append(error)
                else:
                    fitting.append(
                        Option(deployment=deployment, price=price, confidence=plan.given.confidence)
                    )
            options += fitting
    if not options:
        # That the model does not fit says more than that one of the splits tried was a bad one.
        reason = next((one for one in reversed(refusals) if one.code == "does_not_fit"), refusals[0])
        raise InputError("serving", f"No candidate GPU can serve this model. {reason.message}", reason.code)
    if unable := [gpu.name for gpu in prices if all(option.gpu != gpu for option in options)]:
        plan.warn(
            "gpu_left_out",
            f"Left out {', '.join(unable)}, on which {model.name or 'the model'} does not fit or run.",
        )
    plan.notices += options[0].deployment.warnings
    return _supported(plan, options)


def _supported(plan: Plan, options: list[Option]) -> list[Option]:
    """Without the GPUs that are too old for their engine, unless the plan has no others."""
    reasons = {option: option.deployment.profile.unsupported(option.gpu) for option in options}
    current = [option for option in options if not reasons[option]]
    outcome = "It was left out." if current else "The plan is for an earlier release, and has no command."
    plan.notices += [Notice("unsupported", f"{reason} {outcome}") for reason in reasons.values() if reason]
    return current or options


def _dtypes(model: Architecture, gpu: Gpu, wide: bool) -> list[str | None]:
    return [None, "fp8"] if wide and model.dtype in PLAIN_DTYPES and "fp8" in gpu.peak_tflops else [None]


def _splits(model: Architecture, gpu: Gpu, settings: Mapping[str, Any]) -> Iterator[Parallelism]:
    """The splits to try, from the fewest stages up. Tensor parallelism stays inside a node."""
    node = linked_gpus(gpu, settings.get("gpus_per_node"))
    for pp in [settings["pp"]] if "pp" in settings else _STAGES:
        for tp in [settings["tp"]] if "tp" in settings else [ways for ways in _TENSOR_WAYS if ways <= node]:
            for ep in [settings["ep"]] if "ep" in settings else sorted({1, tp if model.experts else 1}):
                yield Parallelism(tp=tp, pp=pp, ep=ep)


def _check_runs(deployment: Deployment) -> None:
    server = deployment.server
    if not deployment.max_concurrency(_LEAST_CACHE_TOKENS):
        raise InputError(
            "serving",
            f"With tp {server.tp} and pp {server.pp}, its weights leave no room for a cache on "
            f"{deployment.gpu.name}.",
            "does_not_fit",
        )
    deployment.step(0, 1, _LEAST_CACHE_TOKENS)
