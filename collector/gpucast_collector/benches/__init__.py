"""A bench runs cases with one framework, inside a worker: it prepares, checks and times them."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from gpucast_collector.cases import Case, Engine, TimingSettings
from gpucast_collector.devices import LocalGpu
from gpucast_collector.failures import CaseError
from gpucast_collector.meter import Meter
from gpucast_data.stores.measurements import Measurement


@dataclass(frozen=True, kw_only=True)
class WorkerSetup:
    """What a worker is told as it starts. The ``ranks`` workers of a collective meet in a folder."""

    engine: Engine
    device: LocalGpu
    settings: TimingSettings
    rank: int
    ranks: int
    rendezvous: str | None


class Bench(Protocol):
    def measure(self, case: Case, meter: Meter, graph: bool) -> Measurement:
        """The case's columns. ``graph`` is false once capturing it has failed."""


def output_error(got: NDArray[np.float64], expected: NDArray[np.float64], tolerance: float) -> float:
    """The distance between an output and its reference, over the reference's length. Too far is a failure."""
    if got.shape != expected.shape:
        raise CaseError("wrong_output", f"The output has the shape {got.shape}, not {expected.shape}.")
    error = float(np.linalg.norm(got - expected) / (np.linalg.norm(expected) or 1))
    if not error <= tolerance:
        raise CaseError(
            "wrong_output",
            f"The output is off its reference by {error:.2g}; at most {tolerance:g} is allowed.",
        )
    return error
