"""A measured graph as its kernels' shapes and counts: all that a calibration keeps of a user's program."""

from dataclasses import replace
from typing import TypedDict

import numpy as np

from gpucast_data.fields import checked, fields_of
from gpucast_data.kernels import KERNELS
from gpucast_data.kernels.base import Call
from gpucast_data.queries.parsing import parse_as, parse_gpu
from gpucast_data.schema.errors import InputError
from gpucast_data.stores.runs import Run
from gpucast_data.workloads.mlir import Mlir
from gpucast_models.kernels.device import Device
from gpucast_models.kernels.predictor import KernelPredictor
from gpucast_models.ops.costing import KINDS, TimedCall
from gpucast_models.stats.arrays import Floats
from gpucast_models.workloads.mlir.analysis import analyse

OPTIONS = ("backend", "power_limit_w", "sm_clock_mhz")
"""The fields of a query that the cost of its kernels depends on."""


class _StoredCall(TypedDict):
    op: str
    dtype: str
    sizes: dict[str, int | float | str | None]
    runs: float
    busy: float


def with_shapes(predictor: KernelPredictor, run: Run) -> Run:
    """The run with its launches, so that it can be costed again without its program."""
    if run.shapes is not None:
        return run
    asked = parse_as("mlir", Mlir, run.query)
    analysis = analyse(predictor, asked)
    launches = [
        {
            "kind": it.kind,
            "least_ms": it.least_ms,
            "class_factor": it.runtime_ms / (it.count * it.once.runtime_ms),
            "calls": [_stored(call, it.count) for call in it.once.calls],
        }
        for it in analysis.cost.launches
    ]
    traced = analysis.traced
    sizes = {"flops": traced.graph.flops, "argument_bytes": traced.argument_bytes}
    host = {"host_ms": [analysis.cost.host_ms, analysis.cost.wait_ms]} if asked.workload.host_launches else {}
    return replace(run, shapes={**host, **sizes, "unsure": bool(traced.unsure), "launches": launches})


def costed(predictor: KernelPredictor, run: Run) -> tuple[Floats, float]:
    """The time of each of KINDS and the mean power, before any correction of graphs."""
    gpu, _ = parse_gpu(run.query["gpu"])
    options = checked({name: fields_of(Mlir)[name] for name in OPTIONS}, run.query, "mlir")
    device = Device(predictor=predictor, gpu=gpu, **options)
    times_ms, energy_mj = np.zeros(len(KINDS)), 0.0
    try:
        for launch in run.shapes["launches"]:
            calls = launch["calls"]
            costs = device.costs(
                [Call(KERNELS[it["op"]](**it["sizes"]), it["dtype"], it["runs"]) for it in calls]
            )
            each_ms = costs.each.runtime_ms * costs.counts
            power_w = gpu.idle_w + (costs.each.power_w - gpu.idle_w) * [it["busy"] for it in calls]
            runtime_ms = max(each_ms.sum() * launch.get("class_factor", 1), launch["least_ms"])
            times_ms[KINDS.index(launch["kind"])] += runtime_ms
            energy_mj += runtime_ms * np.average(power_w, weights=each_ms)
    except (LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError("model", f"Its stored kernels cannot be costed ({error}).") from error
    return times_ms, min(energy_mj / times_ms.sum(), device.power_limit_w or gpu.limit_w)


def _stored(timed: TimedCall, count: int) -> _StoredCall:
    call = timed.call
    sizes = {name: np.asarray(getattr(call.kernel, name)).item() for name in fields_of(type(call.kernel))}
    return {
        "op": call.kernel.op,
        "dtype": call.dtype,
        "sizes": sizes,
        "runs": float(count * call.count),
        "busy": timed.activity,
    }
