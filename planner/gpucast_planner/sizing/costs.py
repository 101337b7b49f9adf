"""What a fleet costs by a plan's objective, and whether it is within the plan's limits."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpucast_data.io.periods import HOURS_A_MONTH
from gpucast_data.schema.errors import InputError
from gpucast_planner.answers.plans import Rent
from gpucast_planner.simulation.pools import Pool, parts_of
from gpucast_planner.simulation.replica_options import Option
from gpucast_planner.sizing.mix import Supply
from gpucast_planner.spec.plan import Plan
from gpucast_planner.spec.site import Site

# So that equals in watts or carbon are told apart by price.
_TIE_BREAK = 1e-4
# And equals in dollars, such as GPUs that are free, by their number.
_TIE_BREAK_USD = 1e-5


@dataclass(frozen=True)
class Fleet:
    periods: list[list[Pool]]
    """The same pools in each part of the day, with their replicas then."""
    gap: float = 0

    @property
    def peak(self) -> list[Pool]:
        return max(self.periods, key=lambda pools: pools[0].level)

    def gpus(self, name: str | None = None) -> list[int]:
        """In each part of the day, with spares: those of one type, or all."""
        return [
            round(sum(_gpus(part) for part in parts_of(pools) if name in (None, part.option.gpu.name)))
            for pools in self.periods
        ]

    @staticmethod
    def scheduled(peak: Sequence[Pool], levels: Sequence[float], gap: float = 0) -> "Fleet":
        """With replicas in proportion to the traffic, in each part of the day."""
        return Fleet([[pool.at_level(level) for pool in peak] for level in levels], gap)


class Accounts:
    """A plan's prices, objective and limits, applied to fleets."""

    def __init__(self, plan: Plan) -> None:
        self.prices = {gpu.name: price for gpu, price in plan.prices.items()}
        self._site, self._objective = plan.site, plan.given.objective
        self._budget_w = plan.given.power_budget_w
        self._budget_usd, self._available = plan.given.budget_usd_per_month, plan.available
        self._dollars_weight = 1 if self._objective == "dollars" else _TIE_BREAK

    def reserved(self, fleet: Fleet, name: str) -> int:
        """The GPUs worth paying for all day."""
        return min(sorted({0, *fleet.gpus(name)}), key=lambda count: self._usd_for(fleet, name, count))

    def usd_per_hour(self, fleet: Fleet) -> float:
        used = dict.fromkeys(part.option.gpu.name for part in parts_of(fleet.peak))
        return sum(self._usd_for(fleet, name, self.reserved(fleet, name)) for name in used)

    def usd_by_part(self, fleet: Fleet) -> list[float]:
        """What each of the pools' parts bears of ``usd_per_hour``, by the hours of its GPUs."""
        found = []
        for through_the_day in zip(*map(parts_of, fleet.periods), strict=True):
            name = through_the_day[0].option.gpu.name
            share = sum(map(_gpus, through_the_day)) / sum(fleet.gpus(name))
            found.append(share * self._usd_for(fleet, name, self.reserved(fleet, name)))
        return found

    def cost(self, fleet: Fleet, gpus_w: Mapping[Option, float] | None = None) -> float:
        """A fleet's cost by the objective. ``gpus_w`` is what one replica draws, by default its limit."""
        pools = [part for pools in fleet.periods for part in parts_of(pools)]
        footprint = sum(
            pool.deployed * self.footprint(pool.option, (gpus_w or {}).get(pool.option)) for pool in pools
        )
        return footprint / len(fleet.periods) + self._dollars_weight * self.usd_per_hour(fleet)

    def replica_cost(self, option: Option) -> float:
        """A replica's cost by the objective, at the on-demand price and the power limit."""
        return self.footprint(option) + self._dollars_weight * option.usd_per_hour

    def footprint(self, option: Option, gpus_w: float | None = None) -> float:
        """What the objective counts beside dollars: one replica's watts, or its grams of carbon an hour."""
        wall_w = float(self._site.wall_w(option.gpu, gpus_w or option.limit_w, option.gpus))
        carbon_g = 1000 * self._site.carbon_kg(wall_w / 1000, option.gpus)
        each = {"dollars": _TIE_BREAK_USD * option.gpus, "watts": wall_w, "carbon": carbon_g}
        return each[self._objective] / option.shared_by

    def supply(self, limited: bool) -> Supply:
        weight = self._dollars_weight
        reserved = {name: price.reserved_usd_per_gpu_hour for name, price in self.prices.items()}
        return Supply(
            cost={name: weight * price.usd_per_gpu_hour for name, price in self.prices.items()},
            reserved_cost={name: weight * usd for name, usd in reserved.items() if usd is not None},
            available=self._available if limited else {},
            power_budget_w=self._budget_w if limited else None,
        )

    def breach(self, fleet: Fleet, called: str = "The best fleet") -> InputError | None:
        """An error that names the limits that a fleet is over, or None."""
        gpus = {name: max(fleet.gpus(name)) for name in self._available}
        if breach := self.breach_by(gpus, provisioned_w(fleet.peak, self._site), called):
            return breach
        usd = self.usd_per_hour(fleet) * HOURS_A_MONTH - 1e-6
        if usd <= (self._budget_usd or math.inf):
            return None
        text = f"{called} costs ${math.ceil(usd):,} a month, and the budget is ${self._budget_usd:,.10g}."
        return InputError("budget_usd_per_month", text, "over_limit")

    def breach_by(self, gpus: Mapping[str, int], wall_w: float, called: str) -> InputError | None:
        over = [
            ("available", f"{called} takes {needed:,} of {name}, and {most:,} are available.")
            for name, needed in gpus.items()
            if needed > (most := self._available.get(name, needed))
        ]
        if self._budget_w and wall_w > self._budget_w * (1 + 1e-9):
            taken = f"{called} takes {math.ceil(wall_w * (1 - 1e-10)):,} W"
            over.append(("power_budget_w", f"{taken}, and power_budget_w is {self._budget_w:,.10g}."))
        return InputError(over[0][0], " ".join(text for _, text in over), "over_limit") if over else None

    def _usd_for(self, fleet: Fleet, name: str, reserved: int) -> float:
        price = self.prices[name]
        if price.reserved_usd_per_gpu_hour is None and reserved:
            return math.inf
        on_demand = statistics.fmean(max(count - reserved, 0) for count in fleet.gpus(name))
        return reserved * (price.reserved_usd_per_gpu_hour or 0) + on_demand * price.usd_per_gpu_hour


def _gpus(part: Pool) -> float:
    return part.deployed * part.option.gpus / part.option.shared_by


def rent(gpus: int, usd_per_hour: float) -> Rent:
    return {"gpus": gpus, "usd_per_hour": usd_per_hour, "usd_per_month": usd_per_hour * HOURS_A_MONTH}


def provisioned_w(pools: Sequence[Pool], site: Site) -> float:
    """At the wall, with every GPU at its power limit."""
    return sum(pool.deployed * pool.option.provisioned_w(site) for pool in parts_of(pools))
