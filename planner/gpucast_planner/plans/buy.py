"""``plan buy``: whole servers to buy or rent in each quarter, and whether the prediction's error matters."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gpucast_data.fields import declare, size
from gpucast_data.io.periods import HOURS_A_YEAR
from gpucast_data.schema.errors import InputError
from gpucast_planner.answers.purchases import BuyPlan, PurchaseAtSpeed
from gpucast_planner.simulation.summary import REPLAY_ASSUMPTIONS
from gpucast_planner.sizing.feasibility import reachable_workload
from gpucast_planner.sizing.purchases import (
    Need,
    Purchase,
    Server,
    ServerOffer,
    cheapest_purchase,
    offers_for,
    within_servers,
)
from gpucast_planner.spec.plan import Plan
from gpucast_planner.spec.sections import declared, missing, nested
from gpucast_planner.spec.site import Site

_ENDS = {"central": 0.5, "faster": 0.05, "slower": 0.95}


@dataclass(frozen=True, kw_only=True)
class BuySection:
    servers: Any = nested("By GPU: gpus, usd, owned and rentable.")
    quarters: int = size("How far to plan.", 8, maximum=40)
    growth_per_quarter: float = declare("number", "Of traffic and batch work.", 0.0, minimum=-0.9, maximum=10)
    batch_gpu_hours: float = declare("number", "In the first quarter.", 0.0, minimum=0, maximum=1e11)
    batch_gpu: Any = nested("The GPU that those hours are of.")
    batch_utilisation: float = declare(
        "number", "How full a queue keeps its GPUs.", 0.85, minimum=0.01, maximum=1
    )
    spares: float = declare(
        "number", "The share of owned servers that is kept idle.", 0.05, minimum=0, maximum=0.9
    )

    def __post_init__(self) -> None:
        if self.servers is None:
            raise missing("buy.servers", "an object like {h100-sxm: {gpus: 8, usd: 280000, owned: 2}}")
        if self.batch_gpu_hours and self.batch_gpu is None:
            raise missing("buy.batch_gpu", "the GPU that batch_gpu_hours were counted on")
        if (1 + self.growth_per_quarter) ** self.quarters > 1e4:
            raise InputError(
                "growth_per_quarter",
                "growth_per_quarter is a share, like 0.1, and this grows over 10,000 times.",
            )


def plan_buy(plan: Plan) -> BuyPlan:
    given = declared(BuySection, plan.given.buy, "buy")
    servers = {
        name: declared(Server, item, f"buy.servers.{name}")
        for name, item in plan.by_gpu(given.servers, "buy.servers").items()
    }
    gpus = {gpu.name: gpu for gpu in plan.prices}
    if unpriced := [name for name in servers if name not in gpus]:
        raise InputError(
            "prices",
            f"prices has no rent for {', '.join(unpriced)}. Add one above 0, even if it is not rentable.",
            "no_price",
        )
    growth = [(1 + given.growth_per_quarter) ** quarter for quarter in range(given.quarters)]
    if not plan.has_traffic and not given.batch_gpu_hours:
        raise InputError("traffic", "Give traffic, or buy.batch_gpu_hours, or both.")
    by_gpu = {gpus[name]: one for name, one in servers.items()}
    workloads = [
        reachable_workload(plan, service, place, usable=partial(within_servers, by_gpu))
        for place, service in (plan.services if plan.has_traffic else ())
    ]
    need = Need(
        growth=growth,
        serves=plan.has_traffic,
        batch_gpus=given.batch_gpu_hours / (HOURS_A_YEAR / 4) / given.batch_utilisation,
        spares=given.spares,
        power_budget_w=plan.given.power_budget_w,
    )
    reference = plan.gpu(given.batch_gpu, "buy.batch_gpu") if need.batch_gpus else None
    if all(server.usd is None for server in servers.values()):
        plan.warn("no_price", "No server has its price in usd, so the plan can only rent.")
    if plan.given.objective != "dollars":
        plan.warn("unused_field", "A purchase is planned for the least dollars, whatever the objective.")

    offers_at = partial(offers_for, plan, by_gpu, workloads, max(growth), reference)
    offers = offers_at(None)
    if unable := [name for name, offer in offers.items() if plan.has_traffic and offer.serving_gpus is None]:
        plan.warn("gpu_left_out", f"No replica within a server of {', '.join(unable)} holds the SLO.")
    planned = cheapest_purchase(offers, need, plan.site)
    if planned is None:
        raise _refusal(offers, need, plan.site)
    purchases = {"planned": planned} | {
        end: cheapest_purchase(offers_at(_ENDS[end]), need, plan.site)
        for end in plan.counting("Planning for other speeds", _ENDS)
    }
    for name, server in servers.items():
        if server.rentable:
            plan.cite_price(gpus[name])
    plan.assumptions += [
        *REPLAY_ASSUMPTIONS[: plan.has_traffic],
        *plan.site.assumptions(),
        f"The purchase has headroom for a confidence of {plan.given.confidence:g}.",
        "The GPUs that serving takes come from a replay of the busiest quarter on each type alone, and "
        "scale with the traffic. Batch hours convert between GPUs by the predicted time of a large 16-bit "
        "GEMM, unless a server has its batch_speed.",
        f"Spares are {given.spares:.0%} of the owned servers. One covers its own kind or a smaller one.",
        f"A bought server costs its price in equal parts over {plan.site.lifespan_years:g} years, for the "
        "quarters planned. Owned servers last throughout, draw their power limit, or serving's cap, at "
        f"{plan.site.usd_per_kwh:g} dollars a kWh, and count against the power budget. Rented ones do not, "
        "and are rented for whole quarters.",
    ]
    return {
        "plan": "buy",
        **planned.totals,
        "choice_changes": any(one is None or one.types() != planned.types() for one in purchases.values()),
        "quarters": planned.quarters,
        "spending": planned.spending,
        "sensitivity": [_at_end(end, purchase) for end, purchase in purchases.items()],
        "break_even": [
            {"gpu": name, "utilisation": share}
            for name, offer in offers.items()
            if (share := offer.break_even_utilisation(plan.site)) is not None
        ],
        **plan.explanation(),
    }


def _refusal(offers: Mapping[str, ServerOffer], need: Need, site: Site) -> InputError:
    if need.serves and all(offer.serving_gpus is None for offer in offers.values()):
        return InputError(
            "buy.servers",
            "No replica within one of buy.servers holds the SLO. Offer larger or faster ones.",
            "slo_unreachable",
        )
    if need.power_budget_w and cheapest_purchase(offers, replace(need, power_budget_w=None), site):
        return InputError(
            "power_budget_w",
            "No purchase within power_budget_w covers the demand. Raise it, or allow renting.",
            "over_limit",
        )
    limited = any(offer.available_gpus is not None for offer in offers.values())
    return InputError(
        "available" if limited else "buy.servers",
        "No purchase covers the demand and buy.spares. Offer more servers that can be bought or rented.",
        "over_limit",
    )


def _at_end(end: str, purchase: Purchase | None) -> PurchaseAtSpeed:
    def servers(counts: Mapping[str, int]) -> str:
        return ", ".join(f"{count} {name}" for name, count in counts.items()) or "none"

    return {
        "gpus_are": end,
        "total_usd": purchase.totals["total_usd"] if purchase else None,
        "bought": servers(purchase.summed("buy")) if purchase else "nothing covers the demand",
        "rented_server_quarters": servers(purchase.summed("rent")) if purchase else "",
    }
