"""A fleet mix from a user's own measured throughputs, in the input format of Mélange."""

from dataclasses import MISSING, dataclass

import numpy as np
from numpy.typing import NDArray

from gpucast_data.fields import Field, declare, size
from gpucast_data.io.money import usd_per_gpu_hour
from gpucast_data.schema.errors import InputError, shown
from gpucast_data.schema.notices import Notice, warned
from gpucast_planner.answers.plans import MeasuredFleetPlan
from gpucast_planner.sizing.costs import rent
from gpucast_planner.sizing.mix import Choice, MixDemand, Supply, solve_mix
from gpucast_planner.spec.sections import declared, mapping, nested, number_list

MAX_BUCKETS, MAX_TYPES = 1024, 64

_AMOUNT = Field(type="number", help="", minimum=0, maximum=1e9)


@dataclass(frozen=True, kw_only=True)
class ThroughputFile:
    gpu_info: object = nested("Each GPU's cost and tputs.", MISSING)
    workload_distribution: object = nested("Each bucket's share.", MISSING)
    total_request_rate: float = declare("number", "Requests a second.", minimum=1e-6, maximum=1e9)
    slice_factor: int = size("Parts of a bucket.", 1, maximum=1024)


@dataclass(frozen=True, kw_only=True)
class MeasuredGpu:
    cost: float = declare("object", "Dollars an hour.", parse=lambda it: usd_per_gpu_hour(it, "cost"))
    tputs: object = nested("Requests a second in each bucket.", MISSING)


def plan_from_throughputs(document: object) -> MeasuredFleetPlan:
    given = declared(ThroughputFile, document, "")
    shares = _matrix(given.workload_distribution, "workload_distribution")
    if abs(shares.sum() - 1) > 0.02:
        raise InputError(
            "workload_distribution", f"workload_distribution must add up to 1, got {shares.sum():g}."
        )
    rates_rps = (shares * given.total_request_rate)[shares > 0]
    choices, costs, notices = [], {}, []
    for name, item in mapping(given.gpu_info, "gpu_info", MAX_TYPES).items():
        where = f"gpu_info.{name}"
        info = declared(MeasuredGpu, item, where)
        if not info.cost:
            notices.append(Notice("no_price", f"{name} has no cost above 0, so it is not offered."))
            continue
        most_rps = _matrix(info.tputs, f"{where}.tputs")
        if most_rps.shape != shares.shape:
            raise InputError(
                f"{where}.tputs", f"{where}.tputs must have the shape {shares.shape}, got {most_rps.shape}."
            )
        with np.errstate(divide="ignore"):
            choices.append(Choice(gpu=name, gpus=1, loads=rates_rps / most_rps[shares > 0]))
        costs[name] = info.cost
    if not costs:
        raise InputError("gpu_info", "gpu_info has no GPU with a cost above 0.")
    mix = solve_mix([MixDemand(choices=choices)], Supply(cost=costs), given.slice_factor)
    if mix is None:
        raise InputError("gpu_info", "A bucket that has requests has a throughput of 0 on every GPU.")
    counts = {choice.gpu: int(count) for choice, count in zip(choices, mix.replicas[0][:, 0], strict=True)}
    alone = {
        choice.gpu: float(np.ceil(choice.loads.sum() - 1e-9) * costs[choice.gpu])
        for choice in choices
        if np.isfinite(choice.loads).all()
    }
    best = min(alone, key=alone.__getitem__, default=None)
    usd_per_hour = sum(count * costs[gpu] for gpu, count in counts.items())
    return {
        "plan": "fleet",
        **rent(sum(counts.values()), usd_per_hour),
        "pools": [
            {"gpu": gpu, "replicas": count, "gpus_per_replica": 1, "usd_per_hour": count * costs[gpu]}
            for gpu, count in counts.items()
            if count
        ],
        "best_single_type": {"gpu": best, "usd_per_hour": alone[best]} if best else None,
        "saving": 1 - usd_per_hour / alone[best] if best else None,
        "solver_gap": mix.gap,
        "replay": None,
        "headline": [],
        "assumptions": [
            "Throughputs are the file's own. It has no latencies or lengths, so nothing was replayed."
        ],
        **warned(notices),
    }


def _matrix(value: object, name: str) -> NDArray[np.float64]:
    if not isinstance(value, list) or not 0 < len(value) <= MAX_BUCKETS:
        raise InputError(name, f"{name} must be a list of rows of numbers, got {shown(value)}.")
    rows = [number_list(row, name, _AMOUNT, MAX_BUCKETS // len(value)) for row in value]
    if len(set(map(len, rows))) > 1:
        raise InputError(name, f"The rows of {name} must all be of one length.")
    return np.array(rows)
