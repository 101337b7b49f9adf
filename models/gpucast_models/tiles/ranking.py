"""Rank the tiles of one GEMM on one GPU, and say from their timings what the choice was worth."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypedDict

import numpy as np

from gpucast_data.dtypes import DTYPES
from gpucast_data.gpus import Gpu
from gpucast_data.gpus.occupancy import sm_limits
from gpucast_data.io.formatting import gib
from gpucast_data.kernels.gemm import Gemm
from gpucast_data.kernels.triton_tiles import ALIGNMENT, LEAST_CAPABILITY, Tile, candidate_tiles, footprint
from gpucast_data.queries.parsing import Query, parse_query
from gpucast_data.schema.answers import EXTRAPOLATED, MEASURED, TRANSFERRED, Estimate, estimate_of
from gpucast_data.schema.errors import InputError, shown
from gpucast_data.schema.notices import Notice, Warned, warned
from gpucast_models.bundle.storage import Bundle
from gpucast_models.stats.intervals import UNSCORED, Interval
from gpucast_models.tiles.cost import tile_costs
from gpucast_models.tiles.learned import PART, READINGS, Reading, Sweep, nearest_sweep

OBJECTIVES: dict[str, Reading] = {"runtime": "runtime_ms", "energy": "energy_j"}
UNSWEPT = "occupancy"
_WIDENING_PER_DOUBLING = 0.1


class TileFootprint(TypedDict):
    tile: str
    num_warps: int
    num_stages: int
    shared_bytes: int  # For one block.
    registers: int  # For one thread.


class LeftOutTile(TileFootprint):
    exceeds: str  # shared_memory or registers.


class RankedTile(TileFootprint):
    swept: bool  # Whether the sweep had it. If not, its intervals are much wider.
    occupancy: float  # The share of an SM's warp slots that its blocks can fill.
    waves: float  # Blocks, over the number that the GPU holds at once.
    l2_bytes: int  # Loaded from L2.
    dram_bytes: int
    relative_runtime: float  # A multiple of the least among the tiles that fit.
    relative_energy: float
    runtime_ms: Estimate | None  # None without a sweep.
    power_w: Estimate | None
    energy_j: Estimate | None


class TileRanking(Warned):
    """``tune --json`` cuts ``tiles`` to ``--top``, counts them all in ``fitting``, and adds ``measured``."""

    gpu: str
    dtype: str
    objective: str
    model_version: str
    basis: str
    tiles: list[RankedTile]
    left_out: list[LeftOutTile]


def rank_tiles(bundle: Bundle, query: Mapping[str, object], objective: str) -> TileRanking:
    """Every tile that fits, best first, and those left out."""
    if objective not in OBJECTIVES:
        raise InputError("objective", f"objective must be runtime or energy, got {shown(objective)}.")
    asked = parse_query(query)
    gemm, gpu, dtype = asked.kernel, asked.gpu, asked.dtype
    assert isinstance(gemm, Gemm)
    tiles, limits = candidate_tiles(dtype), sm_limits(gpu)
    costs = tile_costs(gpu, dtype, gemm, tiles)
    sweep = nearest_sweep(bundle, gpu, dtype)
    learned = sweep.predict(gpu, dtype, gemm, costs) if sweep else {}
    runtime_ms = learned.get("runtime_ms", costs.runtime_ms)
    amounts = {"runtime": runtime_ms, "energy": learned.get("energy_j", runtime_ms * costs.power_w)}
    relative = {name: amount / amount[costs.fits > 0].min() for name, amount in amounts.items()}

    ranked: list[RankedTile] = []
    left_out: list[LeftOutTile] = []
    # The formulas break ties, which trees and the speed of light both cause.
    for at in np.lexsort((costs.runtime_ms, relative[objective])):
        tile = tiles[at]
        taken = footprint(tile, limits, dtype, aligned=gemm.k % ALIGNMENT == 0)
        entry: TileFootprint = {
            "tile": tile.name,
            "num_warps": tile.num_warps,
            "num_stages": tile.num_stages,
            "shared_bytes": taken.shared_bytes,
            "registers": taken.registers,
        }
        if taken.exceeds:
            left_out.append({**entry, "exceeds": taken.exceeds})
            continue
        values = {name: column[at] for name, column in learned.items()}
        estimates = _estimates(sweep, asked.gpu, gemm, tile, values) if sweep else {}
        ranked.append(
            {
                **entry,
                "swept": sweep is not None and sweep.has(tile),
                "occupancy": taken.occupancy.share,
                "waves": float(costs.waves[at]),
                "l2_bytes": round(costs.l2_bytes[at]),
                "dram_bytes": round(costs.dram_bytes[at]),
                "relative_runtime": float(relative["runtime"][at]),
                "relative_energy": float(relative["energy"][at]),
                "runtime_ms": estimates.get("runtime_ms"),
                "power_w": estimates.get("power_w"),
                "energy_j": estimates.get("energy_j"),
            }
        )
    basis, notices = _basis(sweep, asked, gemm)
    if sweep and not ranked[0]["swept"]:
        text = "The first tile was not in the sweep, so its figures are inferred from other tiles."
        notices.append(Notice("tile_not_swept", text))
    return {
        "gpu": gpu.name,
        "dtype": dtype,
        "objective": objective,
        "model_version": bundle.version,
        "basis": basis,
        "tiles": ranked,
        "left_out": left_out,
        **warned([*asked.warnings, *notices, *_cautions(asked, gemm), *bundle.notices(PART.name)]),
    }


def _estimates(
    sweep: Sweep, gpu: Gpu, gemm: Gemm, tile: Tile, values: Mapping[str, float]
) -> dict[str, Estimate]:
    # Held-out errors speak only for the GPU and the tiles that were swept.
    least = Interval(0, 0) if sweep.is_of(gpu) and sweep.has(tile) else UNSCORED
    wider = _WIDENING_PER_DOUBLING * sum(sweep.outside(gemm).values())
    estimates = {}
    for name, value in values.items():
        low, high = Interval(*sweep.intervals[name]).hull(least)
        ends = value * np.exp([0, low - wider, high + wider])
        estimates[name] = estimate_of(
            (ends.clip(gpu.idle_w, gpu.limit_w) if name == "power_w" else ends).tolist()
        )
    return estimates


def _basis(sweep: Sweep | None, asked: Query, gemm: Gemm) -> tuple[str, list[Notice]]:
    if sweep is None:
        text = (
            f"The bundle has no {asked.dtype} tile sweep of {asked.gpu.name}, so tiles are ranked by "
            "occupancy, waves and traffic alone. Take the order as a shortlist, which --measure can time."
        )
        return UNSWEPT, [Notice("no_sweep", text)]
    basis, notices = MEASURED, []
    if not sweep.is_of(asked.gpu) or sweep.dtype != asked.dtype:
        basis = TRANSFERRED
        text = f"These figures are carried over from a {sweep.dtype} tile sweep of {sweep.gpu}."
        notices.append(Notice("runtime_transferred", text))
    for name in sweep.outside(gemm):
        basis, (low, high) = EXTRAPOLATED, sweep.ranges[name]
        notices.append(
            Notice("extrapolated", f"{name} is outside the sweep, which went from {low:,} to {high:,}.")
        )
    if "power" not in sweep.offsets:
        text = "The sweep has too few power readings, so energy is ranked by runtime and traffic."
        notices.append(Notice("no_power_readings", text))
    return basis, notices


def _cautions(asked: Query, gemm: Gemm) -> Iterator[Notice]:
    gpu, limits = asked.gpu, sm_limits(asked.gpu)
    if (needed_bytes := gemm.work(DTYPES[asked.dtype]).memory_bytes) > gpu.memory_bytes:
        yield Notice("does_not_fit", f"The operands take {gib(needed_bytes)}, more than {gpu.name} has.")
    if limits.compute_capability < LEAST_CAPABILITY:
        yield Notice(
            "unsupported",
            f"Triton supports sm_{LEAST_CAPABILITY} and newer, and {gpu.name} is {limits.target}. The order "
            "is that of a well-made tiled kernel.",
        )
    if gemm.k % ALIGNMENT:
        yield Notice(
            "unaligned",
            f"k is not a multiple of {ALIGNMENT}, so Triton loads one element at a time. Padding k may gain "
            "more than any tile.",
        )


class TileChoice(TypedDict):
    """All None for PyTorch's own kernel."""

    tile: str | None
    num_warps: int | None
    num_stages: int | None


