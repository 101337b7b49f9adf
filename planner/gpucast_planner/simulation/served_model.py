"""One model under load, read from a plan: its traffic, its SLO and the replicas that could serve it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from gpucast_data.fields import fields_of
from gpucast_data.io.formatting import cell_text
from gpucast_data.llm import Architecture
from gpucast_data.readers.traces.requests import Requests
from gpucast_data.schema.errors import InputError
from gpucast_data.workloads.llm_inference import TrafficShape
from gpucast_planner.simulation.replica_options import (
    Option,
    Splitting,
    options_for,
    serving_of,
    splitting_for,
)
from gpucast_planner.spec.plan import Plan, Service
from gpucast_planner.spec.sections import declared, within
from gpucast_planner.spec.slo import Slo
from gpucast_planner.spec.traffic import Buckets, TraceTraffic, Traffic
from gpucast_planner.spec.traffic_section import read_traffic, recorded_trace, traffic_section

_OTHER_SEEDS = (1, 2)
_SHARING = ("system_prompt_tokens", "system_prompts", "turns", "samples")


@dataclass(frozen=True, kw_only=True, eq=False)
class Workload:
    name: str
    traffic: Traffic
    held_out: Traffic | None
    slo: Slo
    options: list[Option]
    splitting: Splitting
    spares: int

    @cached_property
    def sample(self) -> Requests:
        return self.traffic.requests(min(1, self.traffic.affordable_scale()))

    @cached_property
    def buckets(self) -> Buckets:
        return Buckets.of(self.sample)

    @cached_property
    def sample_buckets(self) -> NDArray[np.intp]:
        return self.buckets.index(self.sample)

    @cached_property
    def input_classes(self) -> NDArray[np.intp]:
        """For each bucket, its rank by input length, which is all that a router knows of a request."""
        longest = [self.buckets.longest_tokens(bucket)[0] for bucket in range(len(self.buckets.shares))]
        return np.unique(longest, return_inverse=True)[1]

    @cached_property
    def screening(self) -> Traffic:
        """What candidates are compared on."""
        return self.traffic.shortened(self.slo.allowed_misses)

    @cached_property
    def proving(self) -> list[Traffic]:
        """What a pool must hold to be chosen: all the traffic, and other draws of it."""
        return [self.traffic, *filter(None, map(self.traffic.redrawn, _OTHER_SEEDS))]

    def at_confidence(self, confidence: float) -> "Workload":
        options, prefills = (
            [replace(option, confidence=confidence) for option in group]
            for group in (self.options, self.splitting.options)
        )
        return replace(self, options=options, splitting=self.splitting._replace(options=prefills))


def read_workload(
    plan: Plan,
    service: Service,
    place: str = "",
    options: list[Option] | None = None,
    *,
    holds_out: bool = True,
    splits: bool = False,
) -> Workload:
    """By default with every option that the plan allows. With given ``options``, it may miss its SLO."""
    prices, is_given = plan.prices, options is not None
    with within(place):
        slo = declared(Slo, service.slo, "slo")
        model = plan.architecture_of(service)
        given = traffic_section(service, model.generates)
        traffic, held_out = read_traffic(plan, given, slo, generates=model.generates, holds_out=holds_out)
        options = options or options_for(plan, service, prices)
        workload = Workload(
            name=model.name or model.model_type,
            traffic=traffic,
            held_out=held_out,
            slo=slo,
            spares=plan.given.spares,
            options=options,
            splitting=splitting_for(plan, service, options) if splits else Splitting(),
        )
        if not is_given:
            _warn_of_unused(plan, service, splits=splits)
        inputs, outputs = workload.sample.input_tokens, workload.sample.output_tokens
        _accepted(plan, model, inputs + outputs, 1 - 1e-9 if is_given else slo.allowed_misses)
    arrivals = "as in the trace" if isinstance(traffic, TraceTraffic) else "at random"
    plan.assumptions.append(
        f"{workload.name} gets {cell_text(traffic.rate_rps)} requests a second, "
        f"{arrivals}, with {inputs.mean():,.0f} tokens in and {outputs.mean():,.0f} out on average. "
        f"Its SLO is {slo}."
    )
    return workload


def _warn_of_unused(plan: Plan, service: Service, *, splits: bool) -> None:
    serving = serving_of(plan, service)
    if serving.replicas or (serving.prefill and serving.prefill.replicas):
        plan.warn(
            "unused_field", "The replicas under serving were not used: this plan finds how many it takes."
        )
    if serving.prefill and not splits:
        plan.warn("unused_field", "serving.prefill was not used: this kind of plan has no split pools.")


def usual_load(plan: Plan, service: Service) -> dict[str, int]:
    """A query's fields for the mean lengths of the requests that the model accepts, and what they share."""
    model = plan.architecture_of(service)
    given, slo = traffic_section(service, model.generates), declared(Slo, service.slo, "slo")
    if given.is_trace:
        requests = recorded_trace(plan, given).requests
    else:
        steady, _ = read_traffic(
            plan, replace(given, rate_rps=1), slo, generates=model.generates, holds_out=False
        )
        requests = steady.requests()
    inputs, outputs = requests.input_tokens, requests.output_tokens
    outputs = outputs if model.generates else np.ones_like(outputs)
    accepted = _accepted(plan, model, inputs + outputs, slo.allowed_misses)
    if given.is_trace and (share := requests.reusable_tokens().sum() / inputs.sum()):
        text = f"A search takes none of a trace's prompts as cached, and up to {share:.0%} of these could be."
        plan.warn("unused_column", f"{text} `gpucast plan fleet` replays them.")
    shape = fields_of(TrafficShape)
    shared = {name: value for name in _SHARING if (value := getattr(given, name)) != shape[name].default}
    if given.input_tokens and given.output_tokens and (shared or accepted.all()):
        return {"input_tokens": given.input_tokens, "output_tokens": given.output_tokens, **shared}
    mean_input = round(inputs.mean(where=accepted))
    # Both means may round up, past the model's length.
    mean_output = min(round(outputs.mean(where=accepted)), (model.max_positions or 2**62) - mean_input)
    return {"input_tokens": mean_input, "output_tokens": mean_output, **shared}


def _accepted(
    plan: Plan, model: Architecture, lengths: NDArray[np.int64], allowed_misses: float
) -> NDArray[np.bool_]:
    """An engine turns away a request whose prompt and output are together longer than the model takes."""
    accepted: NDArray[np.bool_] = lengths <= (model.max_positions or np.inf)
    if not (share := 1 - float(accepted.mean())):
        return accepted
    fact = (
        f"{100 * share:.3g}% of the requests, with their output, are longer than the {model.max_positions:,} "
        f"tokens that {model.name or 'the model'} accepts. The longest has {lengths.max():,}."
    )
    if share > allowed_misses:
        lower = f", or lower slo.attainment to {math.floor(1000 * (1 - share)) / 1000:g}" * (share < 0.98)
        raise InputError("traffic", f"{fact} Shorten them, or choose a model with a longer context{lower}.")
    plan.warn("requests_too_long", f"{fact} They count as missing the SLO.")
    return accepted
