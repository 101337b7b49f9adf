"""Buying and renting servers over some quarters: what each kind offers, and the cheapest purchase.

A bought server is paid for again when its life ends. No kind is bought only as a spare, and a replica's
``tp`` stays inside a server.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, product
from typing import Any, Literal, NamedTuple

from gpucast_data.fields import declare, size
from gpucast_data.gpus import Gpu
from gpucast_data.io.periods import HOURS_A_YEAR
from gpucast_data.kernels.base import Call
from gpucast_data.kernels.gemm import Gemm
from gpucast_data.schema.errors import InputError
from gpucast_models.kernels.device import Device
from gpucast_planner.answers.purchases import PurchaseTotals, QuarterServers, QuarterSpending
from gpucast_planner.simulation.pools import Pool
from gpucast_planner.simulation.served_model import Workload
from gpucast_planner.sizing.fleet_planner import FleetPlanner
from gpucast_planner.sizing.integer_program import IntegerProgram
from gpucast_planner.spec.plan import MAX_GPUS, Plan
from gpucast_planner.spec.site import Site
from gpucast_planner.spec.slo import headroom

_HOURS_A_QUARTER = HOURS_A_YEAR / 4
# Proving the last percent takes most of the time, and is far inside the predictions' error.
_CLOSE_ENOUGH = 0.01
# Batch work is compared between GPUs by the predicted time of this product.
_BATCH_KERNEL = Gemm(m=8192, n=8192, k=8192)
_SPEEDS = {"minimum": 0.0001, "maximum": 10_000}
_BATCH_DTYPES = ("bf16", "fp16", "fp32")


@dataclass(frozen=True, kw_only=True)
class ServerOffer:
    """One kind of server."""

    gpus: int
    usd: float | None
    owned: int = 0
    rent_usd_per_hour: float | None
    wall_w: float
    serving_gpus: float | None = None
    """What the first quarter's traffic takes, if this kind serves all of it. None if it cannot."""
    replica_gpus: int = 1
    batch_speed: float = 1
    available_gpus: int | None = None
    """The most that can be bought or rented."""

    def depreciation_usd_per_hour(self, site: Site) -> float:
        return (self.usd or 0) / (site.lifespan_years * HOURS_A_YEAR)

    def electricity_usd_per_hour(self, site: Site) -> float:
        return self.wall_w / 1000 * site.usd_per_kwh

    def can_replace(self, other: "ServerOffer", need: "Need") -> bool:
        """Whether one of these does all the work that one of the other does."""
        own_share, other_share = (it.gpus / (it.serving_gpus or math.inf) for it in (self, other))
        does_batch = not need.batch_gpus or self.gpus * self.batch_speed >= other.gpus * other.batch_speed
        return does_batch and own_share >= other_share

    def break_even_utilisation(self, site: Site) -> float | None:
        """The share of its life that a server must be in use for buying to beat renting by the hour."""
        saved = (self.rent_usd_per_hour or 0) - self.electricity_usd_per_hour(site)
        return self.depreciation_usd_per_hour(site) / saved if self.usd is not None and saved > 0 else None


@dataclass(frozen=True, kw_only=True)
class Need:
    growth: Sequence[float]
    """Each quarter's demand over the first's."""
    serves: bool
    batch_gpus: float
    spares: float
    power_budget_w: float | None


@dataclass(frozen=True)
class Purchase:
    quarters: list[QuarterServers]
    spending: list[QuarterSpending]
    totals: PurchaseTotals

    def summed(self, column: Literal["buy", "rent"]) -> dict[str, int]:
        names = dict.fromkeys(row["gpu"] for row in self.quarters if row[column])
        return {name: sum(row[column] for row in self.quarters if row["gpu"] == name) for name in names}

    def types(self) -> tuple[str, set[str]]:
        """The kinds of server that are bought, or if none is, those that are rented."""
        return ("buy", set(bought)) if (bought := self.summed("buy")) else ("rent", set(self.summed("rent")))


