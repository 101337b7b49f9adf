"""What whole networks taught beyond their kernels, and where a step lies for a calibration."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict

import numpy as np

from gpucast_models.bundle.family import gpu_key
from gpucast_models.bundle.forest import Forest
from gpucast_models.bundle.storage import Bundle, Part
from gpucast_models.ops.classes import PRODUCTS, ROUGH, UNKNOWN
from gpucast_models.ops.part import PART
from gpucast_models.stats.fading import Place
from gpucast_models.stats.intervals import Interval
from gpucast_models.workloads.torch import power_and_memory
from gpucast_models.workloads.torch.costing import Costed
from gpucast_models.workloads.torch.timing import StepTimer, Times


class ReleasedCorrection(TypedDict, total=False):
    """What 0.1.0 learned of one GPU from a user's runs. It kept no traces, so this cannot be refitted."""

    timing: Mapping[str, float]
    """In place of the weights of the same names."""
    runtime_intervals: Mapping[str, Sequence[float]]
    """By setup."""
    power: float | None
    """The logarithm of a factor."""
    memory_bytes: float | None


@dataclass(frozen=True, kw_only=True)
class LearnedTorch:
    timing: Mapping[str, float]
    power: Mapping[str, float]
    memory: Mapping[str, float]
    intervals: Mapping[str, list[float]]
    """Of held-out networks: logarithms, but for the activities, whose are differences."""
    measured: Mapping[str, list[str]]
    """For each target, the setups or GPUs on which whole networks were measured."""
    forests: Mapping[str, Forest]
    calibrated: Mapping[str, ReleasedCorrection] = field(default_factory=dict)

    @classmethod
    def of(cls, bundle: Bundle) -> "LearnedTorch":
        part = PART.read(bundle)
        return cls(**{name: it for name, it in part.data.items() if name != "version"}, forests=part.forests)

    def to_part(self, scores: Mapping[str, object]) -> Part:
        return PART.make(
            {name: it for name, it in vars(self).items() if name != "forests"}, self.forests, scores
        )

    def interval(self, name: str) -> Interval:
        return Interval(*self.intervals[name])


KINDS = ("convolutions", "products", "streams", "unknown")
# A step that is all of one kind is this many doublings from one that has none of it.
_MIX_DOUBLINGS = 1.5


class Plain(NamedTuple):
    """A step as the trained model alone predicts it."""

    times: Times
    power_w: float
    memory_bytes: float
    kinds: list[int]
    """Each kernel's position in KINDS."""

    @classmethod
    def of(cls, costed: Costed, learned: LearnedTorch) -> "Plain":
        (times,) = StepTimer([costed]).times(learned.timing)
        return cls(
            times,
            power_and_memory.power_w(costed, times, learned.power),
            power_and_memory.memory_bytes(
                costed.trace, learned.memory, learned.forests[power_and_memory.MEMORY]
            ),
            [KINDS.index(_kind(kernel.kind)) for kernel in costed.kernels],
        )

    @property
    def kinds_ms(self) -> list[float]:
        return list(np.bincount(self.kinds, self.times.kernels_ms, len(KINDS)))


def _kind(kernel: str) -> str:
    if kernel in (UNKNOWN, ROUGH):
        return "unknown"
    return "convolutions" if kernel.startswith("conv") else "products" if kernel in PRODUCTS else "streams"


def place_of(costed: Costed, plain: Plain) -> Place:
    times = plain.times
    mix = {
        k: 2 ** (_MIX_DOUBLINGS * ms / times.device_ms) for k, ms in zip(KINDS, plain.kinds_ms, strict=True)
    }
    del mix["streams"]  # It is what the others leave.
    return Place(
        scope=gpu_key(costed.gpu),
        sizes={"ms a launch": (times.device_ms + times.host_ms) / max(costed.launches.sum(), 1), **mix},
        features={
            "training": costed.trace.step.training,
            "fp32": costed.dtype == "fp32",
            "compiled": costed.trace.step.compile,
        },
    )
