"""Whether any candidate can meet an SLO at all, and if not, what binds and what can be had."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from gpucast_data.schema.errors import InputError
from gpucast_models.stats.arrays import Floats
from gpucast_planner.simulation.capacity import alone_ms, meets_alone
from gpucast_planner.simulation.replica_options import Option
from gpucast_planner.simulation.served_model import Workload, read_workload
from gpucast_planner.simulation.traced_model import traced_workload
from gpucast_planner.sizing.pool_sizes import PoolSizes
from gpucast_planner.spec.plan import Plan, Service
from gpucast_planner.spec.slo import rounded_up

_LIMITS = ("ttft_ms", "tpot_ms")
# Even on many replicas some requests meet, so a fleet's best is a little worse than one request's.
_MARGINS = (1.001, 1.02, 1.05, 1.1, 1.2, 1.5, 2, 4, 16)


def reachable_workload(
    plan: Plan,
    service: Service,
    place: str = "",
    *,
    holds_out: bool = False,
    splits: bool = False,
    usable: Callable[[Workload], Workload] = lambda workload: workload,
) -> Workload:
    """Read a workload, without headroom if only that makes its SLO reachable. Otherwise an InputError."""
    if service.traced is not None:
        workload = traced_workload(plan, service, place, holds_out=holds_out)
    else:
        workload = usable(read_workload(plan, service, place, holds_out=holds_out, splits=splits))
    if _is_reachable(plan, workload):
        return workload
    central = workload.at_confidence(0.5)
    if not _is_reachable(plan, central):
        raise _refusal(plan, central)
    plan.warn(
        "no_headroom",
        f"{workload.name} meets its SLO only if the GPUs are as fast as predicted, so it has no headroom. "
        "Measure before you commit.",
    )
    return central


def _is_reachable(plan: Plan, workload: Workload, *, proven: bool = False) -> bool:
    """Whether one option holds the SLO in replay, or else a mix would if each request ran alone."""
    met, is_tried = np.zeros(len(workload.sample), dtype=bool), False
    sizes = PoolSizes(plan, workload, plan.levels)
    for option in workload.options:
        met |= (own := meets_alone(option, workload.sample, workload.slo))
        if own.mean() >= workload.slo.attainment:
            pool = sizes.whole(option)
            if (
                sizes.sizer.misses(replace(pool, replicas=sizes.most(pool)), proven=proven)
                <= workload.slo.allowed_misses
            ):
                return True
            is_tried = True
    return not is_tried and bool(met.mean() >= workload.slo.attainment)


def _refusal(plan: Plan, workload: Workload) -> InputError:
    """Each figure that it names has been replayed, so a plan that asks for it has a fleet."""
    slo = workload.slo
    alone = {option: alone_ms(option, workload.sample, 1) for option in workload.options}

    def holds(option: Option, **changes: float) -> bool:
        return _is_reachable(
            plan, replace(workload, slo=replace(slo, **changes), options=[option]), proven=True
        )

    found = next(
        (
            (option, figures)
            for option, figures in _looser_limits(workload, alone)
            if holds(option, **{name: float(figure) for name, figure in figures.items()})
        ),
        None,
    )
    if found is None:
        return InputError(
            "traffic",
            f"Over {100 * (1 - slo.attainment):.3g}% of the requests are too long for the cache of any "
            "candidate. Add a GPU with more memory, or set serving.kv_dtype to fp8.",
            "does_not_fit",
        )
    option, figures = found
    sentences = [
        f"The best {slo.key(name)} is {figure}, on {option.gpu.name} with {option.layout_words}; "
        f"the SLO asks {getattr(slo, name):g}."
        for name, figure in figures.items()
    ]
    shares = {option: float(slo.met_by(*latencies).mean()) for option, latencies in alone.items()}
    best = max(shares, key=shares.__getitem__)
    lower = (math.floor(1000 * min(shares[best], slo.attainment) / margin) / 1000 for margin in _MARGINS)
    if share := next((share for share in lower if share >= 0.01 and holds(best, attainment=share)), None):
        sentences.append(f"The best attainment of this SLO is {share:.1%}.")
    return InputError(
        f"slo.{slo.key(next(iter(figures)))}",
        f"No candidate meets the SLO of {workload.name} for {slo.attainment:.1%} of requests, however many "
        f"replicas it has. {' '.join(sentences)}",
        "slo_unreachable",
    )


def _looser_limits(
    workload: Workload, alone: dict[Option, tuple[Floats, Floats]]
) -> Iterator[tuple[Option, dict[str, str]]]:
    """Limits to try, the tightest first: one raised and the other kept, or else both raised."""
    slo = workload.slo

    def least_ms(own_ms: Floats, other_ms: Floats, other_limit_ms: float) -> float:
        among = np.where(other_ms <= other_limit_ms, own_ms, np.inf)
        return float(np.quantile(among, slo.attainment, method="higher"))

    ways: list[dict[Option, dict[str, float]]] = [{}, {}, {}]
    for option, (ttft_ms, tpot_ms) in alone.items():
        first_ms = least_ms(ttft_ms, tpot_ms, math.inf)
        ways[0][option] = {"tpot_ms": least_ms(tpot_ms, ttft_ms, slo.limits_ms[0])}
        ways[1][option] = {"ttft_ms": least_ms(ttft_ms, tpot_ms, slo.limits_ms[1])}
        later_ms = least_ms(tpot_ms, ttft_ms, max(first_ms, slo.limits_ms[0]))
        ways[2][option] = {"ttft_ms": first_ms, "tpot_ms": later_ms}
    nearest = [min(way.items(), key=lambda pair: math.prod(pair[1].values())) for way in ways]
    limits_ms = dict(zip(_LIMITS, slo.limits_ms, strict=True))
    for group in (nearest[:2], nearest[2:]):
        for margin in _MARGINS:
            for option, best_ms in group:
                raised = {name: margin * ms for name, ms in best_ms.items() if margin * ms > limits_ms[name]}
                if raised and math.isfinite(sum(best_ms.values())):
                    yield option, {name: rounded_up(ms) for name, ms in raised.items()}