class _Servers(NamedTuple):
    """The solver's variables for one kind in one quarter."""

    bought: Any
    held: Any
    running: Any


def cheapest_purchase(offers: Mapping[str, ServerOffer], need: Need, site: Site) -> Purchase | None:
    program = IntegerProgram(_CLOSE_ENOUGH)
    held = {name: program.total([]) + offer.owned for name, offer in offers.items()}
    cells, costs = [], []
    for quarter, growth in enumerate(need.growth, 1):
        served, batch, watts, servers = [], [], [], {}
        for name, offer in offers.items():
            buy = program.whole(0 if offer.usd is None else None)
            rent = program.whole(0 if offer.rent_usd_per_hour is None else None)
            # A server that is not needed is switched off.
            running = program.whole()
            share, batch_gpus = program.real(0 if offer.serving_gpus is None else None), program.real()
            # A variable for the running total keeps the matrix sparse.
            before, held[name] = held[name], program.whole()
            program.require(held[name] == before + buy)
            servers[name] = _Servers(buy, held[name], running)
            replicas = program.whole() if offer.replica_gpus > 1 else program.real()
            program.require((offer.serving_gpus or 0) * growth * share <= offer.replica_gpus * replicas)
            program.require(offer.replica_gpus * replicas + batch_gpus <= offer.gpus * (running + rent))
            if offer.available_gpus is not None:
                program.require(offer.gpus * (held[name] - offer.owned + rent) <= offer.available_gpus)
            served.append(share)
            batch.append(offer.batch_speed * batch_gpus)
            watts.append(offer.wall_w * running)
            costs += [
                offer.depreciation_usd_per_hour(site) * (held[name] - offer.owned),
                offer.electricity_usd_per_hour(site) * running,
                (offer.rent_usd_per_hour or 0) * rent,
            ]
            cells.append((quarter, name, buy, rent, running))
        _keep_spares(program, offers, need, servers)
        program.require(program.total(served) >= int(need.serves))
        program.require(program.total(batch) >= need.batch_gpus * growth)
        if need.power_budget_w:
            program.require(program.total(watts) <= need.power_budget_w)
    if not program.minimise(program.total(costs)):
        return None
    rows, owned = [], {name: offer.owned for name, offer in offers.items()}
    for quarter, name, *variables in cells:
        buy, rent, running = (round(program.value(variable)) for variable in variables)
        owned[name] += buy
        rows.append(
            QuarterServers(quarter=quarter, gpu=name, buy=buy, rent=rent, owned=owned[name], running=running)
        )
    held_or_rented = [row for row in rows if row["owned"] or row["rent"]]
    spending = list(_spending(rows, offers, site))
    return Purchase(held_or_rented, spending, _totals(rows, spending, offers, site, program.gap))


def _keep_spares(
    program: IntegerProgram, offers: Mapping[str, ServerOffer], need: Need, servers: Mapping[str, _Servers]
) -> None:
    """Kinds share their spares, and no kind is bought only to stand idle."""
    for_each_running = need.spares / (1 - need.spares)
    standing_in = {
        (spare, name): program.real()
        for spare, name in product(offers, repeat=2)
        if offers[spare].can_replace(offers[name], need)
    }
    for name, own in servers.items():
        lent = program.total(share for (spare, _), share in standing_in.items() if spare == name)
        borrowed = program.total(share for (_, other), share in standing_in.items() if other == name)
        program.require(borrowed >= for_each_running * own.running)
        program.require(lent <= own.held - own.running)
        program.require(lent <= offers[name].owned + max(for_each_running, 1) * own.running)
        # Within the solver's gap, buying sooner than needed would otherwise pass.
        program.require(own.bought <= (2 + math.floor(for_each_running)) * own.running)


