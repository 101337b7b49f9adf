"""The kinds of replica that could serve a model: a GPU, a precision and a way to split the model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from gpucast_data.gpus import Gpu
from gpucast_data.llm import resolve_model
from gpucast_data.readers.prices import Price
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.notices import Notice
from gpucast_data.workloads.llm_inference import DECODE_ONLY, OF_ONE_GPU, LlmServer
from gpucast_data.workloads.prefill_pool import can_hand_over
from gpucast_models.workloads.llm_serving.deployment import Deployment
from gpucast_models.workloads.llm_serving.simulator.step_table import StepTable
from gpucast_planner.answers.plans import ReplicaSettings
from gpucast_planner.simulation.layouts import is_clustered, layouts_for
from gpucast_planner.spec.plan import Plan, Service
from gpucast_planner.spec.serving import LAYOUT_FIELDS, Serving, Settings, read_serving
from gpucast_planner.spec.site import Site
from gpucast_planner.spec.slo import headroom

MAX_OPTIONS = 2000
# An engine with less cache than this is not worth a look.
_LEAST_CACHE_TOKENS = 256
_LEAST_DOUBT = 0.05
# What the servers on a shared GPU take of its memory, together.
_SHARED_MEMORY = 0.9


@dataclass(frozen=True, kw_only=True, eq=False)
class Option:
    """One kind of replica, with its price and the confidence that it is sized for."""

    deployment: Deployment
    price: Price
    confidence: float
    shared_by: int = 1
    """The servers that take turns on its GPU."""

    @staticmethod
    def unpriced(deployment: Deployment) -> "Option":
        """With no headroom, for asking what it holds and not what it costs."""
        return Option(deployment=deployment, price=Price(usd_per_gpu_hour=1, source=""), confidence=0.5)

    @property
    def gpu(self) -> Gpu:
        return self.deployment.gpu

    @property
    def gpus(self) -> int:
        return self.deployment.gpus

    @property
    def usd_per_hour(self) -> float:
        return self.gpus / self.shared_by * self.price.usd_per_gpu_hour

    @property
    def limit_w(self) -> float:
        """The power limit of all its GPUs together."""
        return self.gpus * self.gpu.limit_under(self.deployment.server.power_limit_w)

    @cached_property
    def family(self) -> tuple[object, ...]:
        """What a prefill pool has in common with its decode pool."""
        server, layout = self.deployment.server, self.deployment.layout
        return layout.dtype, layout.cache_dtype, server.backend, server.speculative_tokens, server.router

    @property
    def can_split(self) -> bool:
        """Whether every engine moves such a replica's cache to or from another pool."""
        server = self.deployment.server
        return server.pp == 1 and not (server.ffn_gpus or server.offload_cache)

    def provisioned_w(self, site: Site) -> float:
        """At the wall, with every GPU at its power limit."""
        return float(site.wall_w(self.gpu, self.limit_w, self.gpus)) / self.shared_by

    @cached_property
    def headroom(self) -> float:
        """Steps are this many times slower than predicted, at the plan's confidence."""
        low, high = self.deployment.interval
        return headroom(high if self.confidence > 0.5 else low, self.confidence)

    @property
    def has_cache(self) -> bool:
        return bool(self.deployment.max_concurrency(_LEAST_CACHE_TOKENS))

    @property
    def max_batch(self) -> int:
        return self.deployment.planned_batch

    @property
    def layout_words(self) -> str:
        return self.deployment.server.split.words

    @cached_property
    def steps(self) -> StepTable:
        return StepTable(self.deployment)

    def with_settings(self, **settings: Any) -> "Option":
        key, old = tuple(settings.items()), self.deployment
        if key not in self._variants:
            deployment = Deployment(old.predictor, old.gpu, replace(old.server, **settings))
            self._variants[key] = replace(self, deployment=deployment)
        return self._variants[key]

    def shared(self, servers: int) -> "Option":
        """As one of so many on its GPU, with its part of the memory."""
        if servers not in self._variants:
            part = self.with_settings(gpu_memory_utilization=round(_SHARED_MEMORY / servers, 3))
            self._variants[servers] = replace(part, shared_by=servers)
        return self._variants[servers]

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
            "dp": server.dp,
            "ep": server.ep,
            "backend": server.backend,
            "power_limit_w": server.power_limit_w,
            "dtype": layout.dtype,
            "kv_dtype": layout.cache_dtype,
            "max_batched_tokens": self.deployment.max_batched_tokens,
            "speculative_tokens": server.speculative_tokens,
            "balanced_experts": server.balanced_experts,
        }


class Splitting(NamedTuple):
    """The replicas that could prefill for a model's other options."""

    options: Sequence[Option] = ()
    is_required: bool = False
    across_types: bool = False
    """Whether the two pools may have different GPUs."""

    def pairs(self, prefill: Option, decode: Option) -> bool:
        ours, theirs = prefill.deployment, decode.deployment
        return (
            (self.across_types or prefill.gpu == decode.gpu)
            and (self.is_required or decode.can_split)
            and prefill.family == decode.family
            and can_hand_over(ours.server.tp, theirs.server.tp)
        )


