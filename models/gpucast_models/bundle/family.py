"""What training learns about one kind of kernel in one dtype, and its held-out scores."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, TypedDict

from gpucast_data.gpus import Gpu, resolve_gpu
from gpucast_models.bundle.forest import Forest
from gpucast_models.physics.runtime import Rates
from gpucast_models.stats.errors import ErrorSummary
from gpucast_models.stats.intervals import UNSCORED, Interval

SHARED = "shared"
"""The name of the forest that holds for every GPU."""


@dataclass(frozen=True)
class MemoryFit:
    """Peak memory is the count times ``ratio``, plus an offset: its median, and the ends of its interval."""

    ratio: float
    offsets_bytes: tuple[float, float, float]


@dataclass(frozen=True, kw_only=True)
class Series:
    """One library on one measured GPU. Its forest corrects the shared one."""

    gpu: Gpu
    backend: str
    rows: int
    variants: frozenset[tuple[str, int]]
    """The (dtype, Kernel.variant) pairs that were measured."""
    extents: Mapping[str, tuple[float, float]]
    rates: Rates
    interval: Interval = UNSCORED
    memory: MemoryFit | None = None

    @property
    def forest_name(self) -> str:
        return series_name(self.gpu, self.backend)


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    op: str
    series: tuple[Series, ...]
    forests: Mapping[str, Forest]
    # For an unmeasured GPU: with a measured one of its architecture, and without.
    near_interval: Interval = UNSCORED
    far_interval: Interval = UNSCORED

    def to_json(self) -> dict[str, Any]:
        series = [
            asdict(one) | {"gpu": one.gpu.in_a_query, "variants": sorted(one.variants)} for one in self.series
        ]
        return {
            "name": self.name,
            "op": self.op,
            "series": series,
            "near_interval": self.near_interval,
            "far_interval": self.far_interval,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], forests: Mapping[str, Forest]) -> "Family":
        return cls(
            name=stored["name"],
            op=stored["op"],
            series=tuple(map(_series_from_json, stored["series"])),
            forests=forests,
            near_interval=Interval(*stored["near_interval"]),
            far_interval=Interval(*stored["far_interval"]),
        )


def gpu_key(gpu: Gpu) -> str:
    """A user's spec sheet may reuse a name, so its figures are part of its key."""
    if not gpu.custom:
        return gpu.name
    figures = (gpu.sms, gpu.bandwidth_gb_s, gpu.limit_w, *sorted(gpu.peak_tflops.values()))
    return f"{gpu.name} ({', '.join(f'{figure:g}' for figure in figures)})"


def series_name(gpu: Gpu, backend: str) -> str:
    return f"runtime {gpu_key(gpu)} {backend}"


def _series_from_json(stored: Mapping[str, Any]) -> Series:
    memory = stored["memory"]
    return Series(
        gpu=resolve_gpu(stored["gpu"])[0],
        backend=stored["backend"],
        rows=stored["rows"],
        variants=frozenset((dtype, variant) for dtype, variant in stored["variants"]),
        extents={name: (least, most) for name, (least, most) in stored["extents"].items()},
        rates=Rates(**stored["rates"]),
        interval=Interval(*stored["interval"]),
        memory=memory and MemoryFit(memory["ratio"], tuple(memory["offsets_bytes"])),
    )


class ScoreLabels(TypedDict):
    split: str
    target: str
    op: str


class GroupScore(ScoreLabels, ErrorSummary):
    """The errors of one dtype on one GPU. Either may be ``all``."""

    dtype: str
    gpu: str
    rows: int
    coverage: float | None
    roofline_mean: float | None
    forest_mean: float | None


class Histogram(ScoreLabels):
    log10_step: float
    cells: list[list[int]]
    """Each is the step that the measurement is in, that of the prediction, and the count of such rows."""


class KernelScores(TypedDict):
    """No single measurement is kept."""

    headline: dict[str, float]
    groups: list[GroupScore]
    histograms: list[Histogram]