def _spending(
    rows: Sequence[QuarterServers], offers: Mapping[str, ServerOffer], site: Site
) -> Iterator[QuarterSpending]:
    for quarter, group in groupby(rows, lambda row: row["quarter"]):
        own = [(offers[row["gpu"]], row) for row in group]
        purchases_usd = sum(
            row["buy"] * (offers[row["gpu"]].usd or 0) * _times_paid(quarter - row["quarter"], site)
            for row in rows
            if row["quarter"] <= quarter
        )
        rent_usd, electricity_usd, depreciation_usd = (
            _HOURS_A_QUARTER * sum(usd_per_hour)
            for usd_per_hour in (
                ((offer.rent_usd_per_hour or 0) * row["rent"] for offer, row in own),
                (offer.electricity_usd_per_hour(site) * row["running"] for offer, row in own),
                (offer.depreciation_usd_per_hour(site) * (row["owned"] - offer.owned) for offer, row in own),
            )
        )
        yield {
            "quarter": quarter,
            "purchases_usd": float(purchases_usd),
            "rent_usd": rent_usd,
            "electricity_usd": electricity_usd,
            "cash_usd": purchases_usd + rent_usd + electricity_usd,
            "depreciation_usd": depreciation_usd,
        }


def _times_paid(quarters_old: int, site: Site) -> int:
    """How many of a server's lives begin in that quarter: the first, or a replacement's."""
    life = 4 * site.lifespan_years
    return math.ceil((quarters_old + 1) / life) - math.ceil(quarters_old / life)


def _totals(
    rows: Sequence[QuarterServers],
    spending: Sequence[QuarterSpending],
    offers: Mapping[str, ServerOffer],
    site: Site,
    solver_gap: float,
) -> PurchaseTotals:
    in_use = [(offers[row["gpu"]], row["running"] + row["rent"]) for row in rows]
    energy_kwh = sum(offer.wall_w / 1000 * count for offer, count in in_use) * _HOURS_A_QUARTER
    gpu_hours = sum(offers[row["gpu"]].gpus * (row["owned"] + row["rent"]) for row in rows) * _HOURS_A_QUARTER
    capital_usd = sum(row["purchases_usd"] for row in spending)
    depreciation_usd = sum(row["depreciation_usd"] for row in spending)
    running_usd = sum(row["rent_usd"] + row["electricity_usd"] for row in spending)
    return {
        "total_usd": depreciation_usd + running_usd,
        "cash_usd": capital_usd + running_usd,
        "capital_usd": capital_usd,
        "depreciation_usd": depreciation_usd,
        "book_value_usd": max(capital_usd - depreciation_usd, 0.0),
        "energy_kwh": energy_kwh,
        "carbon_kg": site.carbon_kg(energy_kwh, gpu_hours),
        "solver_gap": solver_gap,
    }


@dataclass(frozen=True, kw_only=True)
class Server:
    gpus: int = size("GPUs in one server.", 8, maximum=1024)
    usd: float | None = declare(
        "number", "Its price. Without one it cannot be bought.", None, minimum=0, maximum=1e9
    )
    owned: int = size("Servers that there are already.", 0, minimum=0, maximum=MAX_GPUS)
    rentable: bool = declare("boolean", "Whether it can be rented, at the plan's price.", True)
    batch_speed: float | None = declare(
        "number", "Hours of batch_gpu that an hour of one of its GPUs is worth.", None, **_SPEEDS
    )
    batch_speed_low: float | None = declare(
        "number", "The low end of that figure's 90% interval.", None, **_SPEEDS
    )
    batch_speed_high: float | None = declare("number", "Its high end.", None, **_SPEEDS)

    def stated_speed(self, confidence: float) -> float | None:
        if not self.batch_speed:
            return None
        end = (self.batch_speed_high if confidence < 0.5 else self.batch_speed_low) or self.batch_speed
        return self.batch_speed / headroom(math.log(self.batch_speed / end), confidence)