class TimedTile(TileChoice):
    rank: int | None
    runtime_ms: float | None
    power_w: float | None
    energy_j: float | None
    spread: float | None
    disturbance: str | None
    failure: str | None


class TileGains(TypedDict):
    """The best tile, and the best reading against the worst. A figure without its readings is None."""

    best: TileChoice | None
    speed_up: float | None
    power_saving: float | None
    energy_saving: float | None
    speed_over_library: float | None


def gains(tiles: Sequence[TimedTile], library: TimedTile, objective: str) -> TileGains:
    """``library`` is PyTorch's own kernel. A disturbed timing is passed over."""
    calm = [row for row in tiles if not row.get("disturbance")]

    def lowest_over_highest(reading: Reading) -> float | None:
        values = [value for row in calm if (value := row[reading])]
        return float(min(values) / max(values)) if len(values) > 1 else None

    reading = OBJECTIVES[objective]
    best = min((row for row in calm if row[reading]), key=lambda row: row[reading] or 0, default=None)
    runtime, power, energy = (lowest_over_highest(name) for name in READINGS)
    library_ms = None if library.get("disturbance") else library.get("runtime_ms")
    best_ms = best and best["runtime_ms"]
    return {
        "best": best
        and {"tile": best["tile"], "num_warps": best["num_warps"], "num_stages": best["num_stages"]},
        "speed_up": None if runtime is None else 1 / runtime,
        "power_saving": None if power is None else 1 - power,
        "energy_saving": None if energy is None else 1 - energy,
        "speed_over_library": library_ms / best_ms if best_ms and library_ms else None,
    }