def doubt_among(options: Iterable[Option]) -> float:
    """The share by which a mix or a split must beat a plain pool: that of its steps which is headroom."""
    return max(_LEAST_DOUBT, *(1 - 1 / option.headroom for option in options))


def serving_of(plan: Plan, service: Service) -> Serving:
    return read_serving(service.serving, MAX_OPTIONS // len(plan.prices))


def options_for(
    plan: Plan, service: Service, prices: Mapping[Gpu, Price], *, wide: bool = False
) -> list[Option]:
    """Every option that starts. A ``wide`` search also tries every pipeline."""
    options = starting(plan, service, prices, serving_of(plan, service).settings, wide=wide)
    if unable := [gpu.name for gpu in prices if all(option.gpu != gpu for option in options)]:
        model = options[0].deployment.model
        plan.warn(
            "gpu_left_out",
            f"Left out {', '.join(unable)}, on which {model.name or 'the model'} does not fit or run.",
        )
    plan.notices += options[0].deployment.warnings
    return _supported(plan, options)


def splitting_for(
    plan: Plan, service: Service, options: Sequence[Option], *, wide: bool = False
) -> Splitting:
    """Unasked, a prefill pool is tried on the decode pool's own type of GPU, if that is made for clusters."""
    serving = serving_of(plan, service)
    if (asked := serving.prefill) is None:
        tried = serving.may_split and options[0].deployment.model.generates
        return Splitting([one for one in options if tried and is_clustered(one.gpu) and one.can_split])
    if not options[0].deployment.model.generates:
        raise InputError("serving.prefill", "This model generates nothing, so it has no pool to decode in.")
    if asked.gpu is None:
        prices = {option.gpu: option.price for option in options}
    else:
        prices = plan.candidate(asked.gpu, "serving.prefill.gpu")
    unshared = (*LAYOUT_FIELDS, *DECODE_ONLY, *(OF_ONE_GPU if asked.gpu else ()))
    shared = [{name: it for name, it in one.items() if name not in unshared} for one in serving.settings]
    settings = {repr((one, own)): {**one, **own} for one, own in product(shared, asked.settings)}
    try:
        found = starting(plan, service, prices, list(settings.values()), wide=wide)
    except InputError as error:
        raise error.about("For prefill", "serving.prefill") from error
    splitting = Splitting(found, is_required=True, across_types=asked.gpu is not None)
    if not any(splitting.pairs(*pair) for pair in product(found, options)):
        raise InputError(
            "serving.prefill",
            "No prefill replica can hand its cache to a decode replica. One's tp must divide the other's.",
        )
    return splitting


def starting(
    plan: Plan,
    service: Service,
    prices: Mapping[Gpu, Price],
    given: Sequence[Settings],
    *,
    wide: bool = False,
) -> list[Option]:
    """The options that start with any of these settings, or else an InputError."""
    name = plan.model_of(service)
    model = resolve_model(name, local=plan.predictor.local)
    options: list[Option] = []
    refusals: list[InputError] = []
    for (gpu, price), settings in plan.counting("Listing options", [*product(prices.items(), given)]):
        fitting: list[Option] = []
        for split in layouts_for(model, gpu, settings):
            if fitting and not wide and split.pp > fitting[0].deployment.server.pp:
                continue
            chosen: Any = {**settings} | {it: getattr(split, it) for it in LAYOUT_FIELDS}
            try:
                deployment = Deployment(plan.predictor, gpu, LlmServer(model=name, **chosen))
                _check_runs(deployment, is_first=not fitting)
            except InputError as error:
                refusals.append(error)
            else:
                fitting.append(Option(deployment=deployment, price=price, confidence=plan.given.confidence))
        options += fitting
    if not options:
        # That the model does not fit says more than that one of the splits tried was a bad one.
        reason = next((one for one in reversed(refusals) if one.code == "does_not_fit"), refusals[0])
        raise InputError("serving", f"No candidate GPU can serve this model. {reason.message}", reason.code)
    return options


def _supported(plan: Plan, options: list[Option]) -> list[Option]:
    """Without the GPUs that are too old for their engine, unless the plan has no others."""
    reasons = {option: option.deployment.profile.unsupported(option.gpu) for option in options}
    current = [option for option in options if not reasons[option]]
    outcome = "It was left out." if current else "The plan is for an earlier release, and has no command."
    plan.notices += [Notice("unsupported", f"{reason} {outcome}") for reason in reasons.values() if reason]
    return current or options


def _check_runs(deployment: Deployment, *, is_first: bool) -> None:
    server = deployment.server
    if not deployment.max_concurrency(_LEAST_CACHE_TOKENS):
        raise InputError(
            "serving",
            f"With {server.split.words}, its weights leave no room for a cache on {deployment.gpu.name}.",
            "does_not_fit",
        )
    if is_first:  # A GPU that lacks a kernel lacks it in every layout.
        deployment.step(0, 1, _LEAST_CACHE_TOKENS)
