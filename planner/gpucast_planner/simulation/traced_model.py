"""A traced model under load, read from a plan: on each GPU, the batches that fit and are worth running."""

from collections.abc import Mapping
from dataclasses import dataclass

from gpucast_data.fields import declare
from gpucast_data.gpus import Gpu
from gpucast_data.io.formatting import cell_text, gib
from gpucast_data.readers.prices import Price
from gpucast_data.schema.errors import InputError
from gpucast_models.workloads.torch.workload import answer_for
from gpucast_planner.simulation.batching import BatchCost, BatchedOption
from gpucast_planner.simulation.replica_options import Option, Splitting
from gpucast_planner.simulation.served_model import Workload
from gpucast_planner.spec.plan import Plan, Service
from gpucast_planner.spec.sections import declared, within
from gpucast_planner.spec.slo import LatencySlo, Slo
from gpucast_planner.spec.traced import Batching, TracedModel
from gpucast_planner.spec.traffic import TraceTraffic
from gpucast_planner.spec.traffic_section import read_arrivals

# A larger batch makes all its requests wait, so it must raise throughput by this factor.
_WORTHWHILE = 1.05


@dataclass(frozen=True, kw_only=True)
class _SloSection:
    latency_ms: float | None = declare("number", "The longest time for a request.", None, minimum=0.001)
    attainment: float = declare("number", "The share that must meet it.", 0.95, minimum=0.01, maximum=1)


def traced_workload(
    plan: Plan,
    service: Service,
    place: str = "",
    options: list[Option] | None = None,
    *,
    holds_out: bool = True,
) -> Workload:
    with within(place):
        slo, model = _slo(service), _model(plan, service)
        traffic, held_out = read_arrivals(plan, service, slo, holds_out=holds_out)
        options = options or batched_options(plan, service, plan.prices)
    arrivals = "as in the trace" if isinstance(traffic, TraceTraffic) else "at random"
    plan.assumptions.append(
        f"{model.name} gets {cell_text(traffic.rate_rps)} requests a second, {arrivals}, and each takes "
        f"{cell_text(model.given.preparing_ms)} ms of one of the host's cores. Its SLO is {slo}."
    )
    return Workload(
        name=model.name,
        traffic=traffic,
        held_out=held_out,
        slo=slo,
        spares=plan.given.spares,
        options=options,
        splitting=Splitting(),
    )


def batched_options(plan: Plan, service: Service, prices: Mapping[Gpu, Price]) -> list[Option]:
    """One for each GPU that it fits on, or else an InputError."""
    model, slo, settings = (
        _model(plan, service),
        _slo(service),
        declared(Batching, service.serving, "serving"),
    )
    options: list[Option] = []
    needs = {}
    for gpu, price in plan.counting("Tracing batches", prices.items()):
        costs: list[BatchCost] = []
        for batch in model.batch_sizes(settings.max_batch):
            stages = [answer_for(plan.predictor, trace, gpu, settings) for trace in model.traces(batch)]
            cost = BatchCost(batch, stages, model.repeats)
            if cost.memory_bytes > gpu.memory_bytes:
                if settings.max_batch or not costs:
                    costs, needs[gpu.name] = [], f"a batch of {batch} may take {gib(cost.memory_bytes)}"
                break
            if costs and not settings.max_batch and not _is_worthwhile(cost, costs[-1], slo):
                break
            costs.append(cost)
        if costs:
            options.append(
                BatchedOption(
                    price=price,
                    confidence=plan.given.confidence,
                    card=gpu,
                    settings=settings,
                    costs=costs,
                    host_ms=model.given.preparing_ms,
                )
            )
    unfit = ", or on ".join(f"{name}, where {need}" for name, need in needs.items())
    if not options:
        raise InputError("traced", f"{model.name} does not fit on {unfit}.", "does_not_fit")
    if needs:
        plan.warn("gpu_left_out", f"Some GPUs were left out: {model.name} does not fit on {unfit}.")
    return options


def _is_worthwhile(cost: BatchCost, smaller: BatchCost, slo: Slo) -> bool:
    return cost.rate_rps >= _WORTHWHILE * smaller.rate_rps and cost.time_ms() <= slo.limits_ms[0]


def _slo(service: Service) -> Slo:
    given = declared(_SloSection, service.slo, "slo")
    return LatencySlo(ttft_ms=given.latency_ms, attainment=given.attainment)


def _model(plan: Plan, service: Service) -> TracedModel:
    """Each is traced once for a plan, however many pools run it."""
    if service.model is not None:
        raise InputError("traced", "Give either model, for an LLM, or traced, not both.")
    if id(service.traced) not in plan.traced_models:
        plan.traced_models[id(service.traced)] = TracedModel(plan, service.traced)
    model: TracedModel = plan.traced_models[id(service.traced)]
    return model
