"""What ``plan buy`` and ``plan compute`` answer."""

from typing import Annotated, Literal, TypedDict

from gpucast_planner.answers.plans import PlanAnswer


class QuarterServers(TypedDict):
    quarter: int
    gpu: str
    buy: int
    rent: int
    owned: int
    running: int


class QuarterSpending(TypedDict):
    quarter: int
    purchases_usd: Annotated[float, "New servers, and replacements for bought ones at the end of their life."]
    rent_usd: float
    electricity_usd: float
    cash_usd: Annotated[float, "Those three."]
    depreciation_usd: Annotated[float, "Of the servers that the plan buys. It is not cash."]


class PurchaseTotals(TypedDict):
    total_usd: Annotated[float, "What is minimised: depreciation, electricity and rent."]
    cash_usd: Annotated[float, "What is paid: purchases, electricity and rent."]
    capital_usd: float
    depreciation_usd: float
    book_value_usd: Annotated[float, "What is left of the purchases after the last quarter."]
    energy_kwh: float
    carbon_kg: float
    solver_gap: float


class PurchaseAtSpeed(TypedDict):
    gpus_are: str
    total_usd: float | None
    bought: str
    rented_server_quarters: str


class BreakEven(TypedDict):
    gpu: str
    utilisation: Annotated[float, "Above it, buying beats renting."]


class BuyPlan(PlanAnswer, PurchaseTotals):
    plan: Literal["buy"]
    choice_changes: Annotated[bool, "Whether other kinds are bought at an end of the intervals."]
    quarters: list[QuarterServers]
    spending: list[QuarterSpending]
    sensitivity: list[PurchaseAtSpeed]
    break_even: list[BreakEven]


class ComputeScenario(TypedDict):
    gpu: str
    mfu: float
    lifespan_years: float
    gpus: int
    gpu_hours: float
    rented_usd: float
    owned_usd: float | None
    break_even_utilisation: float | None
    energy_kwh: float
    carbon_kg: float
    mass_kg: float | None


class ComputePlan(PlanAnswer):
    plan: Literal["compute"]
    fewest_gpus: int
    most_gpus: int
    scenarios: list[ComputeScenario]
