"""What calibration and training read from a measured graph."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpucast_data.queries.parsing import parse_gpu
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.notices import Notice
from gpucast_data.stores.runs import Run
from gpucast_models.kernels.predictor import KernelPredictor
from gpucast_models.ops.costing import KINDS
from gpucast_models.ops.host import HOST, call_ms
from gpucast_models.stats.arrays import Floats
from gpucast_models.stats.calibrator import Formula, Target
from gpucast_models.stats.fading import Shifts
from gpucast_models.workloads.calibrator import FACTORS, Calibrator, CostedRun, ProgramRuns
from gpucast_models.workloads.mlir.correction import GraphFactors, place_of
from gpucast_models.workloads.mlir.stored_launches import OPTIONS, costed, with_shapes

_RUNTIME = Target({"runtime_ms": 0.04}, {"runtime_ms": 0.5, HOST: 0.7, **dict.fromkeys(KINDS, 0.2)})
# Products may run in a faster format than we take them to, but not this much faster.
_MOST_UNDER_THE_LIMIT = 4


class GraphTimes(NamedTuple):
    program: tuple[int, int]
    """Its FLOPs and the bytes of its arguments, which tell programs apart."""
    times_ms: Floats
    """For each of KINDS, before any factor. The same holds for ``power_w``."""
    power_w: float
    idle_w: float
    trained: GraphFactors
    host_ms: Sequence[float]
    """Its launches and its wait, or zeros if the host did not launch it."""


def _cost(predictor: KernelPredictor, given: Run) -> CostedRun[GraphTimes] | Notice:
    try:
        run = with_shapes(predictor, given)
        times_ms, power_w = costed(predictor, run)
    except InputError as error:
        return Notice("rows_left_out", str(error))
    shapes, (gpu, _) = run.shapes, parse_gpu(run.query["gpu"])
    least_ms = sum(launch["least_ms"] for launch in shapes["launches"] if launch["kind"] == "product")
    if shapes["unsure"]:
        return Notice("rows_left_out", "Its loops or branches depend on data.")
    if run.readings.get("runtime_ms", math.inf) < least_ms / _MOST_UNDER_THE_LIMIT:
        return Notice("rows_left_out", "Its runtime_ms is far below the speed of light. Check the unit.")
    program, trained = (
        (shapes["flops"], shapes["argument_bytes"]),
        GraphFactors.trained(predictor.bundle, gpu),
    )
    return CostedRun(
        subject=f"MLIR graphs on {gpu.name}",
        place=place_of(gpu, times_ms),
        readings=run.readings,
        costs=GraphTimes(program, times_ms, power_w, gpu.idle_w, trained, shapes.get("host_ms", (0, 0))),
    )


def _formula(graphs: Sequence[GraphTimes]) -> Formula:
    trained = graphs[0].trained
    times_ms = np.array([it.times_ms for it in graphs]) * np.exp([trained.runtime.get(it, 0) for it in KINDS])
    power_w = np.array([it.power_w for it in graphs]) * math.exp(trained.power)
    idle_w = np.array([it.idle_w for it in graphs])
    host_ms, wait_ms = np.transpose([it.host_ms for it in graphs])

    def predicted(shifts: Shifts) -> Mapping[str, Floats]:
        def factor(term: str) -> Floats:
            return np.asarray(np.exp(shifts.get(term, 0)))

        kinds_ms = sum(ms * factor(kind) for kind, ms in zip(KINDS, times_ms.T, strict=True))
        device_ms = factor("runtime_ms") * kinds_ms
        runtime_ms = call_ms(device_ms, host_ms * factor(HOST), wait_ms * factor(HOST))
        busy = device_ms / runtime_ms
        return {"runtime_ms": runtime_ms, "power_w": idle_w + busy * (power_w * factor("power_w") - idle_w)}

    return predicted


CALIBRATOR = Calibrator(
    cost=_cost,
    targets={"runtime": _RUNTIME, "power": FACTORS["power"]},
    formula=_formula,
    programs=ProgramRuns(with_shapes, OPTIONS),
)
