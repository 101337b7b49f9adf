"""Measured runs of ``op: torch``. They name code or a file, so no query may have this op."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpucast_data.workloads.torch import Torch
from gpucast_models.ops.part import PART
from gpucast_models.workloads.spec import MeasuredSpec

if TYPE_CHECKING:
    from gpucast_models.bundle.storage import Part
    from gpucast_models.kernels.predictor import KernelPredictor
    from gpucast_models.workloads.calibrator import Calibrator


def _calibrator() -> Calibrator[Any]:
    from gpucast_models.workloads.torch.calibration import CALIBRATOR

    return CALIBRATOR


def _fit(paths: Sequence[Path], predictor: KernelPredictor) -> Part | None:
    from gpucast_models.workloads.torch.fit import fit

    return fit(paths, predictor)


TORCH = MeasuredSpec(op="torch", query=Torch, calibrator=_calibrator, parts={PART: _fit})