def offers_for(
    plan: Plan,
    servers: Mapping[Gpu, Server],
    workloads: Sequence[Workload],
    level: float,
    batch_gpu: Gpu | None,
    confidence: float | None,
) -> dict[str, ServerOffer]:
    """Serving is replayed at ``level`` times its traffic. With no ``confidence``, it is the plan's."""
    if confidence is not None:
        workloads = [one.at_confidence(confidence) for one in workloads]
    planners = [FleetPlanner(plan, [workload], level) for workload in workloads]

    def pools_of(name: str) -> list[Pool]:
        """Empty unless it serves every workload. A mix is a last resort: it saves too little to show."""
        fleets = [one.plain([name], limited=False) or one.settled([name], limited=False) for one in planners]
        return [pool for fleet in fleets if fleet for pool in fleet.peak] if all(fleets) else []

    offers = {}
    for gpu, server in servers.items():
        pools = pools_of(gpu.name)
        listed = [option for workload in workloads for option in workload.options if option.gpu == gpu]
        # A server has one cap and one clock, whatever work it does.
        options = [pool.option for pool in pools] or listed
        device = Device(predictor=plan.predictor, gpu=gpu)
        if options:
            own = max(options, key=lambda option: option.limit_w / option.gpus).deployment.server
            device = replace(device, power_limit_w=own.power_limit_w, sm_clock_mhz=own.sm_clock_mhz)
        sure = confidence or plan.given.confidence
        speed = server.stated_speed(sure) or _batch_speed(device, batch_gpu, sure)
        offers[gpu.name] = _offer(plan, device, server, pools, level, speed)
    return offers


def within_servers(servers: Mapping[Gpu, Server], workload: Workload) -> Workload:
    """The workload with only the options whose tensor parallelism fits inside a server."""
    options = [
        option
        for option in workload.options
        if option.gpu in servers and option.deployment.server.tp <= servers[option.gpu].gpus
    ]
    if not options:
        raise InputError(
            "buy.servers",
            f"No replica of {workload.name} fits within one of buy.servers. Offer larger ones, or lower "
            "serving.tp.",
        )
    return replace(workload, options=options)


def _batch_speed(device: Device, reference: Gpu | None, confidence: float) -> float:
    """Hours of the reference GPU that an hour of this one is worth."""
    if reference is None:
        return 1
    own, other = (
        one.costs([Call(_BATCH_KERNEL, next(filter(one.gpu.peak_tflops.get, _BATCH_DTYPES)))]).each
        for one in (device, Device(predictor=device.predictor, gpu=reference))
    )
    if device.gpu == reference:
        return float(other.runtime_ms[0] / own.runtime_ms[0])
    end_ms = own.runtime_ms_low if confidence < 0.5 else own.runtime_ms_high
    own_ms = own.runtime_ms[0] * headroom(math.log(end_ms[0] / own.runtime_ms[0]), confidence)
    return float(other.runtime_ms[0] / own_ms)


def _offer(
    plan: Plan, device: Device, server: Server, pools: Sequence[Pool], level: float, batch_speed: float
) -> ServerOffer:
    """``pools`` serve ``level`` times the first quarter's traffic."""
    gpu, price = device.gpu, plan.prices[device.gpu]
    limit_w = gpu.limit_under(device.power_limit_w)
    rent = min(usd for usd in (price.usd_per_gpu_hour, price.reserved_usd_per_gpu_hour) if usd is not None)
    return ServerOffer(
        gpus=server.gpus,
        usd=server.usd,
        owned=server.owned,
        rent_usd_per_hour=rent * server.gpus if server.rentable else None,
        wall_w=float(plan.site.wall_w(gpu, server.gpus * limit_w, server.gpus)),
        serving_gpus=sum(pool.gpus for pool in pools) / level if pools else None,
        replica_gpus=math.gcd(*(pool.option.gpus for pool in pools)) or 1,
        batch_speed=batch_speed,
        available_gpus=plan.available.get(gpu.name),
    )
