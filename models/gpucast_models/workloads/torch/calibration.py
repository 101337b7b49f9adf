"""What calibration reads from a run of a PyTorch step."""

from collections.abc import Mapping, Sequence

import numpy as np

from gpucast_data.fields import fields_of
from gpucast_data.io.formatting import GIB
from gpucast_data.stores.runs import Run
from gpucast_data.workloads.torch import TorchSettings
from gpucast_models.kernels.predictor import KernelPredictor
from gpucast_models.ops.host import call_ms
from gpucast_models.stats.arrays import Floats
from gpucast_models.stats.calibrator import Formula, Target
from gpucast_models.stats.fading import Shifts
from gpucast_models.workloads.calibrator import FACTORS, Calibrator, CostedRun, ProgramRuns
from gpucast_models.workloads.torch.costing import cost
from gpucast_models.workloads.torch.learned import KINDS, LearnedTorch, Plain, place_of
from gpucast_models.workloads.torch.measured_runs import traced, with_shapes

_TARGETS = {
    "runtime": Target({"runtime_ms": 0.1}, {"kernels": 0.15, "host": 0.2, **dict.fromkeys(KINDS, 0.1)}),
    "power": FACTORS["power"],
    # What differs between machines is the fixed cost of the context and the libraries.
    "memory": Target({"memory_bytes": 0.02}, {"memory_gib": 1.0}),
}


def _cost(predictor: KernelPredictor, run: Run) -> CostedRun[Plain]:
    costed = cost(predictor, *traced(predictor, run))
    plain = Plain.of(costed, LearnedTorch.of(predictor.bundle))
    subject = f"PyTorch models on {costed.gpu.name}"
    return CostedRun(subject=subject, place=place_of(costed, plain), readings=run.readings, costs=plain)


def _formula(steps: Sequence[Plain]) -> Formula:
    columns = np.array(
        [[it.times.host_ms, it.times.wait_ms, it.power_w, it.memory_bytes, *it.kinds_ms] for it in steps]
    ).T
    host_ms, wait_ms, power_w, memory_bytes, *kinds_ms = columns

    def predicted(shifts: Shifts) -> Mapping[str, Floats]:
        def factor(term: str) -> Floats:
            return np.asarray(np.exp(shifts.get(term, 0)))

        device_ms = factor("kernels") * sum(
            ms * factor(kind) for kind, ms in zip(KINDS, kinds_ms, strict=True)
        )
        return {
            "runtime_ms": call_ms(device_ms, host_ms * factor("host"), wait_ms * factor("host")),
            "power_w": power_w * factor("power_w"),
            "memory_bytes": np.maximum(memory_bytes + GIB * shifts.get("memory_gib", 0), 1),
        }

    return predicted


CALIBRATOR = Calibrator(
    cost=_cost,
    targets=_TARGETS,
    formula=_formula,
    programs=ProgramRuns(with_shapes, tuple(fields_of(TorchSettings))),
)
