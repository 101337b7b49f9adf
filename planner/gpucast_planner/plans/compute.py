"""``plan compute``: the GPUs that a budget of FLOPs wears out, and their cost, energy, carbon and mass."""

import math
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from gpucast_data.dtypes import DTYPES
from gpucast_data.fields import Field, declare
from gpucast_data.gpus import Gpu
from gpucast_data.io.periods import HOURS_A_YEAR
from gpucast_data.kernels.gemm import Gemm
from gpucast_data.kernels.options import option
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.notices import Notice
from gpucast_models.physics.runtime import peak_tflops
from gpucast_planner.answers.purchases import ComputePlan, ComputeScenario
from gpucast_planner.sizing.purchases import ServerOffer
from gpucast_planner.spec.plan import Plan
from gpucast_planner.spec.sections import declared, nested, number_list

_MFU = Field(type="number", help="", minimum=0.001, maximum=1)
_YEARS = Field(type="number", help="", minimum=0.001, maximum=50)
_MOST_VALUES = 20


@dataclass(frozen=True, kw_only=True)
class ComputeSection:
    flops: float = declare("number", "The work to be done.", maximum=1e35)
    dtype: str = option("dtype", help="The format whose peak rate MFU is a share of.")
    mfu: Any = nested("The shares of the peak rate to try.", (0.2, 0.35, 0.5))
    lifespan_years: Any = nested("The lifespans to try. By default the site's.")
    usd_per_gpu: float | None = declare(
        "number", "A GPU's price, with its share of a server.", None, minimum=0, maximum=1e8
    )
    kg_per_gpu: float | None = declare(
        "number", "A GPU's mass, with whatever else should count.", None, minimum=0, maximum=1e4
    )


def plan_compute(plan: Plan) -> ComputePlan:
    given = declared(ComputeSection, plan.given.compute, "compute")
    site = plan.site
    shares = number_list(given.mfu, "compute.mfu", _MFU, _MOST_VALUES)
    lifespans = number_list(
        given.lifespan_years or site.lifespan_years, "compute.lifespan_years", _YEARS, _MOST_VALUES
    )
    rows: list[ComputeScenario] = []
    peaks = _peaks_tflops(plan, given.dtype)
    for gpu, mfu, years in product(peaks, shares, lifespans):
        price = plan.prices[gpu]
        aged = replace(site, lifespan_years=years)
        gpu_hours = given.flops / (peaks[gpu] * 1e12 * mfu) / 3600
        gpus = math.ceil(gpu_hours / (years * HOURS_A_YEAR))
        wall_w = float(site.wall_w(gpu, gpu.limit_w))
        energy_kwh = gpu_hours * wall_w / 1000
        offer = ServerOffer(
            gpus=1, usd=given.usd_per_gpu, rent_usd_per_hour=price.usd_per_gpu_hour, wall_w=wall_w
        )
        rows.append(
            {
                "gpu": gpu.name,
                "mfu": mfu,
                "lifespan_years": years,
                "gpus": gpus,
                "gpu_hours": gpu_hours,
                "rented_usd": gpu_hours * price.usd_per_gpu_hour,
                "owned_usd": None if offer.usd is None else gpus * offer.usd + energy_kwh * site.usd_per_kwh,
                "break_even_utilisation": offer.break_even_utilisation(aged),
                "energy_kwh": energy_kwh,
                "carbon_kg": aged.carbon_kg(energy_kwh, gpu_hours),
                "mass_kg": given.kg_per_gpu and gpus * given.kg_per_gpu,
            }
        )
    plan.assumptions += [
        "This is arithmetic on the inputs, not a prediction. Each GPU works for its whole lifespan at that "
        "MFU of its dense peak rate, and at its power limit.",
        *site.assumptions(),
    ]
    for gpu in peaks:
        plan.cite_price(gpu)
    counts = [row["gpus"] for row in rows]
    return {
        "plan": "compute",
        "fewest_gpus": min(counts),
        "most_gpus": max(counts),
        "scenarios": rows,
        **plan.explanation(),
    }


def _peaks_tflops(plan: Plan, dtype: str) -> dict[Gpu, float]:
    peaks, refusals = {}, []
    for gpu in plan.prices:
        try:
            peaks[gpu] = peak_tflops(gpu, Gemm, DTYPES[dtype])
        except InputError as error:
            refusals.append(error.message)
    if not peaks:
        raise InputError("compute.dtype", refusals[0], "unsupported")
    plan.notices += [Notice("gpu_left_out", f"Left out, as {message}") for message in refusals]
    return peaks
